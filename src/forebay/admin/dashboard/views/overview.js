// The on-call's view: what happens now, what happened, and when.
import { element, fill } from "../dom.js";
import { showTime } from "../format.js";
import { sinksCard, sourcesCard, spoolCard } from "./delivery.js";
import { firstEventCard, hasHadEvents } from "./first-event.js";
import { History } from "./history.js";

export default function overview(root) {
  const history = new History();
  const [help, delivery] = [element("div.view"), element("div.view")];
  root.append(help, delivery, history.node);
  return {
    show: (parameters) => history.choose(parameters.get("last")),
    update(status) {
      const title = `No events since the start at ${showTime(status.started_at)}. Send one:`;
      fill(help, !hasHadEvents(status) && firstEventCard(title, status));
      fill(delivery, sourcesCard(status), element("div.beside", sinksCard(status), spoolCard(status)));
      history.update(status);
    },
  };
}
