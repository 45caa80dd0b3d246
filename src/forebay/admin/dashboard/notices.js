// News about the collector itself, such as a restart. It stays until it is dismissed.
import { byId, element } from "./dom.js";
import { button } from "./widgets.js";

// A notice replaces the earlier one of its kind.
export function notify(kind, text) {
  withdraw(kind);
  const dismiss = button("Dismiss", () => withdraw(kind));
  byId("notices").append(element("p.banner.info.toolbar", { id: `${kind}-notice` }, element("span.grows", text), dismiss));
}

export const withdraw = (kind) => byId(`${kind}-notice`)?.remove();
