// What the tables share: a heading for each environment, buttons for results, and rows drawn as they are needed.

// A batch fills a screen. Counting it in (row, environment) pairs keeps its cost the same for any number of columns.
const PAIRS_IN_A_BATCH = 120;

const evidenceTag = (label, isTrusted) => element("span", { class: `evidence${isTrusted ? " trusted" : ""}` }, label);
const columnTitle = (column) => `${column.name} on ${column.backend}`;

const environmentHeader = (column) => [
  element("h2", {}, columnTitle(column)),
  element("p", { class: "muted" }, evidenceTag(column.label, column.trusted), ` ${column.facts.join(" · ")}`),
];

function columnHeading(column, span = 1) {
  const facts = column.facts.join(" · ");
  return element(
    "th",
    {
      scope: span > 1 ? "colgroup" : "col",
      colspan: span,
      class: "edge environment",
      title: `${columnTitle(column)} · ${facts}`,
    },
    element("b", { class: "clipped" }, column.name),
    element("div", { class: "clipped muted" }, `${column.backend} · ${facts}`),
    evidenceTag(column.label, column.trusted),
    element("div", { class: "muted" }, column.date),
  );
}

const headingRow = (title, columns, span) =>
  element(
    "tr",
    {},
    element("th", { scope: "col", class: "name" }, title),
    columns.map((one) => columnHeading(one, span)),
  );

/** A link names the column where it can, so that it still leads to the newest result after the next run. */
const linkKey = (run, cell) => (run === runShown(run.column, cell) ? run.column.key : run.key);

function resultButton(cell, run, ...content) {
  const title = `${cellTitle(cell)}: ${statusInWords(kindIn(run, cell))}, on ${run.column.name} (${run.label})`;
  const attributes = {
    type: "button",
    "data-cell": cell.id,
    "data-run": linkKey(run, cell),
    title,
    "aria-label": title,
  };
  return element("button", attributes, ...content);
}

const markAndWords = (kind) => [cellMark(kind), element("span", {}, statusInWords(kind))];

/** `draw` gives an item's rows. `start` is an item that must be drawn; those long before it wait for a button. */
function lazyTable(attributes, head, items, draw, { columnCount, start = 0 }) {
  const size = Math.ceil(PAIRS_IN_A_BATCH / Math.max(2, columnCount));
  const body = element("tbody");
  const earlier = element("button", { type: "button", class: "more" });
  const later = element("button", { type: "button", class: "more" });
  let first = start < size ? 0 : start - Math.floor(size / 2);
  let end = first;

  function extend(before, after) {
    const from = Math.max(0, first - before);
    body.prepend(...items.slice(from, first).flatMap(draw));
    body.append(...items.slice(end, end + after).flatMap(draw));
    [first, end] = [from, Math.min(items.length, end + after)];
    Object.assign(earlier, { hidden: first === 0, textContent: `Show earlier rows (${thousands(first)})` });
    Object.assign(later, { hidden: end === items.length, textContent: `Show more (${thousands(items.length - end)})` });
  }
  earlier.addEventListener("click", () => extend(size, 0));
  later.addEventListener("click", () => extend(0, size));
  const watcher = new IntersectionObserver((entries) => {
    if (!entries.at(-1).isIntersecting) return;
    extend(0, size);
    // Watching anew reports again if the button is still in sight, as on a tall screen.
    watcher.unobserve(later);
    watcher.observe(later);
  });
  watcher.observe(later);
  extend(0, size);

  const table = element("table", attributes, element("thead", {}, head), body);
  table.dataset.columns = columnCount;
  return { body, node: element("div", {}, earlier, table, later) };
}
