// Draws matrix.html from the URL.

const sections = data.suites.map(suiteSection);
let shown = { filters: null, cell: "" };

function showDetails(cellId) {
  if (!cellId) return hidePanel();
  const cell = cellsById.get(cellId);
  const content = cell ? cellDetails(cell, data.findings) : element("p", {}, "This run has no such cell.");
  showPanel(cell?.name ?? cellId, content, () => document.querySelector(`[data-cell="${CSS.escape(cellId)}"]`));
}

function showState() {
  const state = readState();
  if (state.filters.q !== shown.filters?.q) showFindings(state.filters.q);
  if (JSON.stringify(state.filters) !== JSON.stringify(shown.filters)) {
    const matches = matchingCells(state.filters);
    showFilters(state.filters, matches);
    for (const section of sections) section.show(matches, state.filters);
    showSuiteIndex(sections);
  }
  if (state.cell !== shown.cell) showDetails(state.cell);
  shown = state;
}

addEventListener("hashchange", showState);
byId("tables").append(...sections.map((section) => section.node));
setUpControls();
showState();
// A search leaves the page at its top, where the findings are.
if (!shown.cell && asksForCells(shown.filters)) goToResults();
