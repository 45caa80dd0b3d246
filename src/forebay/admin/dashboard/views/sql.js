// SQL over the lake: the editor, and the queries that it runs. Aborting a request cancels its query.
import { request } from "../api.js";
import { drawChart } from "../chart.js";
import { element, fill } from "../dom.js";
import { button, errorNote } from "../widgets.js";
import { showAnswer } from "./sql-answer.js";
import { tableList } from "./sql-tables.js";

export default function (root) {
  const editor = element("textarea", {
    ariaLabel: "SQL",
    rows: 7,
    spellcheck: false,
    autocapitalize: "off",
    value: sessionStorage.sql ?? "",
    oninput: keepDraft,
  });
  const runButton = element("button.primary", { type: "button", onclick: run }, "Run");
  const cancelButton = element("button", { type: "button", hidden: true, onclick: cancel }, "Cancel");
  const progress = element("span.muted.grows", { role: "status" });
  const problem = element("div");
  const result = element("div.sql-result");
  const tables = tableList({ insert, suggest, tryExample });
  let running = null;

  const hint = element("span.muted.sql-keys", "Ctrl+Enter runs, Esc cancels");
  const toolbar = element("div.toolbar", runButton, cancelButton, progress, hint);
  const card = element("section.card", element("h2", "Query"), editor, toolbar, problem);
  root.append(element("div.sql-work", tables.notice, card, result), tables.root);
  root.onkeydown = (event) => {
    if (event.key === "Escape") cancel();
    else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
    else return;
    event.preventDefault();
  };

  function keepDraft() {
    sessionStorage.sql = editor.value;
  }

  // As typing does, so that Ctrl+Z brings back what it replaces.
  function insert(text) {
    editor.focus();
    document.execCommand("insertText", false, text);
  }

  function suggest(sql) {
    editor.value ||= sql;
  }

  function tryExample(sql) {
    editor.select();
    insert(sql);
    run();
  }

  function cancel() {
    running?.abort();
  }

  // `use` gets the reply's body, and returns what to say of it. A later request ends this one.
  async function ask(json, use) {
    cancel();
    const ours = (running = new AbortController());
    setRunning(true, "Running…");
    fill(problem);
    let outcome = "";
    try {
      const reply = await request("sql", { json, signal: ours.signal });
      outcome = use(await (json.download ? reply.blob() : reply.json()));
    } catch (error) {
      if (running !== ours) return;
      if (ours.signal.aborted) outcome = "Cancelled.";
      else fill(problem, errorNote(error));
      if (!json.download) fill(result); // it would pass for this query's
    }
    setRunning(false, outcome);
  }

  function setRunning(isRunning, text) {
    if (!isRunning && document.activeElement === cancelButton) runButton.focus();
    cancelButton.hidden = !isRunning;
    result.ariaBusy = isRunning && result.hasChildNodes();
    fill(progress, text);
  }

  function run() {
    const [sql, began] = [editor.value, performance.now()];
    const downloads = ["csv", "json"].map((kind) => button(`Download ${kind.toUpperCase()}`, () => download(sql, kind)));
    ask({ sql }, (answer) => {
      const rows = showAnswer(result, answer, downloads);
      tables.refreshIfEmpty();
      return `${rows} in ${((performance.now() - began) / 1000).toFixed(1)} s`;
    });
  }

  function download(sql, kind) {
    ask({ sql, download: kind }, (file) => {
      const link = element("a", { href: URL.createObjectURL(file), download: `query.${kind}` });
      link.click();
      URL.revokeObjectURL(link.href);
      return `Saved ${link.download}`;
    });
  }

  return {
    show(parameters) {
      if (parameters.has("query")) editor.value = parameters.get("query"); // a link never runs it
      tables.refresh();
      const chart = result.querySelector(".chart");
      if (chart?.chart) drawChart(chart, chart.chart); // its answer may have come while the view was hidden
    },
    update: tables.update,
  };
}
