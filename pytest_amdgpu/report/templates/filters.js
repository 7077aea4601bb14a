// The filter controls, and which cells they let through.

const SELECTS = ["suite", "status", "category", "dtype"];

function hasStatus(cell, status) {
  if (status === "failing") return data.failing.includes(cell.status);
  if (status === "partial") return cell.works_except.length > 0;
  return cell.status === status;
}

function matchingCells({ q, suite, status, fallback, category, dtype, finding }) {
  const inFinding = new Set(findingsByKey.get(finding)?.positions.map((position) => cells[position]));
  return new Set(
    search(q).filter(
      (cell) =>
        (!suite || cell.suite === suite) &&
        (!status || hasStatus(cell, status)) &&
        (!fallback || cell.placement === "fallback") &&
        (!category || cell.category === category) &&
        (!dtype || cell.dtype === dtype) &&
        (!finding || inFinding.has(cell)),
    ),
  );
}

function setUpFilters() {
  const options = (values) => values.filter(Boolean).map((value) => element("option", { value }, value));
  byId("category").append(...options(valuesOf(cells, "category")));
  byId("dtype").append(...options(valuesOf(cells, "dtype", DTYPE_ORDER)));
  byId("suite").parentElement.hidden = data.suites.length < 2;
  byId("category").parentElement.hidden = !cells.some((cell) => cell.category);

  byId("q").addEventListener("input", ({ target }) =>
    changeState({ q: target.value }, { replace: Boolean(readState().filters.q) }),
  );
  for (const name of SELECTS) {
    byId(name).addEventListener("change", ({ target }) => changeState({ [name]: target.value }));
  }
  byId("fallback").addEventListener("change", ({ target }) => changeState({ fallback: target.checked ? "1" : "" }));
  byId("clear").addEventListener("click", () => {
    changeState(NO_FILTERS);
    byId("results").focus({ preventScroll: true });
  });
}

function showFilters(filters, matches) {
  // Assigning an equal value would still interrupt an input method in mid-word.
  if (byId("q").value !== filters.q) byId("q").value = filters.q;
  for (const name of SELECTS) byId(name).value = filters[name];
  byId("fallback").checked = Boolean(filters.fallback);

  const isFiltered = Object.values(filters).some(Boolean);
  const all = counted(cells.length, "cell");
  byId("match-count").textContent = isFiltered ? `${thousands(matches.size)} of ${all} match` : all;
  byId("clear").hidden = !isFiltered;
  byId("no-match").hidden = !isFiltered || matches.size > 0;
  byId("active-finding").textContent =
    filters.finding && (findingsByKey.get(filters.finding)?.cause ?? "This run has no such finding.");
}
