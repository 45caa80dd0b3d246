// How to send an event to this very collector.
import { element } from "../dom.js";
import { sum } from "../format.js";
import { card, snippet, viewLink } from "../widgets.js";

export const hasHadEvents = ({ events, dead_letters }) => sum(events) + dead_letters > 0;

export function firstEventCard(title, { sending }) {
  const whose = sending.tokens.length ? ` with the secret of one of these tokens: ${sending.tokens.join(", ")}` : "";
  return card(
    title,
    element("p", "Run this in a terminal. It answers once the event is safely stored."),
    snippet(command(sending)),
    sending.token_required && element("p", "Replace ", element("code", "YOUR_TOKEN"), whose, "."),
    element("p.muted", "To watch it arrive, open ", viewLink("Live events", "live"), " first."),
  );
}

function command({ url, path, any_host, token_required }) {
  const address = new URL(path, url);
  if (any_host) address.hostname = location.hostname;
  const lines = [
    `curl ${quoted(address.href)}`,
    token_required && "-H 'Authorization: Bearer YOUR_TOKEN'",
    "-H 'Content-Type: application/json'",
    `-d '{"action": "signup", "user": "ada"}'`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

const quoted = (word) => (/^[\w:/.-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
