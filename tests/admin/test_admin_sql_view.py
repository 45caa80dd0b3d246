"""The console's SQL view, in a browser."""

import csv
import io

from playwright.sync_api import expect

from support.browser import HOSTILE, assert_fits_a_phone, open_console
from support.collector import has_ended
from support.servers import wait_until

ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000)"


def test_from_an_empty_lake_to_a_chart_and_a_download(serve, page_with_charts):
    page = page_with_charts
    collector = serve("--processes", "1", config='[streams.events.columns]\nkind = "string"')
    open_console(page, collector, "sql")
    editor, rows = page.get_by_role("textbox", name="SQL"), page.locator(".sql-rows tbody tr")

    def run(sql):
        editor.fill(sql)
        editor.press("Control+Enter")

    expect(page.locator(".sql-notice")).to_contain_text("No events are in the lake yet")
    long = "é" * 79 + "😀" * 3000
    events = [{"kind": HOSTILE, "n": 2**53 + 1}, {"kind": HOSTILE}, {"kind": "=1", "long": long}]
    collector.post("/events", events)
    page.get_by_role("button", name="Events by kind").press("Enter")
    expect(rows).to_have_text([f"{HOSTILE}2", "=11"])
    expect(page.locator("#sql-view .chart .bars .point")).to_have_count(2)
    expect(page.locator("#sql-view .chart a")).to_have_count(0)
    expect(page.locator(".sql-notice")).to_be_empty()

    editor.fill("SELECT 'not run'")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download CSV").click()
    file = csv.reader(io.StringIO(saved.value.path().read_text("utf-8-sig")))
    assert list(file) == [["kind", "events"], [HOSTILE, "2"], ["'=1", "1"]]

    days = "SELECT DATE '2027-01-05' + range::INT % {} AS day, range::TEXT, 1 FROM range(2)"
    run(days.format(1))
    expect(page.locator("#sql-view .chart .xtick")).to_have_text(["2027-01-05"])
    expect(page.locator("#sql-view .chart .bars .point path[d*=V]")).to_have_count(2)
    run(days.format(2))
    expect(page.locator("#sql-view .chart .xtick")).to_have_text(["2027-01-05", "2027-01-06"])

    run("SELECT max((data->>'n')::BIGINT), NULL, max(data->>'long') AS a, a FROM events")
    expect(rows.locator("td")).to_have_text([str(2**53 + 1), "NULL", *[f"{long[:80]}…"] * 2])
    rows.locator("summary").first.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(rows.locator("pre")).to_have_text(["", long])
    assert_fits_a_phone(page)

    run("SELECT nothing_such FROM events")
    expect(page.locator("#sql-view [role=alert]")).to_contain_text('"nothing_such" not found')
    expect(rows).to_have_count(0)

    def cpu_seconds():
        return {process: process.cpu_times().user for process in collector.children("query")}

    before = cpu_seconds()
    run(ENDLESS)
    busy = wait_until(
        lambda: [p for p, used in cpu_seconds().items() if used > before[p] + 0.1], "the query"
    )
    editor.press("Escape")
    expect(page.locator("#sql-view [role=status]")).to_have_text("Cancelled.")
    wait_until(lambda: has_ended(busy[0]), "the query's end")
