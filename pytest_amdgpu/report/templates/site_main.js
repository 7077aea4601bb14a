// Draws the site from the URL.

const ENVIRONMENT_WIDTH = 165;
const pickers = [...byId("overview").querySelectorAll("input")];

const suiteViews = data.suites.map(({ name, title, explanation }) => ({
  name: `suite:${name}`.replace(/^suite:(?=[a-z\d]+$)(?!workloads$|trend$)/, ""),
  suite: name,
  title,
  explanation,
  draw: name === "ops" ? opsView : suiteView,
}));
const workloadsView = {
  name: "workloads",
  title: "Which models run",
  explanation: "Each workload's worst result in any suite that runs it, and what stands in its way.",
  draw: modelsView,
};
const historyView = {
  name: "trend",
  title: "Trend",
  explanation: "Each run against the earlier ones of its environment. The other views show each cell's newest result.",
  draw: trendView,
};
const [opsViews, otherViews] = partition(suiteViews, (view) => view.suite === "ops");
const views = [
  ...opsViews,
  ...(data.workloads.length ? [workloadsView] : []),
  ...otherViews,
  ...(data.columns.some((column) => column.trend.length) ? [historyView] : []),
];

let shown = {};
let firstColumn = 0;

/** As many environments as fit side by side, moved along so that the open cell's is among them. */
function columnsThatFit(chosen, openColumn) {
  const width = byId("tables").clientWidth;
  const count = Math.max(width > 330 ? 2 : 1, Math.floor((width - 220) / ENVIRONMENT_WIDTH));
  const wanted = chosen.indexOf(openColumn);
  if (wanted >= 0) firstColumn = Math.min(wanted, Math.max(firstColumn, wanted - count + 1));
  firstColumn = Math.max(0, Math.min(firstColumn, chosen.length - count));
  const columns = chosen.slice(firstColumn, firstColumn + count);

  byId("pager").hidden = columns.length === chosen.length;
  byId("column-range").textContent = `Environments ${firstColumn + 1}–${firstColumn + columns.length} of ${chosen.length}`;
  byId("previous-columns").setAttribute("aria-disabled", firstColumn === 0);
  byId("next-columns").setAttribute("aria-disabled", columns.at(-1) === chosen.at(-1));
  return columns;
}

function showView(state, compared, open, columns) {
  const { filters } = state;
  const matching = matchingCells(filters, compared);
  const bySuite = groupBy(matching, (cell) => cell.suite);
  const workloads = matchingWorkloads(filters, compared.columns);
  const countOf = (view) => (view === workloadsView ? workloads : (bySuite.get(view.suite) ?? [])).length;
  const view =
    views.find(({ name }) => name === state.view) ??
    views.find(({ suite }) => open && suite === open.suite) ??
    views.find(countOf) ??
    views[0];

  showControls(filters, matching.length, compared.cellCount);
  for (const other of views) {
    other.tab.setAttribute("aria-current", other === view ? "page" : "false");
    other.tab.lastChild.textContent = other === historyView ? "" : ` ${thousands(countOf(other))}`;
  }
  if (!view) return;
  const isEmpty = view !== historyView && !countOf(view);
  const context = { filters, columns, chosen: compared.columns, open, workloads, matches: new Set(matching) };
  const elsewhere = element("p", { class: "empty" }, "Nothing matches in this view. The counts above show where it does.");
  byId("explanation").textContent = view.explanation;
  byId("no-match").hidden = !isEmpty || matching.length > 0;
  byId("view").replaceChildren(
    isEmpty ? (matching.length ? elsewhere : "") : view.draw({ ...context, cells: bySuite.get(view.suite) }),
  );
}

function showState() {
  const state = readState();
  const compared = compareColumns(state.columns);
  const open = cellsById.get(state.cell);
  const run = open && runOfLink(open, state.run, compared.columns);
  const isNewCell = state.cell !== (shown.cell ?? "") || state.run !== (shown.run ?? "");
  byId("results").classList.toggle("with-details", Boolean(state.cell));
  const columns = columnsThatFit(compared.columns, isNewCell && run?.column);

  const drawing = JSON.stringify([state.filters, state.view, state.columns, columns.map(({ index }) => index)]);
  const isOutOfSight = isNewCell && run && !buttonFor(open, run);
  if (drawing !== shown.drawing || isOutOfSight) {
    showView(state, compared, open ?? anchorCell(), columns);
    if (!isNewCell && run) markOpen(buttonFor(open, run));
  }
  for (const picker of pickers) picker.checked = compared.columns.some(({ key }) => key === picker.value);
  byId("all-columns").hidden = compared.columns.length === data.columns.length;
  if (isNewCell) {
    // Closing the panel can widen the table, which redraws it.
    if (!state.cell && shown.open) markOpen(buttonFor(shown.open, shown.openRun));
    showDetails(state.cell, run, compared.columns);
  }
  shown = { ...state, drawing, open: run && open, openRun: run };

  function anchorCell() {
    return isNewCell ? shown.open : null;
  }
}

function turnColumns(direction) {
  firstColumn += direction * columnsThatFit(comparison.columns).length;
  showState();
}

for (const view of views) {
  view.tab = element("button", { type: "button" }, view.title, element("span", { class: "muted" }));
  view.tab.addEventListener("click", () => changeState({ view: view.name, cell: "", run: "" }));
  byId("views").append(view.tab);
}
byId("overview").addEventListener("change", () => {
  const keys = pickers.filter((picker) => picker.checked).map((picker) => picker.value);
  changeState({ columns: keys.length < pickers.length ? keys.join(",") : "" });
  showState();
});
byId("all-columns").addEventListener("click", () => changeState({ columns: "" }));
byId("previous-columns").addEventListener("click", () => turnColumns(-1));
byId("next-columns").addEventListener("click", () => turnColumns(1));
addEventListener("resize", showState);
addEventListener("hashchange", showState);
setUpControls();
showState();
if (!shown.cell && (shown.view || Object.values(shown.filters).some(Boolean))) goToResults();
