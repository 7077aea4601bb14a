// One section for each suite. A view takes its suite's cells and returns { node, show(matches, filters) }.

function plainTable(suiteCells, suite) {
  const rows = suiteCells.map((cell) => {
    const node = element(
      "tr",
      {},
      element("th", { scope: "row", class: "code" }, cell.name),
      element("td", {}, cell.dtype),
      element("td", {}, cell.phase),
      element("td", {}, cellButton(cell, cellMark(cell), element("span", {}, statusInWords(cell)))),
      element("td", { class: "first-line muted" }, cell.detail.trim().split("\n", 1)[0]),
    );
    return { cell, node };
  });
  const headings = ["Name", "Dtype", "Phase", "Status", "Detail"].map((text) => element("th", { scope: "col" }, text));
  const body = element("tbody");
  const table = element("table", { class: "plain" }, element("thead", {}, element("tr", {}, headings)), body);
  const node = element("section", { "data-suite": suite }, element("h2", {}, suite), table);

  function show(matches) {
    body.replaceChildren(...rows.filter((row) => matches.has(row.cell)).map((row) => row.node));
    node.hidden = body.rows.length === 0;
  }
  return { node, show };
}

const SUITE_VIEWS = new Map([["ops", opsGrid]]);

function suiteSections() {
  const bySuite = groupBy(cells, (cell) => cell.suite);
  return valuesOf(cells, "suite", ["ops"]).map((suite) => {
    const view = SUITE_VIEWS.get(suite) ?? plainTable;
    return { suite, ...view(bySuite.get(suite), suite) };
  });
}

/** Buttons that jump to each section shown, since nobody would find a short table under hundreds of rows. */
function showSuiteIndex(sections) {
  const shown = sections.filter(({ node }) => !node.hidden);
  const buttons = shown.map(({ suite, node }) => {
    const button = element("button", { type: "button" }, suite);
    button.addEventListener("click", () => {
      node.scrollIntoView();
      node.querySelector("button:not([tabindex='-1'])").focus({ preventScroll: true });
    });
    return button;
  });
  byId("suite-index").replaceChildren(...(shown.length > 1 ? ["Go to", ...buttons] : []));
}
