// The op × dtype grid: a row for each op and phase, and a group of dtypes for each environment.

const PHASE_ORDER = ["forward", "backward"];
const SHORT_PHASES = { forward: "fwd", backward: "bwd" };
const SPEAKS_FOR_ITSELF = ["works", "unchecked", "no_known_blocker", undefined];

const shortDtype = (dtype) => dtype.replace(/float(?=\d)/, "f").replace(/int(?=\d)/, "i");
const untestedMark = () => element("span", { class: "mark untested", title: "not tested" }, "\u2013");

const opCells = cells.filter((cell) => cell.suite === "ops");
const opRows = groupBy(opCells, (cell) => cell.name);
const opDtypes = valuesOf(opCells, "dtype", DTYPE_ORDER);

/** The button that an arrow key leads to, stepping over blank cells. */
function neighbourInGrid(button, key) {
  const start = button.parentElement;
  const sibling = key === "ArrowUp" || key === "ArrowLeft" ? "previousElementSibling" : "nextElementSibling";
  const isVertical = key === "ArrowUp" || key === "ArrowDown";
  let place = isVertical ? start.parentElement : start;
  while ((place = place[sibling])) {
    const found = (isVertical ? place.cells[start.cellIndex] : place)?.querySelector("button");
    if (found) return found;
  }
  return null;
}

/** Returns the function that says which of the grid's buttons Tab leads to. */
function addGridKeys(body) {
  // One tab stop for the whole grid, or Tab would take thousands of presses to get past it.
  let tabStop = null;
  function moveTabStop(button) {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = button;
    if (tabStop) tabStop.tabIndex = 0;
  }
  body.addEventListener("focusin", ({ target }) => moveTabStop(target));
  body.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    event.preventDefault();
    neighbourInGrid(event.target, event.key)?.focus();
  });
  return moveTabStop;
}

/** Under an op's marks, unless they show that it simply works. */
function supportRow(name, dtypes, columns) {
  if (columns.every(({ supports }) => SPEAKS_FOR_ITSELF.includes(supports.get(name)?.level))) return [];
  const slot = (column) => element("td", { class: "edge", colspan: dtypes.length }, supportWords(column, name));
  return element("tr", { class: "support-row" }, element("td"), columns.map(slot));
}

function opRowNodes(name, dtypes, { columns, filters, matches }) {
  const rowCells = opRows.get(name).filter((cell) => dtypes.includes(cell.dtype));
  return valuesOf(rowCells, "phase", PHASE_ORDER).map((phase, line) => {
    const byDtype = dtypes.map((dtype) => rowCells.find((cell) => cell.dtype === dtype && cell.phase === phase));
    const slots = columns.flatMap((column) =>
      byDtype.map((cell, place) => {
        const kind = cell && kindShown(column, cell);
        const button = kind && fill(resultButton(cell, runShown(column, cell), cellMark(kind)), { tabindex: -1 });
        const isDimmed = kind && !(matches.has(cell) && resultMatches(kind, filters));
        return element("td", { class: `${place ? "" : "edge"} ${isDimmed ? "dimmed" : ""}` }, button || untestedMark());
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
    (name) => [opRowNodes(name, dtypes, context), supportRow(name, dtypes, columns)].flat(),
    { columnCount: columns.length, start: Math.max(0, names.indexOf(anchor?.name)) },
  );
  addGridKeys(body)(body.querySelector("td:not(.dimmed) button"));
  return node;
}
