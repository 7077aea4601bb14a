// A table of cells with charts under it: what every suite but ops is built from.

const lines = (content) => [content].flat().filter(Boolean).map((line) => element("div", {}, line));

function cellRows(cell, columns, remarks) {
  const name = element("div", { class: "code" }, cell.name);
  const variant = element("div", { class: "muted" }, variantOf(cell));
  const measures = element(
    "tr",
    {},
    element("th", { scope: "row" }, name, variant),
    element("td", {}, cellButton(cell, cellMark(cell), element("span", {}, statusInWords(cell)))),
    columns.map(([heading, content]) => element("td", { "data-heading": heading }, lines(content(cell.metrics, cell)))),
  );
  const firstLine = cell.detail.trim().split("\n", 1)[0];
  const said = [
    ...(firstLine ? [element("div", { class: "first-line" }, firstLine)] : []),
    ...lines([...remarks(cell.metrics), cell.hint, ...cell.notes]),
  ];
  const remarkRow = element("tr", { class: "remarks muted" }, element("td", { colspan: columns.length + 2 }, said));
  return element("tbody", {}, measures, said.length > 0 && remarkRow);
}

/**
 * `columns` maps a heading to a function from (metrics, cell) to a line or several; an empty column is left out.
 * `remarks` gives lines that need the table's whole width. `charts` draws the cells that the filters let through.
 */
function cellTable(tableCells, { title = "", columns = {}, remarks = () => [], charts = () => [] } = {}) {
  const filled = Object.entries(columns).filter(([, content]) =>
    tableCells.some((cell) => lines(content(cell.metrics, cell)).length),
  );
  const rows = new Map(tableCells.map((cell) => [cell, cellRows(cell, filled, remarks)]));
  const headings = ["Name", "Status", ...filled.map(([heading]) => heading)];
  const head = element("thead", {}, element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text))));
  const table = element("table", { class: "plain" });
  const gallery = element("div", { class: "charts" });
  const node = element("div", {}, title && element("h3", {}, title), table, gallery);

  function show(matches) {
    const shownCells = tableCells.filter((cell) => matches.has(cell));
    table.replaceChildren(head, ...shownCells.map((cell) => rows.get(cell)));
    gallery.replaceChildren(...charts(shownCells).filter(Boolean));
    node.hidden = shownCells.length === 0;
  }
  return { node, show };
}

/** Several views, one under another, as one view. */
function stacked(...views) {
  const node = element("div", {}, views.map((view) => view.node));
  function show(matches, filters) {
    for (const view of views) view.show(matches, filters);
    node.hidden = views.every((view) => view.node.hidden);
  }
  return { node, show };
}
