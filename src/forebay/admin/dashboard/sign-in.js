// Takes the secret from the link or from the form, and says what became of it.
import { hasSecret, secretEvents, setSecret } from "./api.js";
import { byId, fill } from "./dom.js";
import { notify, withdraw } from "./notices.js";

const form = byId("sign-in");
let untried = null; // where a secret came from that the collector has yet to accept

secretEvents.addEventListener("refused", () => {
  if (untried === "form") fill(byId("token-error"), "That token is wrong.");
  else if (untried === "link") notify("secret", "The key in that link is out of date, or is another collector's.");
  else notify("secret", "The collector's key or admin token has changed, so this page has forgotten the old one.");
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
}

export function noteAnswer() {
  if (hasSecret()) untried = null;
}

// With no title, it hides the form.
export function showSignIn(title) {
  const appears = title && form.hidden;
  form.hidden = !title;
  fill(byId("sign-in-title"), title);
  if (appears && document.activeElement === document.body) byId("token").focus();
}
