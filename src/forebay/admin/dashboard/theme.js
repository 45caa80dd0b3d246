// Light or dark: as the system has it, until the viewer chooses.
import { byId } from "./dom.js";

const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function apply() {
  root.dataset.theme = localStorage.theme ?? (systemIsDark.matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

byId("theme").onclick = () => {
  localStorage.theme = root.dataset.theme === "dark" ? "light" : "dark";
  apply();
};
systemIsDark.onchange = apply;
apply();
