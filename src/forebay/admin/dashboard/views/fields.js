// A stream's fields, their types and misfits, and the lines that make columns of them.
import { requestJson } from "../api.js";
import { element, fill } from "../dom.js";
import { showCountOf, showText, showTime, sum } from "../format.js";
import { badge, button, card, load, snippet, table } from "../widgets.js";

export default function fields(root) {
  const streams = element("select", { ariaLabel: "Stream", onchange: chooseStream });
  const [found, lines, delivered] = [element("div.fields"), element("div"), element("div")];
  const toolbar = element("div.toolbar", element("h2.grows", "Fields"), streams, button("Refresh", refresh));
  root.append(element("section.card", toolbar, found), lines, delivered);

  let stream = "";
  let reading = null; // an AbortController
  let counts = {}; // the latest status's, of events by stream
  let counted = 0; // the stream's, when its fields were read

  function chooseStream() {
    location.hash = `fields?${new URLSearchParams({ stream: streams.value })}`;
  }

  function refresh() {
    reading?.abort();
    const { signal } = (reading = new AbortController());
    counted = counts[stream];
    lines.replaceChildren();
    load(found, async () => {
      const sample = await requestJson("fields", { query: { stream }, signal });
      fill(lines, sample.events > 0 && linesToCopy(sample.toml));
      return [sample.warnings.map((warning) => element("p.banner.warn", showText(warning))), fieldTable(sample)];
    });
  }

  return {
    show(parameters, status) {
      const [busiest] = Object.entries(status.events).sort(([, one], [, other]) => other - one);
      stream = parameters.get("stream") ?? busiest[0];
      counts = status.events;
      found.replaceChildren();
      refresh();
    },
    hide: () => reading?.abort(),
    update(status) {
      const names = new Set([...Object.keys(status.events), stream]);
      fill(streams, [...names].map((name) => new Option(name, name)));
      if (document.activeElement !== streams || !names.has(streams.value)) streams.value = stream;
      fill(delivered, deliveredMisfits(status, stream));
      counts = status.events;
      const showsNone = found.ariaBusy === "false" && found.querySelector(".no-events");
      if (showsNone && counted !== counts[stream]) refresh();
    },
  };
}

function fieldTable({ events, fields, more_fields }) {
  if (!events) return element("p.muted.no-events", "No events of this stream were found. Its fields appear with the next one.");
  const columns = ["Field", { title: "In events", number: true }, "Values", "Column", "Misfits"];
  const rest = more_fields ? ` ${showCountOf(more_fields, "rarer field")} not listed.` : "";
  return [
    element("p.muted", `From a sample of ${showCountOf(events, "event")}.${rest}`),
    table(columns, fields.map((field) => fieldRow(field, events)), "These events have no fields."),
  ];
}

function fieldRow({ path, kinds, column, suggested, problem, misfits, example }, events) {
  const values = Object.entries(kinds).map(([kind, count], _, all) =>
    all.length > 1 ? `${kind} ${showShare(count, sum(kinds))}` : kind,
  );
  const offer = problem ? `None: ${problem}` : `${suggested}, suggested`;
  const misfit = `${showCountOf(misfits, "value")} ${column ? "did" : "would"} not fit`;
  return [
    element("code", showText(path)),
    showShare(sum(kinds), events),
    values.join(", "),
    column ? badge("good", column) : element("span.muted", showText(offer)),
    misfits > 0 && [element(column ? "span.bad" : "span.warn", misfit), suchAs(example)],
  ];
}

const suchAs = (example) => example && [", such as ", element("code", showText(example))];

// Never 100% or 0% by rounding.
function showShare(part, whole) {
  const percent = (100 * part) / whole;
  if (percent > 0 && percent < 1) return "<1%";
  return percent > 99 && percent < 100 ? ">99%" : `${Math.round(percent)}%`;
}

const linesToCopy = (toml) =>
  card(
    "Lines for forebay.toml",
    element(
      "p.muted",
      "Put these in place of the stream's present columns, keep those that you want, and run forebay reload. " +
        "A value that doesn't fit is null in its column, and stays in data.",
    ),
    snippet(toml),
  );

// Delivery counts them all, so this also has those that are too rare for the sample.
function deliveredMisfits(status, stream) {
  const rows = Object.entries(status.sinks).flatMap(([sink, { notes }]) =>
    notes
      .filter((note) => note.stream === stream && note.kind === "column_misfits")
      .map(({ path, count, example, last_seen }) => [
        element("code", showText(path)),
        sink,
        [showCountOf(count, "value"), suchAs(example)],
        showTime(last_seen),
      ]),
  );
  return rows.length > 0 && card("Misfits delivered since the start", table(["Column", "Sink", "Misfits", "Last"], rows));
}
