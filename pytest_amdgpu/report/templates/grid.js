// The op × dtype grid. Rows are built once; filtering only chooses among them.

function gridColumns(opCells) {
  const byDtype = groupBy(opCells, (cell) => cell.dtype);
  return valuesOf(opCells, "dtype", DTYPE_ORDER).flatMap((dtype) => {
    const byPhase = groupBy(byDtype.get(dtype), (cell) => cell.phase);
    const phases = valuesOf(byDtype.get(dtype), "phase", PHASE_ORDER);
    return phases.map((phase, index) => ({ dtype, phase, cells: byPhase.get(phase), edge: index ? "" : "edge" }));
  });
}

function gridHead(columns, matches) {
  const row = (name, label, headings) =>
    element("tr", { class: name }, element("th", { class: "name" }, label), headings);
  const perColumn = (tag, content) => columns.map((column) => element(tag, { class: column.edge }, content(column)));
  const dtypes = [...groupBy(columns, (column) => column.dtype)].map(([dtype, phases]) =>
    element("th", { class: "edge", colspan: phases.length }, longAndShort(dtype, shortDtype(dtype))),
  );
  const phase = (column) => SHORT_PHASES[column.phase] ?? column.phase;
  const passing = (column) => [
    element("b", {}, column.cells.filter((cell) => data.runs_through.includes(cell.status)).length),
    element("span", {}, `/${column.cells.length}`),
  ];
  const matching = (column) => column.cells.filter((cell) => matches.has(cell)).length;

  const success = cells.find((cell) => data.runs_through.includes(cell.status))?.status ?? "pass";
  const rows = [
    row("dtypes", "Op", dtypes),
    row("phases", "", perColumn("th", phase)),
    row("passing", `${data.looks[success].label} / cells`, perColumn("td", passing)),
  ];
  if (matches.size < cells.length) rows.push(row("matching", "match the filters", perColumn("td", matching)));
  return rows;
}

function gridRow(name, rowCells, columns) {
  const slots = columns.map((column) => {
    const cell = rowCells.find(({ dtype, phase }) => dtype === column.dtype && phase === column.phase);
    const button = cell && cellButton(cell, cellMark(cell));
    if (button) button.tabIndex = -1;
    return { column, cell, node: element("td", { class: column.edge }, button) };
  });
  const heading = element("th", { scope: "row", class: "name code" }, name);
  const nodes = slots.map((slot) => slot.node);
  return { name, cells: rowCells, slots, node: element("tr", {}, heading, nodes) };
}

function opsGrid(opCells) {
  const columns = gridColumns(opCells);
  const rows = [...groupBy(opCells, (cell) => cell.name)]
    .sort(([a], [b]) => a.localeCompare(b, "en"))
    .map(([name, rowCells]) => gridRow(name, rowCells, columns));
  const head = element("thead");
  const body = element("tbody");
  const node = element("div", {}, element("table", { id: "grid", "aria-label": "Ops by dtype" }, head, body));
  const moveTabStop = addGridKeys(body);

  function show(matches, filters) {
    const isShown = (column) => !filters.dtype || column.dtype === filters.dtype;
    const isExact = exactNameTest(filters.q);
    const shownRows = rows
      .filter((row) => row.cells.some((cell) => matches.has(cell)))
      .sort((a, b) => isExact(b.name) - isExact(a.name));
    for (const slot of shownRows.flatMap((row) => row.slots)) {
      slot.node.hidden = !isShown(slot.column);
      slot.node.classList.toggle("dimmed", !matches.has(slot.cell));
    }
    head.replaceChildren(...gridHead(columns.filter(isShown), matches));
    body.replaceChildren(...shownRows.map((row) => row.node));
    node.hidden = shownRows.length === 0;
    moveTabStop(body.querySelector("td:not(.dimmed) button"));
  }
  return { node, show };
}
