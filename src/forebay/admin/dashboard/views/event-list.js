// A bounded list of events that unfold. It holds still while someone reads it.
import { element, fill } from "../dom.js";
import { showCountOf, showJson, showText, showTime } from "../format.js";
import { button, copyButton, longText, shareOneTabStop } from "../widgets.js";

const MAX_ROWS = 200;
const MAX_CHARACTERS = 16_000_000; // of the events in the list, and again of those that wait
const PREVIEW_CHARACTERS = 400;
const DATA = ',"data":';

export class EventList {
  #rows = element("ol.events");
  #stopAt = shareOneTabStop(this.#rows);
  #more = button("", () => this.#showNewest());
  #waiting = []; // rows that came while the list held still, newest first
  #waitingEvents = 0;
  #overflowed = false;
  node = element("div.event-list", this.#more, this.#rows);

  constructor() {
    this.#more.className = "primary";
    this.#more.hidden = true;
    this.#rows.addEventListener("toggle", () => this.#insert([]), true);
    this.#rows.addEventListener("keydown", ({ key }) => key === "Escape" && this.#showNewest());
    this.#rows.onscroll = () => this.#insert([]);
  }

  add(lines) {
    this.#insert(lines.map(rowOf).reverse());
  }

  // Returns the mark, whose text may be changed.
  addGap(text) {
    const mark = gapRow(text);
    this.#insert([mark]);
    return mark;
  }

  clear() {
    this.#rows.replaceChildren();
    this.#waiting = [];
    this.#release();
  }

  #insert(rows) {
    this.#waiting.unshift(...rows);
    this.#waitingEvents += rows.filter((row) => row.characters).length;
    const kept = countToKeep(this.#waiting);
    this.#overflowed ||= kept < this.#waiting.length;
    this.#waiting.length = kept;
    if (!this.#isBeingRead()) return this.#release();
    this.#more.hidden = !this.#waiting.length;
    fill(this.#more, this.#waitingEvents ? `Show ${showCountOf(this.#waitingEvents, "new event")}` : "Show the newest");
  }

  #isBeingRead() {
    return this.#rows.scrollTop > 0 || this.#rows.querySelector("[open], :focus-visible");
  }

  #release() {
    if (this.#overflowed) this.#rows.replaceChildren(gapRow("Earlier events are no longer shown."));
    this.#rows.prepend(...this.#waiting);
    const rows = [...this.#rows.children];
    for (const row of rows.slice(countToKeep(rows))) row.remove();
    this.#stopAt(this.#rows.querySelector("summary"));
    [this.#waiting, this.#waitingEvents, this.#overflowed] = [[], 0, false];
    this.#more.hidden = true;
  }

  #showNewest() {
    for (const unfolded of this.#rows.querySelectorAll("[open]")) unfolded.open = false;
    this.#rows.scrollTop = 0;
    this.#release();
    this.#rows.querySelector("summary")?.focus();
  }
}

function countToKeep(rows) {
  let characters = 0;
  const over = rows.findIndex((row, index) => (characters += row.characters ?? 0) > MAX_CHARACTERS && index > 0);
  return Math.min(MAX_ROWS, over < 0 ? rows.length : over);
}

const gapRow = (text) => element("li.gap.warn", text);

// The event stays text, as it was sent: parsing it would round large numbers.
function rowOf(line) {
  const dataAt = line.indexOf(DATA);
  if (dataAt < 0) return gapRow(`${JSON.parse(line).skipped_seconds} s of events are not shown: too many arrived.`);
  const { stream, received_at, ...facts } = JSON.parse(`${line.slice(0, dataAt)}}`);
  const data = line.slice(dataAt + DATA.length, -1);
  const preview = data.length > PREVIEW_CHARACTERS ? `${cut(data)}…` : data;
  const summary = element(
    "summary",
    { tabIndex: -1 },
    element("span.muted", showTime(received_at)),
    element("span.info", stream),
    element("span.data", showText(preview)),
  );
  const ontoggle = ({ target }) => target.children.length > 1 || target.append(wholeEvent(data, facts));
  return element("li", { characters: line.length }, element("details", { ontoggle }, summary));
}

// Never between the halves of a character.
const cut = (text) => text.slice(0, PREVIEW_CHARACTERS).replace(/[\ud800-\udbff]$/, "");

function wholeEvent(data, facts) {
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  const about = known.map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return element(
    "div.whole",
    element("div.toolbar", element("span.muted.grows", showText(about.join(" · "))), copyButton(data, "Copy event")),
    longText(showJson(data)),
  );
}
