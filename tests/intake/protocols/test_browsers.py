"""CORS, as real Chromium enforces it."""

import functools
import http.server
import json

import pytest

from support.browser import chromium
from support.npm import node_modules
from support.pages import serving
from support.servers import wait_until

KEY = "public-write-key"
POST = """async ([url, headers, body]) => {
    try {
        const reply = await fetch(url, { method: 'POST', headers, body: JSON.stringify(body) })
        return [reply.status, reply.headers.get('Retry-After')]
    } catch { return 'blocked' }
}"""


def site(folder):
    (folder / "index.html").write_text("<title>Shop</title>")
    return serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def origin(tmp_path):
    with site(tmp_path) as url:
        yield url


@pytest.fixture
def page(browser, origin):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(origin)
        yield page


def wait_for_events(collector, stream, count):
    wait_until(lambda: len(collector.rows(stream)) >= count, f"{count} events")
    collector.stop()


def test_fetch_and_send_beacon(serve, page, origin, tmp_path):
    config = "[tokens.slow]\nsecret = 'slow-one'\nrequests_per_second = 0.001"
    collector = serve("--origin", origin, "--token", KEY, "--flush-interval", "0.1s", config=config)
    url = f"{collector.url}/events"

    def post(secret, body, target=url):
        headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
        return page.evaluate(POST, [target, headers | {"Idempotency-Key": "k"}, body])

    assert post(KEY, {"by": "fetch"}) == [200, None]
    assert post("wrong", {}) == [401, None]
    assert post(KEY, {}, f"{url}/nowhere") == [404, None]
    assert post("slow-one", []) == [200, None]
    status, retry_after = post("slow-one", {})
    assert (status, retry_after in ("1", "2", "3")) == (429, True)
    page.evaluate(
        """(url) => {
            navigator.sendBeacon(url, '{"by": "text"}')
            navigator.sendBeacon(url, new Blob(['{"by": "blob"}'], { type: 'application/json' }))
        }""",
        f"{url}?token={KEY}",
    )
    wait_until(lambda: len(collector.rows()) == 3, "the beacons")

    with site(tmp_path) as stranger:
        page.goto(stranger)
        assert post(KEY, {"by": "stranger"}) == "blocked"
        # With no preflight, only the collector can keep the event out.
        assert page.evaluate(POST, [f"{url}?token={KEY}", {}, {"by": "stranger"}]) == "blocked"
    collector.stop()
    assert sorted(event["by"] for event in collector.events()) == ["blob", "fetch", "text"]


@pytest.mark.parametrize("strategy", ["standard", "batching"])
def test_segments_browser_sdk(serve, page, origin, strategy):
    collector = serve("--origin", origin, "--token", f"web={KEY}", "--flush-interval", "0.1s")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.add_script_tag(path=node_modules() / "@segment/analytics-next/dist/umd/index.js")
    destination = {"apiHost": f"127.0.0.1:{collector.port}/v1", "protocol": "http"}
    destination["deliveryStrategy"] = {"strategy": strategy, "config": {"size": 6, "timeout": 50}}
    page.evaluate(
        """async ([writeKey, cdnURL, destination]) => {
            const analytics = AnalyticsNext.AnalyticsBrowser.load(
                { writeKey, cdnURL }, { integrations: { 'Segment.io': destination } })
            await analytics.identify('u')
            await analytics.track('E', { n: 1 })
            await analytics.page()
            await analytics.screen('S')
            await analytics.group('g')
            await analytics.alias('v')
        }""",
        [KEY, collector.url, destination],
    )
    wait_for_events(collector, "segment", 6)
    rows = collector.rows("segment")
    calls = sorted(json.loads(row["data"])["type"] for row in rows)
    assert calls == ["alias", "group", "identify", "page", "screen", "track"]
    assert {row["source"] for row in rows} == {"web"}
    assert KEY not in str(rows) + collector.log
    assert (f"{collector.url}/v1/b" in requested) == (strategy == "batching")
    assert all(url.startswith((collector.url, origin)) for url in requested)


@pytest.mark.parametrize("beacon", [False, True])
def test_rudderstacks_browser_sdk(serve, page, origin, beacon):
    collector = serve("--origin", origin, "--token", f"web={KEY}", "--flush-interval", "0.1s")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    bundle = "@rudderstack/analytics-js/dist/npm/modern/bundled/umd/index.js"
    page.add_script_tag(path=node_modules() / bundle)
    page.evaluate(
        """([writeKey, url, useBeacon]) => {
            const analytics = new rudderanalytics.RudderAnalytics()
            analytics.load(writeKey, url, {
                configUrl: url, pluginsSDKBaseURL: url, destSDKBaseURL: url,
                useBeacon, beaconQueueOptions: { maxItems: 3, flushQueueInterval: 100 },
            })
            analytics.identify('u')
            analytics.track('E', { n: 1 })
            analytics.page()
        }""",
        [KEY, collector.url, beacon],
    )
    wait_for_events(collector, "segment", 3)
    page.title()  # Playwright reports requests only during a call
    rows = collector.rows("segment")
    assert sorted(json.loads(row["data"])["type"] for row in rows) == ["identify", "page", "track"]
    assert {row["source"] for row in rows} == {"web"}
    assert KEY not in str(rows) + collector.log
    assert any("/beacon/v1/batch" in url for url in requested) == beacon
    assert all(url.startswith((collector.url, origin)) for url in requested)


def test_origins_match_as_browsers_write_them(serve):
    collector = serve("--origin", "https://App.Example:443/")
    allowed = collector.post("/events", {}, {"Origin": "https://app.example"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "https://app.example"
    for origin in "http://app.example", "https://app.example:8443", "null":
        refused = collector.request("OPTIONS", "/events", None, {"Origin": origin})
        assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert collector.request("OPTIONS", "/events").status == 405
