// The overview's cards about where events come from, wait and go.
import { element } from "../dom.js";
import { countIn, showCount, showCountOf, showDuration, showSize, showText } from "../format.js";
import { badge, card, numbers, prose, table } from "../widgets.js";

const SINK_STATES = {
  ok: ["good", "Working"],
  late: ["warn", "Behind"],
  failing: ["bad", "Failing"],
  stalled: ["bad", "No answer"],
  unknown: ["warn", "Unknown"],
};
const MAX_STUCK_STREAMS = 10;
const MONTH_SECONDS = 30 * 86_400;

export function sinksCard({ sinks }) {
  const columns = ["Sink", "State", ...numbers("Delivered", "Backlog", "Oldest waiting")];
  return card("Sinks", table(columns, Object.entries(sinks).flatMap(sinkRows)));
}

function sinkRows([name, sink]) {
  const row = [
    [element("b", name), " ", element("span.muted.location", sink.location)],
    badge(...SINK_STATES[sink.state]),
    showCount(sink.delivered_events),
    showBacklog(sink),
    sink.backlog_events > 0 && showDuration(sink.waited_seconds),
  ];
  return [row, ...sinkCauses(sink)];
}

function showBacklog({ state, backlog_events: events, backlog_bytes: bytes }) {
  if (state === "unknown") return events ? `About ${showCount(events)}` : "Unknown";
  return events ? `${showCount(events)} (${showSize(bytes)})` : "0";
}

function sinkCauses({ stuck_streams, advice, last_error }) {
  const stuck = Object.entries(stuck_streams);
  const rows = stuck.slice(0, MAX_STUCK_STREAMS).map(([stream, { backlog_events, error }]) =>
    causeRow(`Stream ${stream} is stuck, with ${showCountOf(backlog_events, "event")} waiting.`, error),
  );
  const rest = stuck.length - rows.length;
  if (rest) rows.push(causeRow(`And ${showCountOf(rest, "more stream")}.`));
  return advice ? [causeRow(prose(advice), !stuck.length && last_error), ...rows] : rows;
}

const causeRow = (text, error) =>
  element("tr.cause", element("td", { colSpan: 5 }, element("div.bad", text, error && element("pre.muted", showText(error)))));

export function sourcesCard({ sources, source_lag, source_missed }) {
  const rows = Object.entries(sources).flatMap(([name, error]) => {
    const state = error ? badge("bad", "Failing") : badge("good", "Reading");
    const lag = error ? "Unknown" : showCount(countIn(source_lag, name));
    const row = [element("b", name), state, lag, showCount(countIn(source_missed, name))];
    return error ? [row, causeRow(null, error)] : [row];
  });
  return rows.length > 0 && card("Sources", table(["Source", "State", ...numbers("Unread", "Expired unread")], rows));
}

export function spoolCard({ spool: { used_bytes, limit_bytes, disk_free_bytes, seconds_until_full, full } }) {
  const [tone, outlook] = outlookOf(full, seconds_until_full);
  return card(
    "Spool",
    element("p.figures", element("span", element("b", showSize(used_bytes)), ` of ${showSize(limit_bytes)}`)),
    element(`progress.${tone}`, { max: limit_bytes, value: used_bytes, ariaLabel: "Share of the spool in use" }),
    element("p", element(`span.${tone}`, outlook), element("span.muted", ` · ${showSize(disk_free_bytes)} free on the disk`)),
  );
}

function outlookOf(full, secondsUntilFull) {
  if (full) return ["bad", "Full"];
  if (secondsUntilFull === null) return ["good", "Not filling up"];
  if (secondsUntilFull > MONTH_SECONDS) return ["good", "Room for over a month"];
  return ["warn", `Full in about ${showDuration(secondsUntilFull)}`];
}
