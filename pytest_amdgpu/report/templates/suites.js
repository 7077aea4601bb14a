// Every suite but ops. Several environments stand side by side; one alone gets all its figures, and charts.

const DETAILED_VIEWS = new Map([
  ["fallback", fallbackView],
  ["fp16", fp16View],
  ["memory", memoryView],
  ["throughput", throughputView],
  ["export", exportView],
]);

const FIGURE_TEXTS = {
  fallback_share: (share) => share > 0 && `${shareText(share)} of the time on the CPU`,
  max_gradient_error: (error) => `gradient error ${amountText(error)}`,
  output_error: (error) => `output error ${amountText(error)}`,
  error: (error) => `error ${amountText(error)}`,
  largest_batch: (size) => `largest batch: ${amountText(size)} samples`,
  peak_bytes: (bytes) => `peak ${bytesText(bytes)}`,
  tensor_bytes: (bytes) => `live tensors ${bytesText(bytes)}`,
  growth_bytes: (bytes) => `growth ${bytesText(bytes)} a step`,
  host_growth_bytes: (bytes) => `host growth ${bytesText(bytes)} a step`,
  samples_per_second: (speed) => `${amountText(speed)} samples/s`,
};

const figureTexts = (run, cell) =>
  (run.figures[cell.index] ?? []).map(([name, value]) => FIGURE_TEXTS[name](value)).filter(Boolean);

const rowHeading = (name, variant) =>
  element("th", { scope: "row" }, element("div", { class: "code" }, name), element("div", { class: "muted" }, variant));
const notTested = () => element("td", { class: "edge muted" }, "not tested");

function suiteView(context) {
  const hasSuite = (column) => context.cells.some((cell) => kindShown(column, cell));
  const tested = context.chosen.filter(hasSuite);
  if (tested.length === 1) return detailedView(context, tested[0]);
  const links = context.columns
    .filter(hasSuite)
    .map((column) => [" ", shortcut({ view: viewShown.name, ...placeOf(column) }, columnTitle(column))]);
  return element("div", {}, element("p", { class: "alone" }, "All figures, and charts:", links), comparedTable(context));
}

function detailedView({ cells: shownCells, filters }, column) {
  const node = element("div", { "data-suite": shownCells[0].suite }, isSite && environmentHeader(column));
  const draw = DETAILED_VIEWS.get(shownCells[0].suite) ?? ((whole) => cellTable(whole));
  const load = (cell) => loadCell(runShown(column, cell), cell);
  // The first loads the file that the others are in too.
  viewDrawn = load(shownCells[0])
    .then(() => Promise.all(shownCells.map(load)))
    .then((whole) => draw(whole, Object.values(filters).some(Boolean)), notLoaded)
    .then((content) => node.append(content));
  return node;
}

function comparedTable({ cells: shownCells, columns, anchor }) {
  function row(cell) {
    const slots = columns.map((column) => {
      const run = runShown(column, cell);
      const kind = kindIn(run, cell);
      if (!kind) return notTested();
      const figures = figureTexts(run, cell).map((text) => element("div", {}, text));
      const notes = (run.notes[cell.index] ?? []).map((note) => element("div", { class: "note muted" }, withCode(note)));
      return element("td", { class: "edge" }, resultButton(cell, run, markAndWords(kind)), figures, notes);
    });
    return element("tr", { class: "first" }, rowHeading(cell.name, variantOf(cell)), slots);
  }
  const options = { columnCount: columns.length, start: Math.max(0, shownCells.indexOf(anchor)) };
  return lazyTable({ class: "compared worded" }, headingRow("Cell", columns), shownCells, row, options).node;
}
