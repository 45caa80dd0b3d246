"""The console's frame, overview, streams and live events, in a real browser."""

import contextlib
import gzip
import http.client
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from forebay.admin.api.tail import MAX_VIEWERS
from support.admin import admin, key
from support.browser import HOSTILE, TIME_ZONE, assert_fits_a_phone, open_console
from support.collector import Collector
from support.servers import wait_until

SECRET = "the-web-secret-0123"
WEB = {"Authorization": f"Bearer {SECRET}"}
DRAW_BARS = """async (text) => {
  const { drawChart } = await import("/assets/chart.js");
  const node = document.querySelector("main").appendChild(document.createElement("div"));
  Object.assign(node, { id: "bars", className: "chart" });
  const series = [{ name: text, y: [1, 2] }, { name: "b", y: [2, 3] }];
  await drawChart(node, { label: "Bars", kind: "bar", x: [text, "b"], series });
}"""
HIDE_TAB = """(hidden) => {
  Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    collector = Collector(tmp_path_factory.mktemp("tail"), "--processes", 1, "--stream", "clicks")
    yield collector
    collector.kill()


def cells(page, first):
    """Of the table's row that starts with `first`."""
    return page.locator(f"tr:has(td:first-child :text-is('{first}')) td")


def copied(page, button):
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name=button, exact=True).press("Enter")
    return page.evaluate("navigator.clipboard.readText()")


def test_from_the_first_event_to_a_refused_client(serve, page_with_charts):
    page, requested = page_with_charts, []
    collector = serve("--processes", 1, "--token", f"web={SECRET}", "--stream", "constructor")
    page.on("request", lambda request: requested.append(request.url))
    open_console(page, collector)
    expect(page.locator("#headline")).to_have_text("Healthy")

    command = copied(page, "Copy")
    assert f"curl {collector.url}/events" in command
    command = command.replace("YOUR_TOKEN", SECRET).replace("curl", "curl --noproxy '*'")
    assert b'"accepted":1' in subprocess.check_output(command, shell=True).replace(b" ", b"")
    collector.post("/events", [{}] * 999, WEB)
    collector.post("/events/constructor", [{}] * 235, WEB)
    for _ in range(3):
        collector.post("/events", {}, {"Authorization": "Bearer stale", "User-Agent": HOSTILE})
        collector.post("/events", b"{oops", WEB | {"User-Agent": "shop/2.4"})
    expect(page.get_by_text("No events since the start")).to_be_hidden()
    expect(page.get_by_text("1,235 accepted")).to_be_visible()
    expect(page.locator("#health")).to_have_class("banner warn")
    expect(page.locator("#health")).to_contain_text("6 of 9 requests")

    # The history is the collector's: a page that opens later still knows when it happened.
    peak = page.get_by_text(re.compile("Peak: .* refused a second at"))
    expect(peak).to_be_visible()
    page.get_by_role("link", name="15 min").press("Enter")
    expect(page.get_by_role("link", name="15 min")).to_be_focused()
    expect(page.get_by_role("link", name="15 min")).to_have_attribute("aria-current", "true")
    history = admin(collector, "/history").json
    times = (datetime.fromtimestamp(time, ZoneInfo(TIME_ZONE)) for time in history["times"])
    assert peak.inner_text()[-8:] in [f"{time:%H:%M:%S}" for time in times]
    expect(page.get_by_role("log")).to_contain_text("were refused")
    chart = page.get_by_role("img", name="Requests a second")
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)
    expect(chart.locator(".xtick").first).to_contain_text(re.compile(r"\d\d:\d\d"))

    label = f"{HOSTILE} %{{y}} $x$"
    page.evaluate(DRAW_BARS, label)
    expect(page.locator("#bars .legendtext").first).to_have_text(label)
    expect(page.locator("#bars .xtick").first).to_have_text(label)
    page.locator("#bars").evaluate("(node) => node.remove()")
    assert_fits_a_phone(page)

    page.get_by_role("link", name="See who is refused").press("Enter")
    expect(cells(page, "events")).to_contain_text(["events", "1,000", "0", "6"])
    expect(cells(page, "constructor")).to_have_text(
        ["constructor", "235", "0", "0", "Watch · Fields"]
    )
    expect(cells(page, "web")).to_have_text(["web", "1,235", "3"])
    bad_json, wrong_token = page.locator(".refusals tbody tr").all()
    for fact in ("127.0.0.1", "shop/2.4", "web", "400 invalid_json", "not valid JSON"):
        expect(bad_json).to_contain_text(fact)
    expect(wrong_token).to_contain_text(HOSTILE)
    expect(wrong_token).to_contain_text("401 token_wrong")
    assert_fits_a_phone(page)
    assert SECRET not in page.content()
    assert all(url.startswith(f"{collector.admin_url}/") for url in requested)


def test_an_event_unfolds_whole_by_keyboard_and_stays_in_view(collector, page):
    open_console(page, collector, "live")
    expect(page.locator("#live-state")).to_have_text("Live")
    text = "x" * 388 + "😀" * 2500
    event = {"text": "x" + text, "html": HOSTILE, "big": 2**70 + 1, "none": [], "turn": "\u202e"}
    collector.post("/events", json.dumps(event, ensure_ascii=False).encode())
    collector.post("/events", b'{\n"n":\r\n 1}')
    rows = page.locator(".events summary")
    expect(rows).to_have_count(2)
    assert rows.last.inner_text().endswith("x…")  # the cut falls within the first emoji

    page.get_by_role("button", name="Pause").focus()
    for name in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(name)
    whole = page.locator(".whole pre")
    indented = json.dumps(event, indent=2, ensure_ascii=False)
    assert whole.text_content() == indented.replace("\u202e", "\\u202e")
    assert json.loads(copied(page, "Copy event")) == event

    place = whole.bounding_box()
    collector.post("/events/clicks", [{"n": n} for n in range(30)])
    expect(page.get_by_role("button", name="Show 30 new events")).to_be_visible()
    assert whole.bounding_box() == place
    assert_fits_a_phone(page)
    page.keyboard.press("Escape")
    expect(rows).to_have_count(32)
    expect(rows.first).to_contain_text("29}")
    expect(rows.first).to_be_focused()
    page.keyboard.press("End")
    expect(rows.last).to_be_focused()
    page.keyboard.press("Shift+Tab")  # the list is one stop
    expect(page.get_by_role("button", name="Pause")).to_be_focused()

    page.get_by_label("Stream", exact=True).select_option("clicks")
    expect(rows).to_have_count(0)
    expect(page.locator("#live-state")).to_have_text("Live")
    collector.post("/events", {"n": "other"})
    collector.post("/events/clicks", {"n": "chosen"})
    expect(rows).to_have_text([re.compile("chosen")])

    large = {"text": "x" * 9_000 + "😀" * 12_000, "list": [*range(2_000)]}
    collector.post("/events/clicks", json.dumps(large, ensure_ascii=False).encode())
    rows.filter(has_text="xxx").click()
    expect(whole.locator(".piece").first).to_be_attached()
    assert whole.text_content() == json.dumps(large, indent=2, ensure_ascii=False)


def test_the_tail_marks_every_gap_and_keeps_its_error(collector, page):
    state, rows = page.locator("#live-state"), page.locator(".events li")
    open_console(page, collector, "live")
    expect(state).to_have_text("Live")
    page.get_by_role("button", name="Pause").click()
    expect(rows).to_contain_text(["Events since"])

    def open_tail():
        connection = http.client.HTTPConnection("127.0.0.1", collector.admin_port)
        tails.enter_context(contextlib.closing(connection))
        connection.request("GET", "/tail", headers=key(collector))
        return tails.enter_context(connection.getresponse()).status == 200

    with contextlib.ExitStack() as tails:
        for _ in range(MAX_VIEWERS):
            wait_until(open_tail, "a free place")
        page.get_by_role("button", name="Resume").click()
        expect(page.get_by_role("alert")).to_contain_text("8 tails are open")
        page.wait_for_event("response", lambda response: response.status == 503)
        assert "8 tails are open" in page.get_by_role("alert").inner_text()
    expect(state).to_have_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)

    page.evaluate(HIDE_TAB, True)
    collector.post("/events", {"n": "unseen"})
    page.evaluate(HIDE_TAB, False)
    expect(state).to_have_text("Live")
    collector.post("/events", {"n": "seen"})
    gap = r"Events from \S+ to \S+ are not shown: "
    expected = ['"seen"', gap + "this tab was hidden", gap + "the tail was paused"]
    expect(rows).to_have_text([*map(re.compile, expected)])


def test_without_the_link_events_are_private_and_the_theme_follows(collector, page):
    page.goto(f"{collector.admin_url}/#live")
    expect(page.locator("#sign-in")).to_contain_text("Events are private")
    expect(page.locator("#headline")).to_have_text("Healthy")
    page.goto(f"{collector.admin_url}/#key=stale")
    expect(page.locator("#notices")).to_contain_text("The key in that link is out of date")

    light, dark = "rgb(243, 245, 248)", "rgb(14, 19, 26)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_text("Light / dark").press("Enter")
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_new_tab_gets_the_key_from_an_open_one_and_it_is_not_stored(collector, page):
    open_console(page, collector, "live")
    with page.context.new_page() as other:
        other.goto(f"{collector.admin_url}/#live")
        expect(other.locator("#live-state")).to_have_text("Live")
        assert other.evaluate("localStorage.length + document.cookie.length") == 0


def test_the_axes_go_forward_when_the_clocks_go_back(collector, page):
    change = datetime.fromisoformat("1945-10-14T17:30Z").timestamp()  # the last in TIME_ZONE
    times = [change - 60, change + 60]
    history = admin(collector, "/history").json
    history |= {"started_at": times[0], "time": times[1], "times": times}
    history["series"] = {name: [0, 0] for name in history["series"]}
    page.route("**/history?*", lambda route: route.fulfill(json=history))
    page.goto(collector.admin_url, wait_until="commit")
    expect(page.get_by_text("The clocks changed")).to_be_visible()
    axis = page.locator(".chart").first.evaluate("(node) => node.chart.x")
    assert axis == ["1945-10-14 22:59:00", "1945-10-14 23:01:00"]


def test_files_are_compressed_cached_and_only_the_consoles(collector):
    library = admin(collector, "/assets/plotly.js", {"Accept-Encoding": "gzip"})
    assert len(gzip.decompress(library.body)) > 2 * len(library.body)
    assert library.headers["Cache-Control"] == "no-cache"
    unchanged = {"If-None-Match": library.headers["ETag"]}
    assert admin(collector, "/assets/plotly.js", unchanged).status == 304
    assert "unsafe" not in admin(collector, "/").headers["Content-Security-Policy"]
    assert admin(collector, "/assets/..%2Fguard.py").status == 404


def test_the_page_outlasts_a_removed_token_and_a_restart(serve, page):
    collector = serve("--processes", 1, config='admin_token = "pässword"')
    page.goto(collector.admin_url)
    for offered, answer in (("wrong", "#token-error"), ("pässword", "#headline")):
        expect(page.get_by_label("admin token")).to_be_focused()
        page.keyboard.type(f"{offered}\n")
        expect(page.locator(answer)).to_be_visible()

    (collector.folder / "forebay.toml").write_text("")
    assert admin(collector, "/reload", key(collector), "POST").status == 200
    expect(page.locator("#notices")).to_contain_text("now has no admin token")
    expect(page.locator("#sign-in")).to_be_hidden()
    expect(page.locator("#headline")).to_have_text("Healthy")

    open_console(page, collector, "live")
    expect(page.locator("#live-state")).to_have_text("Live")
    collector.kill()
    expect(page.locator("#headline")).to_have_text("The collector does not answer")
    collector = serve("--processes", 1, "--admin", f"127.0.0.1:{collector.admin_port}")
    expect(page.locator("#notices")).to_contain_text("The collector restarted at")
    expect(page.locator("#live-state")).to_have_text("Live")
    collector.post("/events", {"n": "after"})
    expect(page.locator(".events li")).to_contain_text(["after", "the connection was lost"])


def test_failures_of_postgres_a_broker_and_delivery_on_a_phone(serve, page, postgres, nats):
    with ThreadPoolExecutor() as threads:  # Playwright has this thread's event loop
        orders, copies = (threads.submit(nats.new_subject).result() for _ in range(2))
    sinks = "--to", f"warehouse={postgres.url()}", "--to", f"queue={nats.url(copies)}"
    options = "--processes", 1, "--flush-interval", "100ms", "--max-spool", "1MiB"
    collector = serve(*sinks, "--from", f"shop={nats.url(orders)}", *options)
    open_console(page, collector)
    assert_fits_a_phone(page)
    collector.post("/events", {"n": 0})
    for name in ("warehouse", "queue"):
        expect(cells(page, name)).to_contain_text([name, "Working", "1", "0"])
    expect(cells(page, "shop").nth(1)).to_have_text("Reading")

    [delivery] = collector.children("delivery")
    delivery.suspend()
    expect(cells(page, "queue").nth(1)).to_have_text("Unknown")
    collector.post("/events", [{}] * 2)
    expect(cells(page, "queue").nth(3)).to_contain_text("About")
    postgres.stop()
    nats.stop()
    delivery.resume()
    for name in ("warehouse", "queue"):
        expect(cells(page, name)).to_contain_text([name, "Failing", "1", "2 ("])
        expect(page.locator("#health")).to_contain_text(f"Sink {name} is failing")
    expect(cells(page, "shop").nth(1)).to_have_text("Failing")
    error = page.locator(".cause pre", has_text=f"port {postgres.port} failed")
    for part in (error, cells(page, "warehouse").nth(3)):
        part.scroll_into_view_if_needed()
        expect(part).to_be_in_viewport(ratio=0.99)
    assert_fits_a_phone(page)
    assert "test-pg-secret" not in page.content()

    wait_until(lambda: collector.post("/events", {"text": "x" * 100_000}).status == 503)
    expect(page.locator("#headline")).to_have_text("Not taking events")
    expect(page.get_by_text("Full ·")).to_be_visible()
