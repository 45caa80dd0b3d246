// The dead letters of one group, a page at a time. Each unfolds to all of its row.
import { requestJson } from "../api.js";
import { element, fill } from "../dom.js";
import { showJson, showText, showTime } from "../format.js";
import { badge, button, copyButton, errorNote, load, longText } from "../widgets.js";

// `scope` has the `query` and `signal` of the list of groups.
export function letterList(group, scope) {
  const list = element("ul.letters");
  const problem = element("div");
  const older = button("Show older", () => addPage(true));
  let after = {};

  async function addPage(movesFocus) {
    if (list.ariaBusy === "true") return;
    list.ariaBusy = true;
    try {
      const { letters, more } = await read("page", scope, { group, ...after });
      const rows = letters.map((letter) => letterRow(letter, scope));
      if (rows.length) after = { before: letters.at(-1).micros, before_id: letters.at(-1).id };
      list.append(...rows);
      if (movesFocus) rows[0]?.querySelector("summary").focus();
      older.hidden = !more;
      fill(problem);
    } catch (error) {
      older.hidden = false;
      fill(problem, errorNote(error));
    }
    list.ariaBusy = false;
  }

  older.hidden = true;
  addPage(false);
  return [list, problem, older];
}

const read = (what, { query, signal }, more) =>
  requestJson(`dead-letters/${what}`, { query: { ...query, ...more }, signal });

function letterRow({ id, micros, replayed, preview }, scope) {
  const body = element("div.letter");
  const summary = element(
    "summary",
    element("span.muted", showTime(micros / 1e6)),
    element("code.grows", showText(preview ?? "")),
    replayed && badge("good", "Replayed"),
  );
  const ontoggle = ({ target }) => {
    if (target.open && !body.querySelector("pre")) load(body, async () => whole(await read("letter", scope, { id })));
  };
  return element("li", element("details", { ontoggle }, summary, body));
}

function whole({ id, source, version, meta, data }) {
  const facts = Object.entries({ id, token: source, version }).filter(([, value]) => value);
  const line = facts.map(([name, value]) => `${name} ${value}`).join(" · ");
  return [
    element("div.toolbar", element("span.muted.grows", showText(line)), copyButton(data)),
    longText(showJson(data)),
    meta && [element("h3", "meta"), element("pre", showJson(meta))],
  ];
}
