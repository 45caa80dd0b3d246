// Asks for the status each second, and hands it to the banner and to the open view.
import { hasSecret, requestJson } from "./api.js";
import { byId, fill } from "./dom.js";
import { showCountOf, showDuration, showTime } from "./format.js";
import { hideHealth, showHealth, showSilence } from "./health.js";
import { notify } from "./notices.js";
import { address, showView } from "./router.js";
import { hideSignIn, noteAnswer, onSignIn, showSignIn, takeKeyFromLink } from "./sign-in.js";
import "./theme.js";

const POLL_MILLISECONDS = 1000;
const HIDDEN_POLL_MILLISECONDS = 15_000; // the title of a hidden tab still warns
const PATIENCE_MILLISECONDS = 10_000;

let status = null; // the latest
let failure = null; // of the latest request for it
let turn = 0;

async function poll() {
  const ours = ++turn;
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const answer = await requestJson("status", { signal }).catch((error) => error);
  if (ours !== turn) return;
  setTimeout(() => ours === turn && poll(), document.hidden ? HIDDEN_POLL_MILLISECONDS : POLL_MILLISECONDS);
  failure = answer instanceof Error ? answer : null;
  if (!failure) accept(answer);
  draw();
}

function accept(latest) {
  if (status && status.started_at !== latest.started_at) {
    notify("restart", `The collector restarted at ${showTime(latest.started_at)}. Counts and history begin there.`);
  }
  status = latest;
  noteAnswer();
  const uptime = showDuration(status.time - status.started_at);
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const connections = showCountOf(status.connections, "connection");
  fill(byId("about"), `Forebay ${status.version} on ${status.listen} · up ${uptime} · ${connections} · times in ${zone}`);
}

function draw() {
  const locked = failure?.status === 401 || failure?.code === "token_not_set";
  if (locked) hideHealth();
  else if (failure) showSilence(failure, status);
  else if (status) showHealth(status);
  document.querySelector("main").classList.toggle("stale", Boolean(failure));

  const withheld = status && address().private && !hasSecret();
  if (locked || withheld) showSignIn(locked ? "This console is private" : "Events are private");
  else hideSignIn();
  showView(locked || withheld ? null : status);
}

onhashchange = () => (takeKeyFromLink() ? poll() : draw());
document.onvisibilitychange = () => document.hidden || poll();
onSignIn(poll);
takeKeyFromLink();
poll();
