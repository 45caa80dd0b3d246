// A query's rows. Each value is the text that the collector sent, so no number is rounded.
import { element } from "../dom.js";
import { showCountOf, showText } from "../format.js";
import { longText, shareOneTabStop } from "../widgets.js";
import { chartCard } from "./sql-chart.js";

const SHORT_CHARACTERS = 80;
const BEGINNING = new RegExp(`^.{0,${SHORT_CHARACTERS}}`, "u");

// Returns how many rows it shows, in words.
export function showAnswer(parent, answer, downloads) {
  const { rows, is_cut, warnings } = answer;
  const count = `${is_cut ? "The first " : ""}${showCountOf(rows.length, "row")}`;
  const chart = chartCard(answer);
  const card = element(
    "section.card",
    element("div.toolbar", element("h2.grows", count), downloads),
    is_cut && element("p.warn", "The answer has more rows than are shown or charted. A download has them all."),
    element("div.scrolls.sql-rows", { tabIndex: 0, role: "region", ariaLabel: "Result" }, grid(answer)),
  );
  const stopAt = shareOneTabStop(card);
  stopAt(card.querySelector("summary"));
  parent.replaceChildren(...warnings.map((warning) => element("p.banner.warn", warning)), card);
  if (chart) {
    parent.append(chart.root);
    chart.draw();
  }
  return count;
}

function grid({ columns, rows }) {
  const aligned = columns.map(({ kind }) => (kind === "number" ? ".number" : ""));
  const head = ({ name, type }, index) => element(`th${aligned[index]}`, { scope: "col", title: type }, showText(name));
  const cell = (text, index) => element(`td${aligned[index]}`, value(text));
  return element(
    "table",
    element("thead", element("tr", columns.map(head))),
    element("tbody", rows.map((row) => element("tr", row.map(cell)))),
  );
}

function value(text) {
  if (text === null) return element("i.muted", "NULL");
  const [beginning] = text.match(BEGINNING);
  if (beginning === text) return showText(text);
  const whole = element("pre");
  const ontoggle = () => whole.replaceWith(longText(showText(text)));
  return element("details", { ontoggle }, element("summary", { tabIndex: -1 }, showText(beginning), "…"), whole);
}
