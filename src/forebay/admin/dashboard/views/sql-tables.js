// The lake's tables, each with its example queries and its columns.
import { requestJson } from "../api.js";
import { element, fill } from "../dom.js";
import { showText } from "../format.js";
import { button, load, viewLink } from "../widgets.js";

export function tableList({ insert, suggest, tryExample }) {
  const list = element("div");
  const notice = element("div.sql-notice");
  const heading = element("div.toolbar", element("h2.grows", "Tables"), button("Refresh", refresh));
  let isEmpty = false;
  let lakeSinks = [];
  let delivered = 0;

  function refresh() {
    isEmpty = false;
    const open = new Set([...list.querySelectorAll("details[open]")].map((node) => node.dataset.table));
    load(list, async () => {
      const { tables, lake_sinks, warnings } = await requestJson("sql/tables");
      lakeSinks = lake_sinks;
      isEmpty = tables.every((table) => table.is_empty);
      fill(notice, isEmpty && emptyLake(warnings));
      suggest(Object.values(tables[0].examples)[0]);
      if (!open.size) open.add(tables[0].name);
      return tables.map((table) => describe(table, open.has(table.name)));
    });
  }

  function describe({ name, is_empty, examples, columns }, open) {
    const example = ([title, sql]) => element("li", button(showText(title), () => tryExample(sql)));
    const column = ({ name, sql, type }) =>
      element("li", button(element("code", showText(name)), () => insert(sql)), element("span.muted", shorten(type)));
    return element(
      "details",
      { open, "data-table": name },
      element("summary", element("code", name), is_empty && element("span.muted", " empty")),
      element("h3", "Examples"),
      element("ul", Object.entries(examples).map(example)),
      element("h3", "Columns"),
      element("ul", columns.map(column)),
    );
  }

  function refreshIfEmpty() {
    if (isEmpty) refresh();
  }

  function update({ sinks }) {
    const before = delivered;
    delivered = lakeSinks.reduce((total, name) => total + (sinks[name]?.delivered_events ?? 0), 0);
    if (before !== delivered) refreshIfEmpty();
  }

  return { root: element("section.card.sql-tables", heading, list), notice, refresh, refreshIfEmpty, update };
}

const shorten = (type) => type.replace(" WITH TIME ZONE", "TZ").toLowerCase();

function emptyLake(warnings) {
  const advice = ["The ", viewLink("overview", "overview"), " shows how to send the first."];
  return element(
    "div.banner.info",
    element("p", element("strong", "No events are in the lake yet. "), advice),
    warnings.map((warning) => element("p.warn", warning)),
  );
}
