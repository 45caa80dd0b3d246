// Shows the view that the address names.
import { element, fill } from "./dom.js";
import { VIEWS } from "./views.js";
import { errorNote, viewLink } from "./widgets.js";

const main = document.querySelector("main");
const menu = document.querySelector("header nav");
const built = new Map(); // by name: a promise of the view's element and hooks
let wanted = null; // what is shown or on its way, as text to compare
let current = null;

menu.append(...Object.entries(VIEWS).map(([name, { title }]) => viewLink(title, name)));

export function address() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const known = Object.hasOwn(VIEWS, name) ? name : "overview";
  return { ...VIEWS[known], name: known, parameters: new URLSearchParams(query) };
}

// Opens the view if it isn't open, and hands it the status. With no status, no view is shown.
export async function showView(status) {
  const { name, parameters } = address();
  for (const link of menu.children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  const target = status && `${name}?${parameters}`;
  if (target !== wanted) {
    wanted = target;
    closeView();
    if (!target) return;
    if (!built.has(name)) built.set(name, build(name));
    const view = await built.get(name);
    if (target !== wanted || current) return;
    current = view;
    view.root.hidden = false;
    if (!document.activeElement.checkVisibility()) view.root.focus({ preventScroll: true });
    view.show?.(parameters, status);
  }
  current?.update?.(status);
}

function closeView() {
  if (!current) return;
  current.root.hidden = true;
  current.hide?.();
  current = null;
}

async function build(name) {
  const root = main.appendChild(element("div.view", { id: `${name}-view`, hidden: true, tabIndex: -1 }));
  try {
    const [module] = await Promise.all([import(`./views/${name}.js`), VIEWS[name].style && addStyle(name)]);
    return { root, ...module.default(root) };
  } catch (error) {
    reportError(error);
    fill(root, errorNote(new Error("This view could not be loaded. Reload the page.")));
    return { root };
  }
}

const addStyle = (name) =>
  new Promise((onload, onerror) => {
    document.head.append(element("link", { rel: "stylesheet", href: `assets/views/${name}.css`, onload, onerror }));
  });
