// A table of cells with charts under it: what every suite but ops is built from.

const lineOf = (line) => element("div", {}, typeof line === "string" ? withCode(line) : line);
const lines = (content) => [content].flat().filter(Boolean).map(lineOf);

function cellRows(cell, columns, remarks) {
  const name = element("div", { class: "code" }, cell.name);
  const variant = element("div", { class: "muted" }, variantOf(cell));
  const measures = element(
    "tr",
    {},
    element("th", { scope: "row" }, name, variant),
    element("td", {}, resultButton(cell, cell.run, markAndWords(cell))),
    columns.map(([heading, content]) => element("td", { "data-heading": heading }, lines(content(cell.metrics, cell)))),
  );
  const firstLine = cell.detail.trim().split("\n", 1)[0];
  const said = [
    ...(firstLine ? [element("div", { class: "first-line" }, withCode(firstLine))] : []),
    ...lines([...remarks(cell.metrics), cell.hint, ...cell.notes]),
  ];
  const remarkRow = element("tr", { class: "remarks muted" }, element("td", { colspan: columns.length + 2 }, said));
  return element("tbody", {}, measures, said.length > 0 && remarkRow);
}

/**
 * `columns` maps a heading to a function from (metrics, cell) to a line or several; an empty column is left out.
 * `remarks` gives lines that need the table's whole width. `charts` draws the cells under the table.
 */
function cellTable(tableCells, { title = "", columns = {}, remarks = () => [], charts = () => [] } = {}) {
  const filled = Object.entries(columns).filter(([, content]) =>
    tableCells.some((cell) => lines(content(cell.metrics, cell)).length),
  );
  const headings = ["Name", "Status", ...filled.map(([heading]) => heading)];
  const head = element("thead", {}, element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text))));
  const table = element("table", { class: "plain" }, head, tableCells.map((cell) => cellRows(cell, filled, remarks)));
  const gallery = element("div", { class: "charts" }, charts(tableCells));
  return tableCells.length > 0 && element("div", {}, title && element("h3", {}, title), table, gallery);
}

const stacked = (...tables) => element("div", {}, tables);
