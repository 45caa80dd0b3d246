// Parts that several views use.
import { element, fill } from "./dom.js";

const COPIED_MILLISECONDS = 1500;
const PIECE = /[^]{1,10000}$|[^]{1,10000}\n|[^]{1,10000}/gu; // whole lines, where there are any
const STEPS = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity };

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export const card = (title, ...children) => element("section.card", element("h2", title), children);

export const viewLink = (label, view, parameters) =>
  element("a", { href: parameters ? `#${view}?${new URLSearchParams(parameters)}` : `#${view}` }, label);

// A sentence of the collector's, in which `backticks` mark code.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", part) : part));

// `tone` is "good", "warn", "bad" or "muted".
export const badge = (tone, label) => element(`span.badge.${tone}`, label);

export const numbers = (...titles) => titles.map((title) => ({ title, number: true }));

// A column is a title, or { title, number: true }. A row is a list of cells, or a finished <tr>.
// On a phone each row becomes a block, with the titles beside the values.
export function table(columns, rows, whenEmpty = "None.") {
  if (!rows.length) return element("p.muted", whenEmpty);
  const heads = columns.map((column) => (column.title ? column : { title: column }));
  const kind = (index) => (heads[index].number ? ".number" : "");
  const cell = (value, index) =>
    element(`td${kind(index)}`, { "data-title": heads[index].title }, element("div", value));
  return element(
    "table.stacks",
    element("thead", element("tr", heads.map(({ title }, index) => element(`th${kind(index)}`, title)))),
    element("tbody", rows.map((row) => (row instanceof Node ? row : element("tr", row.map(cell))))),
  );
}

// A megabyte takes seconds to lay out, so it comes in pieces, and those out of view are skipped.
export function longText(text) {
  const [first, ...rest] = text.match(PIECE) ?? [];
  return element("pre", first, rest.map((piece) => element("span.piece", piece)));
}

// The arrow keys move among the summaries in `parent`, or Tab would have hundreds of them to pass.
// They start with a tabIndex of -1. Returns a function that makes one of them the stop for Tab.
export function shareOneTabStop(parent) {
  let stop = null;
  function stopAt(summary) {
    if (stop) stop.tabIndex = -1;
    stop = summary;
    if (stop) stop.tabIndex = 0;
  }
  parent.addEventListener("focusin", ({ target }) => target.matches("summary") && stopAt(target));
  parent.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS) || !event.target.matches("summary")) return;
    const all = [...parent.querySelectorAll("summary")];
    all[Math.max(0, Math.min(all.length - 1, all.indexOf(event.target) + STEPS[event.key]))].focus();
    event.preventDefault();
  });
  return stopAt;
}

// `text` may be a function that returns it.
export function copyButton(text, label = "Copy") {
  const node = button(label, async () => {
    fill(node, (await copy(typeof text === "function" ? text() : text)) ? "Copied" : "Not copied");
    setTimeout(() => fill(node, label), COPIED_MILLISECONDS);
  });
  node.ariaLive = "polite";
  if (typeof text === "string") node.dataset.key = text;
  return node;
}

// Lines to paste into a terminal or a file.
export const snippet = (text) => element("div.snippet", element("pre", text), copyButton(text));

// navigator.clipboard is missing over plain HTTP, which is how a private network reaches us.
function copy(text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return copied;
}

export const errorNote = (error) => element("p.banner.bad", { role: "alert" }, error.message);

// Puts what `work` returns into `parent`, or else its error. Of overlapping calls the last wins.
export async function load(parent, work) {
  const turn = (parent.turn = Symbol());
  parent.ariaBusy = true;
  const content = await work().catch(errorNote);
  if (parent.turn !== turn) return;
  parent.ariaBusy = false;
  parent.replaceChildren();
  fill(parent, content);
}
