// A chart of a query's rows. It guesses the axes, and the user may change them.
import { drawChart } from "../chart.js";
import { element, fill } from "../dom.js";
import { showText } from "../format.js";

const MOST_SERIES = 6; // one for each colour
const MOST_COLUMNS_TO_GUESS = 3;
const FEW_TIMES = 3; // between so few, Plotly would label hours or milliseconds
const X_TYPES = { time: "date", number: "linear", text: "category" };

// Null if there is nothing to draw.
export function chartCard({ columns, rows }) {
  const all = columns.map(({ name }, index) => [String(index), showText(name)]);
  const numbers = all.filter(([index]) => columns[index].kind === "number");
  if (!numbers.length || columns.length < 2 || rows.length === 0) return null;

  const y = choice("Y", numbers, numbers.at(-1));
  const others = all.filter(([index]) => index !== y.value);
  const x = choice("X", all, others.find(([index]) => columns[index].kind === "time") ?? others[0]);
  const third = others.find(([index]) => index !== x.value && columns[index].kind === "text");
  const isSimple = columns.length <= MOST_COLUMNS_TO_GUESS;
  const split = choice("Split by", [["", "nothing"], ...all], isSimple && third);
  const kind = choice("Kind", [["", "none"], ["bar", "bars"], ["line", "lines"], ["scatter", "points"]]);
  const hasOneX = rows.every((row) => row[x.value] === rows[0][x.value]);
  if (isSimple) kind.value = columns[x.value].kind === "text" || hasOneX ? "bar" : "line";
  const canvas = element("div.chart");
  const note = element("p.muted");

  function draw() {
    canvas.hidden = note.hidden = !kind.value;
    if (!kind.value) return;
    const xKind = columns[x.value].kind;
    const nameOf = (row) => (split.value ? (row[split.value] ?? "NULL") : columns[y.value].name);
    const points = rows.map((row) => ({ x: position(row[x.value], xKind), y: finite(row[y.value]), name: nameOf(row) }));
    const names = [...new Set(points.map(({ name }) => name))];
    const shown = names.slice(0, MOST_SERIES);
    const drawn = points.filter((point) => point.x !== null && shown.includes(point.name));
    if (xKind !== "text") drawn.sort((a, b) => (a.x > b.x) - (a.x < b.x));
    fill(note, xKind === "time" && "Times are in UTC. ", names.length > MOST_SERIES && `Only the first ${MOST_SERIES} of ${names.length} series are drawn.`);
    const label = `${columns[y.value].name} by ${columns[x.value].name}`;
    const places = [...new Set(drawn.map((point) => point.x))];
    const xTicks = xKind === "time" && places.length <= FEW_TIMES ? places : undefined;
    drawChart(canvas, { label, kind: kind.value, xType: X_TYPES[xKind], xTicks, legend: Boolean(split.value), ...asSeries(drawn, shown) });
  }

  const controls = [kind, x, y, split].map((select) => select.parentNode);
  const toolbar = element("div.toolbar", { onchange: draw }, element("h2.grows", "Chart"), controls);
  return { root: element("section.card", toolbar, canvas, note), draw };
}

// A <select> inside its label. An option is [value, text].
function choice(title, options, chosen) {
  const select = element("select", { ariaLabel: title }, options.map(([value, text]) => element("option", { value }, text)));
  if (chosen) [select.value] = chosen;
  element("label", `${title} `, select);
  return select;
}

const finite = (text) => (text !== null && Number.isFinite(Number(text)) ? Number(text) : null);

function position(text, kind) {
  if (kind === "number") return finite(text);
  return kind === "time" ? (text?.replace("T", " ").replace("Z", "") ?? null) : (text ?? "NULL");
}

// The series share their x. A series that has one x twice gets a second place for it.
function asSeries(points, names) {
  const x = [];
  const places = new Map();
  const series = new Map(names.map((name) => [name, []]));
  for (const point of points) {
    const y = series.get(point.name);
    if (!places.has(point.x) || places.get(point.x) in y) places.set(point.x, x.push(point.x) - 1);
    y[places.get(point.x)] = point.y;
  }
  return { x, series: [...series].map(([name, y]) => ({ name, y: x.map((_, place) => y[place] ?? null) })) };
}
