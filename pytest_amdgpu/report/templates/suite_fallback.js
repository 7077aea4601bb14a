// The fallback suite: what fails or falls back comes first, and the rest is folded away.

const FALLBACKS_IN_A_ROW = 4;

const fallbacksOf = (metrics) => asList(metrics.fallbacks).filter(isRecord);
const numberOrZero = (value) => (Number.isFinite(value) ? value : 0);

function fallbackLine({ op, module, calls, seconds }) {
  const count = Number.isFinite(calls) && counted(calls, "call");
  const facts = [count, labelled("in", asText(module)), secondsText(seconds)];
  return element("span", {}, element("b", { class: "code" }, asText(op)), " ", facts.filter(Boolean).join(" · "));
}

function fallbackRemarks(metrics) {
  const slowestFirst = fallbacksOf(metrics).sort((a, b) => numberOrZero(b.seconds) - numberOrZero(a.seconds));
  const leftOut = slowestFirst.length - FALLBACKS_IN_A_ROW;
  return [
    ...slowestFirst.slice(0, FALLBACKS_IN_A_ROW).map(fallbackLine),
    leftOut > 0 && `and ${leftOut} more, in the cell's details`,
    labelled("Workaround:", asText(metrics.workaround)),
  ];
}

function foldedTable(cleanCells, isOpen) {
  const noun = cleanCells.every((cell) => cell.status === "pass") ? "passing cell" : "other cell";
  const summary = element("summary", {}, `${counted(cleanCells.length, noun)} with no fallback seen`);
  return cleanCells.length > 0 && element("details", isOpen ? { open: "" } : {}, summary, cellTable(cleanCells));
}

/** A reader who has narrowed the list is looking for what is left of it. */
function fallbackView(suiteCells, isNarrowed) {
  const fallsBack = (cell) => cell.placement === "fallback" || fallbacksOf(cell.metrics).length > 0;
  const fails = (cell) => data.failing.includes(cell.status);
  const share = (cell) => numberOrZero(cell.metrics.fallback_share);
  const [clean, notable] = partition(suiteCells, (cell) => data.runs_through.includes(cell.status) && !fallsBack(cell));
  notable.sort((a, b) => fails(b) - fails(a) || fallsBack(b) - fallsBack(a) || share(b) - share(a));
  const columns = { "Share of the step's time": (metrics) => shareText(metrics.fallback_share) };
  return stacked(cellTable(notable, { columns, remarks: fallbackRemarks }), foldedTable(clean, isNarrowed || !notable.length));
}
