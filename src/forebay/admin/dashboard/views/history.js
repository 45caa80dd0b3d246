// The history that the collector keeps: charts, and what changed state when.
import { requestJson } from "../api.js";
import { element, fill } from "../dom.js";
import { showDateTime, showText, showTime, zoneOffset } from "../format.js";
import { badge, card, errorNote, viewLink } from "../widgets.js";
import { makePanels } from "./panels.js";

const RANGES = { "15m": [900, "15 min"], "1h": [3600, "1 hour"], "6h": [21_600, "6 hours"], "24h": [86_400, "24 hours"] };
const DEFAULT_RANGE = "1h";
const REFRESH_SECONDS = 5;
const MIN_AXIS_SECONDS = 60;
const CLOCKS_CHANGED = "The clocks changed in this range. The axes give every time as the clocks are set now.";
const SEVERITIES = {
  critical: ["bad", "Critical"],
  warning: ["warn", "Warning"],
  notice: ["muted", "Notice"],
  ok: ["good", "Ended"],
};

export class History {
  #range = DEFAULT_RANGE;
  #askedAt = 0;
  #drawn = null; // what the charts show, as text to compare
  #ranges = element("nav.ranges", { ariaLabel: "Time range" });
  #problem = element("div.view");
  #clocks = element("p.muted", { hidden: true }, CLOCKS_CHANGED);
  #panels = makePanels();
  #changes = element("div.changes.scrolls", { tabIndex: 0, role: "log", ariaLabel: "Changes" });
  node = element(
    "div.view",
    element("div.toolbar", element("h2.grows", "History"), this.#ranges),
    this.#problem,
    this.#clocks,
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
    this.#draw(history, seconds);
  }

  // Only for a new point: a day of them takes the browser a while.
  #draw(history, seconds) {
    const wanted = [history.started_at, history.times.length && history.times.at(-1).toFixed(), seconds].join();
    if (wanted === this.#drawn) return;
    this.#drawn = wanted;
    const start = Math.min(history.time - MIN_AXIS_SECONDS, Math.max(history.time - seconds, history.started_at));
    // One offset for all, or the axis would double back when the clocks do.
    const offset = zoneOffset(history.time);
    const place = (time) => showDateTime(time, offset);
    this.#clocks.hidden = zoneOffset(start) === offset;
    const axis = { x: history.times.map(place), xRange: [start, history.time].map(place), xType: "date" };
    for (const panel of this.#panels) panel.draw(axis, history);
  }
}

const changeRow = ({ time, severity, text }) =>
  element("li", element("span.muted", showTime(time)), badge(...SEVERITIES[severity]), element("span", showText(text)));
