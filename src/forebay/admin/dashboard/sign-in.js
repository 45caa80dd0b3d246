// Takes the secret from the link, the form or another tab, and says what became of it.
import { getSecret, hasSecret, requestJson, secretEvents, setSecret } from "./api.js";
import { byId, fill } from "./dom.js";
import { notify, withdraw } from "./notices.js";

const form = byId("token-form");
// Open tabs pass the secret on. In localStorage it would outlast them, for whatever has this port next.
const tabs = new BroadcastChannel(location.pathname);
let untried = null; // "link", "form" or "tab", for a secret that the collector has yet to accept

secretEvents.addEventListener("refused", ({ detail: access }) => {
  if (untried === "form") fill(byId("token-error"), "That token is wrong.");
  else if (untried === "link") notify("secret", "The key in that link is out of date, or is another collector's.");
  else if (access.admin_token) notify("secret", "The collector's admin token or key has changed.");
  else notify("secret", "The collector now has no admin token, and no longer needs or knows this page's secret.");
  untried = null;
});

function offer(secret, origin) {
  setSecret(secret);
  untried = origin;
  fill(byId("token-error"));
  withdraw("secret");
}

// The key leaves the address at once, so that it is not bookmarked or passed on.
export function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return false;
  offer(key, "link");
  history.replaceState(null, "", "#overview");
  return true;
}

export function onSignIn(then) {
  form.onsubmit = (event) => {
    event.preventDefault();
    offer(byId("token").value.trim(), "form");
    form.reset();
    then();
  };
  tabs.onmessage = ({ data: { secret } }) => {
    if (!secret) return share();
    if (hasSecret()) return;
    offer(secret, "tab");
    then();
  };
  if (!hasSecret()) tabs.postMessage({}); // asks for it
}

function share() {
  if (hasSecret() && !untried) tabs.postMessage({ secret: getSecret() });
}

export function noteAnswer() {
  if (!hasSecret() || !untried) return;
  untried = null;
  share();
}

export function hideSignIn() {
  byId("sign-in").hidden = form.hidden = true;
}

export async function showSignIn(title) {
  byId("sign-in").hidden = false;
  fill(byId("sign-in-title"), title);
  const access = await requestJson("access").catch(() => null); // the banner tells of silence
  if (!access || byId("sign-in").hidden) return;
  const appears = form.hidden && access.admin_token;
  form.hidden = !access.admin_token;
  if (appears && document.activeElement === document.body) byId("token").focus();
}
