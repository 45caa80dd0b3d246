// Keeps a request to /tail open, and opens it again when it ends.
import { request } from "../api.js";

const EVENTS_A_SECOND = 50; // more than anyone reads
const RETRY_MILLISECONDS = 2000;
const SILENCE_MILLISECONDS = 15_000; // the collector sends a blank line each second

// Calls onOpen(), onLines(lines) and onError(error), until the function that it returns is called.
export function follow(stream, { onOpen, onLines, onError }) {
  const stop = new AbortController();
  const query = { rate: EVENTS_A_SECOND, ...(stream && { stream }) };

  async function read() {
    const silence = new AbortController();
    const signal = AbortSignal.any([stop.signal, silence.signal]);
    const reply = await request("tail", { query, signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunks = 0; ; chunks++) {
      const timer = setTimeout(() => silence.abort(), SILENCE_MILLISECONDS);
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      clearTimeout(timer);
      if (done || signal.aborted) throw new Error("the connection to the collector was lost");
      if (!chunks) onOpen();
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      const failure = lines.find((line) => line.startsWith('{"error":'));
      onLines(lines.filter((line) => line && line !== failure));
      if (failure) throw new Error(JSON.parse(failure).error);
    }
  }

  (async () => {
    while (!stop.signal.aborted) {
      await read().catch((error) => stop.signal.aborted || onError(error));
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  })();
  return () => stop.abort();
}
