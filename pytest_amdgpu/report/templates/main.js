// Draws the app from the URL.

const ENVIRONMENT_WIDTH = 165;
const pickers = [...byId("overview").querySelectorAll("input")];

const suiteViews = data.suites.map(({ name, title, explanation }) => ({
  name: ["findings", "workloads", "trend", ""].includes(name) ? `suite-${name}` : name,
  suite: name,
  title,
  explanation,
  draw: name === "ops" ? opsView : suiteView,
}));
const leadingView = { name: "findings", title: "Findings", explanation: "", draw: findingsView };
const workloadsView = {
  name: "workloads",
  title: "Which models run",
  explanation: "What runs, what needs a change, and what blocks the rest, by each workload's worst result in any suite.",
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
  leadingView,
  ...opsViews,
  ...(data.workloads.length ? [workloadsView] : []),
  ...otherViews,
  ...(data.columns.some((column) => column.trend.length) ? [historyView] : []),
];

let shown = { cell: "", run: "" };
let viewShown, viewBefore;
let firstColumn = 0;

function capacityOf(node) {
  const width = node.clientWidth;
  return Math.max(width > 330 ? 2 : 1, Math.floor((width - 220) / ENVIRONMENT_WIDTH));
}

/** Where some environments are out of sight, those that have the answer must not be. */
function orderOf(chosen, { filters, view: name }) {
  const view = views.find((candidate) => candidate.name === name);
  const isInView = (cell) => (view === workloadsView ? cell.suite !== "ops" : !view?.suite || cell.suite === view.suite);
  const isNarrowed = filters.q || view?.suite || view === workloadsView;
  return isNarrowed && chosen.length > capacityOf(byId("results")) ? answersFirst(chosen, filters.q, isInView) : chosen;
}

/** As many environments as fit side by side, moved along so that the open cell's is among them. */
function columnsThatFit(chosen, openColumn) {
  const count = capacityOf(byId("tables"));
  const wanted = chosen.indexOf(openColumn);
  if (wanted >= 0) firstColumn = Math.min(wanted, Math.max(firstColumn, wanted - count + 1));
  firstColumn = Math.max(0, Math.min(firstColumn, chosen.length - count));
  const columns = chosen.slice(firstColumn, firstColumn + count);

  byId("pager").hidden = columns.length === chosen.length;
  byId("column-range").textContent =
    `Environments ${firstColumn + 1}–${firstColumn + columns.length} of ${chosen.length}`;
  byId("previous-columns").setAttribute("aria-disabled", firstColumn === 0);
  byId("next-columns").setAttribute("aria-disabled", columns.at(-1) === chosen.at(-1));
  return columns;
}

/** `anchor` is a cell that should be on the page. With no view named, it chooses one; failing that, the matches do. */
function showView(state, compared, columns, anchor, isSameSelection) {
  const { filters, typed } = state;
  const matching = matchingCells(filters, compared);
  const bySuite = groupBy(matching, (cell) => cell.suite);
  const workloads = matchingWorkloads(filters, compared.columns);
  const matches = new Set(matching);
  const findings = matchingFindings(filters, compared.columns, matches);
  const ops = [...new Set(bySuite.get("ops")?.map(({ name }) => name))];
  const listed = new Map([[leadingView, findings], [opsViews[0], ops], [workloadsView, workloads]]);
  const countOf = (view) => (listed.get(view) ?? bySuite.get(view.suite) ?? []).length;
  const findingsLead = !asksForCells(filters) && (!filters.q || findings.length > 0);
  const view =
    views.find(({ name }) => name === state.view) ??
    (anchor && (viewShown === workloadsView ? viewShown : views.find(({ suite }) => suite === anchor.suite))) ??
    (isSameSelection ? viewShown : undefined) ??
    (findingsLead ? leadingView : views.find((other) => other !== leadingView && countOf(other))) ??
    leadingView;
  const isNewView = view !== viewShown;
  [viewBefore, viewShown] = [viewShown, view];

  showControls({ ...filters, q: typed }, matching.length, compared);
  showSuggestions(findings.length ? "" : filters.q);
  showAnswers(filters.q, columns);
  for (const other of views) {
    other.tab.setAttribute("aria-current", other === view ? "page" : "false");
    other.tab.lastChild.textContent = other === historyView ? "" : ` ${thousands(countOf(other))}`;
  }
  byId("results").dataset.view = view.name;
  byId("results").classList.toggle("filtered", asksForCells(filters));
  byId("active-finding").textContent =
    filters.finding && (findingsNamed(filters.finding, compared.columns)[0]?.title ?? "This page has no such finding.");
  if (isNewView) byId("views").scrollLeft = view.tab.offsetLeft - 60;
  const isSummary = view === leadingView && !Object.values(filters).some(Boolean);
  const isEmpty = view !== historyView && !countOf(view) && !isSummary;
  const context = { filters, columns, chosen: compared.columns, anchor, workloads, findings, matches };
  byId("explanation").textContent = view.explanation;
  byId("no-match").hidden = true;
  if (isEmpty) showNoMatch(filters.q, views.some(countOf));
  byId("view").replaceChildren(isEmpty ? "" : view.draw({ ...context, cells: bySuite.get(view.suite) }));
}

/** The state in the URL, with a backend's or a card's name in the search taken as a choice of columns. */
function soughtState() {
  const state = readState();
  const { q, columns } = withoutEnvironment(state.filters.q);
  const keys = columns?.map(({ key }) => key).join(",") ?? state.columns;
  return { ...state, filters: { ...state.filters, q }, columns: keys, typed: state.filters.q };
}

function showState() {
  const state = soughtState();
  const compared = compareColumns(state.columns);
  const cell = cellsById.get(state.cell);
  const run = cell && runOfLink(cell, state.run, compared.columns);
  const isNewCell = state.cell !== shown.cell || state.run !== shown.run;
  const selection = JSON.stringify([state.filters, state.typed, state.view, state.columns]);
  const isSameSelection = selection === (shown.selection ?? selection);

  // The panel takes room from the table, which is then redrawn. The cell that opened it should not move meanwhile.
  const open = run && { cell, run };
  const anchor = isSameSelection ? (open ?? shown.open) : undefined;
  const anchorTop = () => anchor && buttonFor(anchor.cell, anchor.run)?.getBoundingClientRect().top;
  const topBefore = anchorTop();
  byId("results").classList.toggle("with-details", Boolean(state.cell));
  const inOrder = orderOf(compared.columns, state);
  const order = inOrder.map(({ index }) => index).join();
  if (order !== shown.order) firstColumn = 0;
  const columns = columnsThatFit(inOrder, isNewCell && run?.column);
  const drawing = `${selection} ${columns.map(({ index }) => index)}`;
  if (drawing !== shown.drawing || (isNewCell && open && !buttonFor(cell, run))) {
    showView(state, compared, columns, anchor?.cell ?? (isNewCell ? cell : undefined), isSameSelection);
    const marked = open ?? anchor;
    markOpen(marked && buttonFor(marked.cell, marked.run));
  }
  const shift = anchorTop() - topBefore;
  if (shift) scrollBy(0, shift);

  for (const picker of pickers) picker.checked = compared.columns.some(({ key }) => key === picker.value);
  byId("all-columns").hidden = chosenColumns(readState().columns).length === data.columns.length;
  if (isNewCell) showDetails(state.cell, run, compared.columns);
  shown = { ...state, selection, drawing, open, order };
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
// Or taking off the last filter would lead to the findings, where the filters are not shown.
byId("filters").addEventListener("change", () => {
  const { view, filters } = readState();
  if (!view && !asksForCells(filters)) changeState({ view: viewBefore.name }, { replace: true });
});
byId("all-columns").addEventListener("click", () => changeState({ columns: "" }));
byId("previous-columns").addEventListener("click", () => turnColumns(-1));
byId("next-columns").addEventListener("click", () => turnColumns(1));
addEventListener("resize", showState);
addEventListener("hashchange", showState);
setUpControls();
showState();
if (!shown.cell && (shown.view || Object.values(shown.filters).some(Boolean))) goToResults();
