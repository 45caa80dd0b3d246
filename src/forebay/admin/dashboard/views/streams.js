// Who sends what, and who is refused and why.
import { element, fill } from "../dom.js";
import { countIn, showCount, showText, showTime, sum } from "../format.js";
import { badge, card, numbers, prose, table, viewLink } from "../widgets.js";
import { firstEventCard } from "./first-event.js";

const unknown = (text) => element("span.muted", text);
const countCell = (count, tone = "") => element(`span.${count ? tone : "muted"}`, showCount(count));

export default function streams(root) {
  return {
    update: (status) =>
      fill(
        root,
        element("div.columns", streamsCard(status), tokensCard(status)),
        refusalsCard(status),
        firstEventCard("Send an event", status),
      ),
  };
}

function streamsCard({ events, dropped, refusals_by_stream: refusals }) {
  const isBusy = (stream) => [events, dropped, refusals].some((counts) => countIn(counts, stream));
  const names = namesIn(events, refusals);
  const idle = names.filter((stream) => !isBusy(stream));
  const rows = names.filter(isBusy).map((stream) => [
    stream ? element("b", stream) : unknown("No known stream"),
    countCell(countIn(events, stream)),
    countCell(countIn(dropped, stream)),
    countCell(countIn(refusals, stream), "bad"),
    Object.hasOwn(events, stream) && [viewLink("Watch", "live", { stream }), " · ", viewLink("Fields", "fields", { stream })],
  ]);
  const total = ["In all", ...[events, dropped, refusals].map((counts) => showCount(sum(counts))), null];
  const columns = ["Stream", ...numbers("Events", "Dropped", "Refused", "Open")];
  return card(
    "Streams",
    sinceStart(),
    rows.length > 0 && table(columns, rows.length > 1 ? [...rows, total] : rows),
    idle.length > 0 && element("p.muted", `Nothing has been sent to ${idle.join(", ")}.`),
  );
}

function tokensCard({ events_by_token: events, refusals_by_token: refusals }) {
  const rows = namesIn(events, refusals).map((token) => [
    token ? element("b", token) : unknown("No known token"),
    countCell(countIn(events, token)),
    countCell(countIn(refusals, token), "bad"),
  ]);
  const columns = ["Sender", ...numbers("Events", "Refused")];
  return card("Tokens, webhooks and sources", sinceStart(), table(columns, rows, "Nobody has sent anything yet."));
}

const sinceStart = () => element("p.muted", "Events accepted and requests refused since the collector started.");

// In an order that holds still, with the nameless last.
const namesIn = (...counts) =>
  [...new Set(counts.flatMap(Object.keys))].sort((a, b) => !a - !b || a.localeCompare(b));

function refusalsCard({ recent_refusals, refusals, private_shown }) {
  const totals = Object.entries(refusals).map(([code, count]) => badge("muted", `${code} ${showCount(count)}`));
  const columns = ["Last seen", "Client", "Token", "Stream", "Reason", ...numbers("Requests")];
  const withheld = "Addresses, versions and some messages are private. The link from `forebay console` shows them.";
  return element(
    "section.card.refusals",
    element("div.toolbar", element("h2.grows", "Recent refusals"), totals),
    !private_shown && recent_refusals.length > 0 && element("p.muted", prose(withheld)),
    table(columns, recent_refusals.map(refusalRow), "No request has been refused."),
  );
}

function refusalRow({ time, first_time, count, status, code, message, stream, token, address, user_agent, version }) {
  const client = [address, user_agent, version && `version ${version}`].filter(Boolean);
  const [first, last] = [first_time, time].map(showTime);
  return [
    [last, first !== last && element("div.muted", `first ${first}`)],
    client.length ? client.map((fact) => element("div", showText(fact))) : unknown("Unknown"),
    token ?? unknown("Unknown"),
    stream ? showText(stream) : unknown("None"),
    [element("b.bad", `${status} ${code}`), element("div", showText(message))],
    showCount(count),
  ];
}
