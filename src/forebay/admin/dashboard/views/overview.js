// The on-call's view.
import { element, fill } from "../dom.js";
import { sinksCard, sourcesCard, spoolCard } from "./delivery.js";

export default function overview(root) {
  return { update: (status) => fill(root, sourcesCard(status), element("div.beside", sinksCard(status), spoolCard(status))) };
}
