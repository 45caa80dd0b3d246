// The history that the collector keeps: charts, and what changed state when.
import { requestJson } from "../api.js";
import { drawChart } from "../chart.js";
import { element, fill } from "../dom.js";
import { showCount, showDateTime, showLatency, showRate, showSize, showText, showTime, sum } from "../format.js";
import { badge, card, errorNote, viewLink } from "../widgets.js";

const RANGES = { "15m": [900, "15 min"], "1h": [3600, "1 hour"], "6h": [21_600, "6 hours"], "24h": [86_400, "24 hours"] };
const DEFAULT_RANGE = "1h";
const REFRESH_SECONDS = 5;
const MIN_AXIS_SECONDS = 60;
const SEVERITIES = {
  critical: ["bad", "Critical"],
  warning: ["warn", "Warning"],
  notice: ["muted", "Notice"],
  ok: ["good", "Ended"],
};

// A line is its key in the history, its name and its colour. `totals` count from the start.
const CHARTS = [
  {
    title: "Events a second",
    lines: [["events", "accepted", "one"], ["delivered", "delivered", "three"]],
    totals: (status) => `${showCount(sum(status.events))} accepted, and ${showCount(status.duplicates)} dropped as repeats`,
  },
  {
    title: "Requests a second",
    lines: [["requests", "stored", "one"], ["refusals", "refused", "bad"]],
    totals: (status) => [
      `${showCount(status.requests)} stored, and `,
      viewLink(`${showCount(sum(status.refusals))} refused`, "streams"),
    ],
  },
  {
    title: "Reply time, sync included",
    lines: [["reply_p50", "median", "one"], ["reply_p99", "p99", "two"]],
    show: showLatency,
    unit: [1000, " ms"],
  },
  {
    title: "Backlog of the sink furthest behind",
    lines: [["backlog", "events", "four"]],
    show: (count) => (count == null ? "–" : showCount(Math.round(count))),
  },
  {
    title: "Dead letters and misfits a second",
    lines: [["dead_letters", "dead letters", "bad"], ["misfits", "misfit values", "four"]],
    totals: (status) => viewLink(`${showCount(status.dead_letters)} dead letters`, "dead-letters"),
  },
  {
    title: "Size of the spool",
    lines: [["spool_bytes", "in use", "three"]],
    show: (bytes) => (bytes == null ? "–" : showSize(Math.round(bytes))),
    unit: [2 ** -20, " MiB"],
  },
];

export class History {
  #range = DEFAULT_RANGE;
  #askedAt = 0;
  #ranges = element("nav.ranges", { ariaLabel: "Time range" });
  #problem = element("div.view");
  #panels = CHARTS.map((chart) => new Panel(chart));
  #changes = element("div.changes.scrolls", { tabIndex: 0, role: "log", ariaLabel: "Changes" });
  node = element(
    "div.view",
    element("div.toolbar", element("h2.grows", "History"), this.#ranges),
    this.#problem,
    element("div.panels", this.#panels.map((panel) => panel.node)),
    card("What changed, and when", this.#changes),
  );

  constructor() {
    this.#ranges.append(...Object.entries(RANGES).map(([last, [, label]]) => viewLink(label, "overview", { last })));
  }

  choose(range) {
    this.#range = Object.hasOwn(RANGES, range) ? range : DEFAULT_RANGE;
    this.#askedAt = 0;
    for (const link of this.#ranges.children) link.ariaCurrent = link.hash.endsWith(`=${this.#range}`) || null;
  }

  async update(status) {
    for (const panel of this.#panels) panel.showTotals(status);
    if (Math.abs(status.time - this.#askedAt) < REFRESH_SECONDS) return;
    const askedAt = (this.#askedAt = status.time);
    const [seconds] = RANGES[this.#range];
    const range = this.#range;
    const history = await requestJson("history", { query: { seconds } }).catch((error) => error);
    if (askedAt !== this.#askedAt || range !== this.#range) return;
    fill(this.#problem, history instanceof Error && errorNote(history));
    if (history instanceof Error) return;
    fill(this.#changes, element("ol", history.changes.map(changeRow)));
    const start = Math.min(history.time - MIN_AXIS_SECONDS, Math.max(history.time - seconds, history.started_at));
    const axis = { x: history.times.map(showDateTime), xRange: [start, history.time].map(showDateTime), xType: "date" };
    for (const panel of this.#panels) panel.draw(axis, history.series);
  }
}

class Panel {
  #figures = element("p.figures");
  #plot = element("div.chart");
  #totals = element("p.muted");

  constructor(chart) {
    this.chart = chart;
    this.node = element("section.card", element("h3", chart.title), this.#figures, this.#plot, this.#totals);
  }

  showTotals(status) {
    fill(this.#totals, this.chart.totals && ["Since the start: ", this.chart.totals(status)]);
  }

  draw(axis, values) {
    const { title, lines, show = showRate, unit: [scale, ySuffix] = [1, ""] } = this.chart;
    const figure = ([key, name, colour]) =>
      element("span", { "data-colour": colour }, element("b", show(values[key].at(-1))), ` ${name}`);
    fill(this.#figures, lines.map(figure));
    const series = lines.map(([key, name, colour]) => ({ name, colour, y: values[key].map((y) => y && y * scale) }));
    drawChart(this.#plot, { ...axis, label: title, series, ySuffix, legend: false });
  }
}

const changeRow = ({ time, severity, text }) =>
  element("li", element("span.muted", showTime(time)), badge(...SEVERITIES[severity]), element("span", showText(text)));
