// The banner above every view. The collector judges its own health: this only shows the verdict.
import { byId, element, fill } from "./dom.js";
import { showText, showTime } from "./format.js";
import { address } from "./router.js";
import { prose, viewLink } from "./widgets.js";

const STATES = {
  healthy: ["good", "Healthy"],
  degraded: ["warn", "Needs attention"],
  refusing: ["bad", "Not taking events"],
};
const MAX_UNFOLDED = 4; // on the overview. Other views need the room, and show one.
// Where to learn more, by the kind of a finding.
const LINKS = {
  refusals: () => viewLink("See who is refused", "streams"),
  token_refused: () => viewLink("See who is refused", "streams"),
  dead_letters: () => viewLink("See the dead letters", "dead-letters"),
  sink_refusing: () => viewLink("See the dead letters", "dead-letters"),
  misfits: (stream) => viewLink("See the fields", "fields", stream && { stream }),
};

export function showHealth({ state, findings }) {
  const [tone, headline] = STATES[state];
  const critical = findings.some(({ severity }) => severity === "critical");
  showBanner(critical ? "bad" : tone, headline, findings.map(reasonOf));
}

export function showSilence(error, lastStatus) {
  const age = lastStatus && ` What is shown below is from ${showTime(lastStatus.time)}.`;
  if (error.status) showBanner("bad", "The collector gives no status", [[error.message, ".", age]]);
  else showBanner("bad", "The collector does not answer", [["This page keeps trying.", age]]);
}

export function hideHealth() {
  byId("health").hidden = true;
  document.title = "Forebay";
}

const reasonOf = ({ kind, subject, what, remedy, since, example }) => [
  showText(what),
  example && [" For example: ", element("code", showText(example)), "."],
  element("span.muted", " ", prose(remedy), ` Since ${showTime(since)}. `),
  LINKS[kind]?.(subject),
];

function showBanner(tone, headline, reasons) {
  const items = reasons.map((reason) => element("li", reason));
  const folded = items.splice(address().name === "overview" ? MAX_UNFOLDED : 1);
  const more = byId("more-problems");
  Object.assign(byId("health"), { className: `banner ${tone}`, hidden: false });
  fill(byId("headline"), headline);
  fill(byId("problems"), items);
  more.hidden = !folded.length;
  fill(more, element("summary", `${folded.length} more`), element("ul", folded));
  document.title = tone === "good" ? "Forebay" : `⚠ ${headline} · Forebay`;
}
