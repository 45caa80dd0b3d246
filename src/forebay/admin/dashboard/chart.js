// Charts, drawn by Plotly. It is large, so it is fetched when the first chart is needed.
import { element, fill } from "./dom.js";
import { showText } from "./format.js";
import { errorNote } from "./widgets.js";

const PALETTE = ["one", "two", "three", "four", "five", "six"];
const OPTIONS = { displayModeBar: false, showTips: false };
const PLAIN_NUMBERS = { exponentformat: "e", minexponent: 9, separatethousands: true };
const LIBRARY = "assets/plotly.js";

// All that the page lets through as markup or as a script's address. Plotly empties nodes with "".
globalThis.trustedTypes?.createPolicy("default", {
  createHTML: (html) => (html === "" ? html : null),
  createScriptURL: (url) => (url === LIBRARY ? url : null),
});

let library = null;

function loadLibrary() {
  library ??= new Promise((onload, reject) => {
    const onerror = () => {
      library = null;
      reject(new Error("The chart library could not be loaded."));
    };
    document.head.append(element("script", { src: LIBRARY, onload, onerror }));
  });
  return library;
}

// Draws into an element of the class "chart", or draws there again. The chart has:
//   label   what it shows, for those who can't see it
//   x       numbers, categories, or dates as "2027-01-04 17:05:09"
//   series  a list of { name, y, colour }. A null in y is a gap. A colour, if any, is a name from style.css.
//   kind    "line" (the default), "bar" or "scatter"
//   xType   "date", "category" or "linear", unless it is to be guessed
//   xTicks  the values of x to label, unless Plotly is to choose
//   xRange, ySuffix, legend   optional
export async function drawChart(node, chart) {
  Object.assign(node, { chart, role: "img", ariaLabel: chart.label });
  try {
    await loadLibrary();
  } catch (error) {
    return fill(node, errorNote(error));
  }
  sizes.observe(node);
  if (node.chart !== chart || !node.clientWidth) return;
  node.querySelector(".banner")?.remove();
  await Plotly.react(node, tracesOf(chart), layoutOf(chart, node), OPTIONS);
}

// This also draws a chart that was hidden when its turn came.
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (!target.isConnected) discard(target);
    else if (target.layout?.width !== target.clientWidth) drawChart(target, target.chart);
  }
});

function discard(node) {
  sizes.unobserve(node);
  Plotly.purge(node);
}

addEventListener("themechange", () => {
  for (const node of document.querySelectorAll(".chart")) if (node.chart) drawChart(node, node.chart);
});

// Plotly reads tags, entities and templates in labels.
const asLabel = (value) =>
  typeof value === "string" ? showText(value).replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`) : value;

function colourOf(name) {
  const probe = document.body.appendChild(element("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function tracesOf({ x, series, kind = "line" }) {
  return series.map(({ name, y, colour }, index) => {
    const color = colourOf(colour ?? PALETTE[index % PALETTE.length]);
    const trace = { name: asLabel(name), x: x.map(asLabel), y: y.map(asLabel), marker: { color } };
    if (kind === "bar") return { ...trace, type: "bar" };
    if (kind === "scatter") return { ...trace, mode: "markers" };
    // A point between two gaps has no line to show it.
    const size = y.map((_, at) => (y[at - 1] == null && y[at + 1] == null ? 5 : 0));
    const marker = { color, size, opacity: 1, line: { width: 0 } };
    return { ...trace, mode: size.some(Boolean) ? "lines+markers" : "lines", marker, line: { color, width: 2 } };
  });
}

function layoutOf({ series, xType, xTicks, xRange, ySuffix, legend = series.length > 1 }, node) {
  const [line, muted, text, card] = ["line", "muted", "text", "card"].map(colourOf);
  const axis = { automargin: true, fixedrange: true, gridcolor: line, linecolor: line, zerolinecolor: line };
  const ticks = xTicks && { tickvals: xTicks, ticktext: xTicks.map(asLabel) };
  return {
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif", size: 11, color: muted },
    showlegend: legend,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    hoverlabel: { bgcolor: card, bordercolor: line, font: { color: text }, namelength: -1 },
    dragmode: false,
    xaxis: { ...axis, ...ticks, type: xType ?? "-", range: xRange, showgrid: false, showline: true },
    yaxis: { ...axis, ...PLAIN_NUMBERS, rangemode: "tozero", nticks: 5, ticksuffix: ySuffix, hoverformat: ",.15~r" },
  };
}
