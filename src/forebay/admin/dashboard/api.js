// Requests to the collector. They carry the secret: the key from the link, or the admin token.

class Refusal extends Error {
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }
}

// It tells of "refused" when the collector doesn't know the secret, which is then forgotten.
export const secretEvents = new EventTarget();

export const hasSecret = () => Boolean(sessionStorage.secret);

export const getSecret = () => sessionStorage.secret;

export function setSecret(secret) {
  sessionStorage.secret = secret;
}

// Returns the Response if it is a success, and else throws an Error whose message can be shown.
// `query` is an object of parameters, and `json` a body to POST. Other options are those of fetch.
export async function request(path, { query, json, ...options } = {}) {
  const url = query ? `${path}?${new URLSearchParams(query)}` : path;
  if (json !== undefined) options = { method: "POST", body: JSON.stringify(json), ...options };
  const secret = sessionStorage.secret;
  let reply = await send(url, options, secret);
  if (reply.status === 401 && secret) {
    await forgetIfWrong(secret, options.signal);
    reply = await send(url, options, sessionStorage.secret); // it may need none
  }
  if (reply.ok) return reply;
  const unexplained = { message: `The reply was ${reply.status} ${reply.statusText}` };
  throw new Refusal(reply.status, await reply.json().catch(() => unexplained));
}

export const requestJson = async (path, options) => (await request(path, options)).json();

async function forgetIfWrong(secret, signal) {
  const access = await (await send("access", { signal }, secret)).json();
  if (access.secret !== "wrong" || secret !== sessionStorage.secret) return;
  delete sessionStorage.secret;
  secretEvents.dispatchEvent(new CustomEvent("refused", { detail: access }));
}

async function send(url, options, secret) {
  try {
    // A header holds bytes, and the collector compares UTF-8.
    const bytes = String.fromCharCode(...new TextEncoder().encode(secret));
    const headers = { ...options.headers, ...(secret && { Authorization: `Bearer ${bytes}` }) };
    return await fetch(url, { ...options, headers });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The collector does not answer.");
  }
}
