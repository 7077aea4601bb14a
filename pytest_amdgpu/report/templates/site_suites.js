// Every suite but ops, side by side: a row for each cell, with its status and its main figure.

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

function suiteView({ cells: shownCells, columns, anchor }) {
  function row(cell) {
    const slots = columns.map((column) => {
      const run = runShown(column, cell);
      const kind = kindIn(run, cell);
      if (!kind) return notTested();
      const figures = figureTexts(run, cell).map((text) => element("div", {}, text));
      return element("td", { class: "edge" }, resultButton(cell, run, markAndWords(kind)), figures);
    });
    return element("tr", { class: "first" }, rowHeading(cell.name, variantOf(cell)), slots);
  }
  const options = { columnCount: columns.length, start: Math.max(0, shownCells.indexOf(anchor)) };
  return lazyTable({ class: "compared worded" }, headingRow("Cell", columns), shownCells, row, options).node;
}
