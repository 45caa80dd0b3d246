// Dead letters by reason, with what to do about each and the command that replays them.
import { requestJson } from "../api.js";
import { element, fill } from "../dom.js";
import { showCount, showCountOf, showText, showTime } from "../format.js";
import { badge, button, load, prose, snippet } from "../widgets.js";
import { letterList } from "./letter-list.js";

const PERIODS = { "All time": "", "The last hour": 1, "The last day": 24, "The last week": 168 };

const BARE = "Their lake has bare = true, so they have no ids and can't be replayed.";

// By stage: who refused the events, and the remedy.
const STAGES = {
  schema: () => ["by its schema", "If the schema is wrong, correct it and run `forebay reload`."],
  transform: () => ["by its transform", "If the transform is wrong, correct it and run `forebay reload`."],
  sink: (sink) => [`by the sink ${sink}`, `Other sinks have these events. Change the rule at ${sink} that refuses them.`],
  source: () => [
    "on arrival",
    "These could not be read as events, so correct their sender. A replay skips a message that is no " +
      "JSON object, until you edit its text into one.",
  ],
};

export default function deadLetters(root) {
  const options = Object.entries(PERIODS).map(([label, hours]) => new Option(label, hours));
  const period = element("select", { ariaLabel: "Period", onchange: refresh }, options);
  const news = element("span.grows.warn", { role: "status" });
  const content = element("div.letter-groups");
  const toolbar = element("div.toolbar", element("h2", "Dead letters"), news, period, button("Refresh", refresh));
  root.append(element("section.card", toolbar, content));

  const unfolded = new Set(); // ids of groups
  let reading = null; // an AbortController
  let count = 0; // the latest status's, of dead letters
  let counted = 0; // that count when the list was read

  function refresh() {
    reading?.abort();
    reading = new AbortController();
    counted = count;
    fill(news);
    const scope = { query: { hours: period.value }, signal: reading.signal };
    load(content, async () => overview(await requestJson("dead-letters", scope), scope, unfolded));
  }

  return {
    show(parameters, status) {
      count = status.dead_letters;
      refresh();
    },
    hide: () => reading?.abort(),
    // The list changes only when asked to, so that it stays still while it is read.
    update(status) {
      count = status.dead_letters;
      counted = Math.min(counted, count); // a restart counts from zero
      if (count === counted || content.ariaBusy === "true") return;
      if (content.querySelector(".no-letters")) refresh();
      else fill(news, `${showCount(count - counted)} new`);
    },
  };
}

function overview({ count, replayed, groups, more_groups, flags, warnings }, scope, unfolded) {
  const notes = warnings.map((warning) => element("p.banner.warn", showText(warning)));
  if (!count) {
    const what = "An event that a schema, a transform or a sink refuses is kept here, to be replayed.";
    const none = warnings.length ? "None were found" : "There are no dead letters";
    return [notes, element("p.muted.no-letters", `${none}${scope.query.hours && " in this period"}. ${what}`)];
  }
  if (groups.length === 1) unfolded.add(groups[0].id);
  const reasons = showCountOf(groups.length + more_groups, "reason");
  const done = replayed ? `, of which ${showCount(replayed)} replayed` : "";
  return [
    notes,
    element("p", { id: "letters-total" }, `${showCountOf(count, "dead letter")} with ${reasons}${done}.`),
    groups.map((group) => groupRow(group, flags, scope, unfolded)),
    more_groups > 0 && element("p.muted", `${showCountOf(more_groups, "rarer reason")} not listed. SQL can find them in the table dead_letters.`),
    replayed < count && groups.length > 1 && groups.every((group) => group.replayable) &&
      [element("h3", "Replay all of them"), snippet(`forebay replay ${flags}`)],
  ];
}

function groupRow(group, flags, scope, unfolded) {
  const { id, count, replayed, replayable, stream, stage, sink, reason, first, last } = group;
  const [refuser, remedy] = Object.hasOwn(STAGES, stage) ? STAGES[stage](sink) : [];
  const origin = refuser ? `Stream ${stream}, refused ${refuser}` : "Written by another program";
  const times = [...new Set([first, last].map(showTime))].join(" to ");
  const title = element(
    "span.grows",
    element("code.reason", showText(reason ?? "No reason")),
    element("span.muted", showText(`${origin} · ${times}`)),
  );
  const state = replayed > 0 && badge("good", replayed < count ? `${showCount(replayed)} replayed` : "Replayed");
  const summary = element("summary", element("b.count", showCount(count)), title, state);

  function ontoggle() {
    unfolded[row.open ? "add" : "delete"](id);
    if (!row.open || row.children.length > 1) return;
    const advice = replayed < count && remedy && (replayable ? whatToDo(remedy, id, flags) : element("p.warn", BARE));
    row.append(element("div.letter-group-body", advice, element("h3", "Newest first"), letterList(id, scope)));
  }

  const row = element("details.letter-group", { ontoggle, open: unfolded.has(id) }, summary);
  return row;
}

// The commands name the group by its id, so they hold none of an event's text.
const whatToDo = (remedy, id, flags) => [
  element("h3", "What to do"),
  element("p", prose(showText(remedy)), " Then replay them as they are, on the collector's machine and as its user:"),
  snippet(`forebay replay --group ${id} ${flags}`),
  element(
    "details",
    element("summary", "If the events are wrong, edit them before the replay"),
    element("p", prose("Correct their sender. Then save them, edit `data.event` in each line, and replay the file.")),
    snippet(`forebay replay --group ${id} --print ${flags} > letters.ndjson`),
    snippet(`forebay replay letters.ndjson ${flags}`),
  ),
];
