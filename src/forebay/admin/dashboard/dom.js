// Text reaches the page only through these, as text nodes, and never as markup.

export const byId = (id) => document.getElementById(id);

// element("td.number.muted", { colSpan: 2 }, "text", node, [more]). The object is optional: it has
// properties, and attributes if their names have a dash. Null and false children are left out.
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) node.setAttribute(name, value);
    else node[name] = value;
  }
  node.append(...asNodes(children));
  return node;
}

// Replaces the children, and touches only what differs, so that focus and selection last.
// A node that stays keeps its handlers. One with the same data-key as before stays as it is.
export function fill(parent, ...children) {
  const nodes = asNodes(children);
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node) || haveOneKey(old, node)) return;
    else if (canRefill(old, node)) fill(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}

const haveOneKey = (old, node) => old.dataset?.key !== undefined && old.dataset.key === node.dataset?.key;

const canRefill = (old, node) =>
  old instanceof Element && !node.onclick && old.cloneNode().isEqualNode(node.cloneNode());

const asNodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
