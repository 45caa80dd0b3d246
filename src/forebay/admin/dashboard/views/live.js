// Events as they arrive, newest first. Wherever some may be missing, the list says so.
import { element, fill } from "../dom.js";
import { showTime } from "../format.js";
import { badge, button, errorNote } from "../widgets.js";
import { EventList } from "./event-list.js";
import { follow } from "./feed.js";

export default function live(root) {
  const list = new EventList();
  const state = element("span.grows", { id: "live-state", role: "status" });
  const problem = element("div");
  const streams = element("select", { ariaLabel: "Stream", onchange: chooseStream });
  const pause = button("Pause", togglePause);
  const toolbar = element("div.toolbar", element("h2", "Live events"), state, streams, pause);
  root.append(element("section.card", toolbar, problem, list.node));

  let stream = "";
  let [open, paused] = [false, false];
  let stopFeed = null;
  let connected = false;
  let heardAt = 0;
  let endGap = null; // while events go unseen

  function chooseStream() {
    location.hash = streams.value ? `live?${new URLSearchParams({ stream: streams.value })}` : "live";
  }

  function togglePause() {
    paused = !paused;
    fill(pause, paused ? "Resume" : "Pause");
    adjust("the tail was paused");
  }

  function beginGap(cause) {
    if (!connected) return;
    connected = false;
    const since = showTime(heardAt);
    const mark = list.addGap(`Events since ${since} are not shown: ${cause}.`);
    endGap = () => fill(mark, `Events from ${since} to ${showTime(Date.now() / 1000)} are not shown: ${cause}.`);
  }

  const listeners = {
    onOpen() {
      endGap?.();
      [connected, endGap] = [true, null];
      fill(problem);
      fill(state, badge("good", "Live"));
    },
    onLines(lines) {
      heardAt = Date.now() / 1000;
      list.add(lines);
    },
    onError(error) {
      beginGap("the connection was lost");
      fill(problem, errorNote({ message: `No events can be shown: ${error.message}` }));
      fill(state, badge("bad", "Trying again"));
    },
  };

  // The collector allows few tails, so one that nobody sees gives up its place.
  function adjust(cause) {
    if (open && !paused && !document.hidden) {
      if (!stopFeed) fill(state, badge("muted", "Connecting"));
      stopFeed ??= follow(stream, listeners);
    } else {
      stopFeed?.();
      stopFeed = null;
      beginGap(cause);
      fill(state, badge("warn", "Paused"));
    }
  }

  document.addEventListener("visibilitychange", () => adjust("this tab was hidden"));

  return {
    show(parameters) {
      const wanted = parameters.get("stream") ?? "";
      if (wanted !== stream) list.clear();
      [stream, open] = [wanted, true];
      adjust();
    },
    hide() {
      open = false;
      adjust("this view was closed");
    },
    update(status) {
      const names = new Set(["", ...Object.keys(status.events), "dead_letters", stream]);
      fill(streams, [...names].map((name) => new Option(name || "All streams", name)));
      if (document.activeElement !== streams || !names.has(streams.value)) streams.value = stream;
    },
  };
}
