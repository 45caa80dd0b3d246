from playwright.sync_api import expect

from support.browser import HOSTILE, open_console

CHART = """async (text) => {
  const { drawChart } = await import("/assets/chart.js");
  const node = document.querySelector("main").appendChild(document.createElement("div"));
  node.className = "chart";
  const series = [{ name: text, y: [1, 2] }, { name: "b", y: [2, 3] }];
  await drawChart(node, { label: "test", kind: "bar", x: [text, "b"], series });
}"""


def test_text_stays_text(serve, page_with_charts):
    page, collector = page_with_charts, serve()
    open_console(page, collector, "live")
    expect(page.locator("#live-state")).to_have_text("Live")
    collector.post("/events", {"html": HOSTILE})
    expect(page.locator(".events .data")).to_contain_text("<img src=x")
    page.evaluate(CHART, HOSTILE)
    expect(page.locator(".legendtext").first).to_have_text(HOSTILE)
    expect(page.locator(".xtick").first).to_have_text(HOSTILE)
