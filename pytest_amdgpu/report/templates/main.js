// Draws the page from the URL, and turns clicks and keys into changes of the URL.

const sections = data.suites.map(suiteSection);
let shown = { filters: null, cell: "" };

function showState() {
  const state = readState();
  if (JSON.stringify(state.filters) !== JSON.stringify(shown.filters)) {
    const matches = matchingCells(state.filters);
    showFilters(state.filters, matches);
    for (const section of sections) section.show(matches, state.filters);
    showSuiteIndex(sections);
  }
  if (state.cell !== shown.cell) showDetails(state.cell, shown.cell);
  shown = state;
}

function goToResults() {
  byId("results").scrollIntoView();
  byId("results").focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-cell]");
  if (button) changeState({ cell: button.dataset.cell });

  const shortcut = event.target.closest("a.shortcut");
  if (shortcut && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    // Other filters are dropped, so that the cells shown are the ones that the link counted.
    changeState({ ...NO_FILTERS, cell: "", ...Object.fromEntries(new URLSearchParams(shortcut.hash.slice(1))) });
    goToResults();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeDetails();
  if (event.key === "/" && event.target !== byId("q") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("q").focus();
    byId("q").select();
  }
});

addEventListener("hashchange", showState);
byId("tables").append(...sections.map((section) => section.node));
setUpFilters();
showState();
if (!shown.cell && Object.values(shown.filters).some(Boolean)) goToResults();
