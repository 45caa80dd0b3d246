// Parts that several views use.
import { element, fill } from "./dom.js";

const COPIED_MILLISECONDS = 1500;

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
