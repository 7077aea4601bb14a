// The op × dtype grid: a row for each op and phase, and a group of dtypes for each environment.

const opCells = cells.filter((cell) => cell.suite === "ops");
const opRows = groupBy(opCells, (cell) => cell.name);
const opDtypes = valuesOf(opCells, "dtype", DTYPE_ORDER);

function opRowNodes(name, dtypes, { columns, filters, matches }) {
  const rowCells = opRows.get(name).filter((cell) => dtypes.includes(cell.dtype));
  return valuesOf(rowCells, "phase", PHASE_ORDER).map((phase, line) => {
    const byDtype = dtypes.map((dtype) => rowCells.find((cell) => cell.dtype === dtype && cell.phase === phase));
    const slots = columns.flatMap((column) =>
      byDtype.map((cell, place) => {
        const kind = cell && kindShown(column, cell);
        const button = kind && fill(resultButton(cell, runShown(column, cell), cellMark(kind)), { tabindex: -1 });
        const isDimmed = kind && !(matches.has(cell) && resultMatches(kind, filters));
        return element("td", { class: `${place ? "" : "edge"} ${isDimmed ? "dimmed" : ""}` }, button);
      }),
    );
    const label = [
      element("span", { class: "code" }, line ? "" : name),
      element("span", { class: "phase muted" }, SHORT_PHASES[phase] ?? phase),
    ];
    const heading = element(
      "th",
      { scope: "row", class: "name", "aria-label": `${name} ${phase}` },
      element("div", {}, label),
    );
    return element("tr", { class: line ? "" : "first" }, heading, slots);
  });
}

function opsView(context) {
  const { columns, filters, anchor } = context;
  const dtypes = filters.dtype ? [filters.dtype] : opDtypes;
  const found = new Set(context.cells.map((cell) => cell.name));
  const names = partition([...found], exactNameTest(filters.q)).flat();
  const dtypeHeadings = columns.flatMap(() =>
    dtypes.map((dtype, place) =>
      element("th", { scope: "col", class: place ? "" : "edge", title: dtype }, shortDtype(dtype)),
    ),
  );
  const head = [
    headingRow("Op", columns, dtypes.length),
    element("tr", { class: "dtypes" }, element("td"), dtypeHeadings),
  ];
  const { node, body } = lazyTable(
    { id: "grid", class: "compared", "aria-label": "Ops by environment and dtype" },
    head,
    names,
    (name) => opRowNodes(name, dtypes, context),
    { columnCount: columns.length, start: Math.max(0, names.indexOf(anchor?.name)) },
  );
  addGridKeys(body)(body.querySelector("td:not(.dimmed) button"));
  return node;
}
