// The history's charts, each with its latest figures and its peak in words.
import { drawChart } from "../chart.js";
import { element, fill } from "../dom.js";
import { showCount, showCountOf, showLatency, showRate, showSize, showTime, sizeUnit, sum } from "../format.js";
import { viewLink } from "../widgets.js";

// A line is its key in the history, its name and its colour. `unit` gives the axis's for a peak.
const CHARTS = [
  {
    title: "Events a second",
    lines: [["events", "accepted", "one"], ["delivered", "to all sinks", "three"]],
    totals: ({ events, duplicates }) => `${showCount(sum(events))} accepted, ${showCountOf(duplicates, "repeat")} dropped`,
  },
  {
    title: "Requests a second",
    lines: [["requests", "stored", "one"], ["refusals", "refused", "bad"]],
    totals: ({ requests, refusals }) => [
      `${showCount(requests)} stored, `,
      viewLink(`${showCount(sum(refusals))} refused`, "streams"),
    ],
  },
  {
    title: "Dead letters and misfits a second",
    lines: [["dead_letters", "dead letters", "bad"], ["misfits", "misfit values", "four"]],
    totals: ({ dead_letters }) => viewLink(showCountOf(dead_letters, "dead letter"), "dead-letters"),
  },
  {
    title: "Reply time, sync included",
    lines: [["reply_p50", "median", "one"], ["reply_p99", "p99", "two"]],
    show: showLatency,
    unit: () => ["ms", 0.001],
  },
  { title: "Backlog of the sink furthest behind", lines: [["backlog", "waiting", "four"]], show: showCount },
  { title: "Size of the spool", lines: [["spool_bytes", "in use", "three"]], show: showSize, unit: sizeUnit },
];

export const makePanels = () => CHARTS.map((chart) => new Panel(chart));

class Panel {
  #chart;
  #figures = element("p.figures");
  #plot = element("div.chart");
  #peaks = element("p.muted");
  #totals = element("p.muted");

  constructor(chart) {
    this.#chart = chart;
    this.node = element("section.card", element("h3", chart.title), this.#figures, this.#plot, this.#peaks, this.#totals);
  }

  showTotals(status) {
    fill(this.#totals, this.#chart.totals && ["Since the start: ", this.#chart.totals(status)]);
  }

  draw(axis, history) {
    const { title, show = showRate, unit } = this.#chart;
    const lines = this.#chart.lines.map(([key, name, colour]) => {
      const values = history.series[key];
      return { name, colour, values, latest: values.at(-1), peak: Math.max(0, ...values) };
    });
    const figure = ({ name, colour, latest }) =>
      element("span", { "data-colour": colour }, element("b", latest == null ? "–" : show(latest)), ` ${name}`);
    const per = show === showRate ? " a second" : "";
    const peakOf = ({ name, values, peak }) =>
      peak > 0 && element("div", `Peak: ${show(peak)} ${name}${per} at ${showTime(history.times[values.lastIndexOf(peak)])}`);
    fill(this.#figures, lines.map(figure));
    fill(this.#peaks, lines.map(peakOf));

    const [unitName, size] = unit?.(Math.max(...lines.map(({ peak }) => peak))) ?? ["", 1];
    const scaled = (value) => value && Number((value / size).toFixed(3));
    const series = lines.map(({ name, colour, values }) => ({ name, colour, y: values.map(scaled) }));
    drawChart(this.#plot, { ...axis, label: title, series, ySuffix: unitName && ` ${unitName}`, legend: false });
  }
}
