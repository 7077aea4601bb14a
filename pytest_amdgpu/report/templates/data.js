// What the page was given to draw.

const data = JSON.parse(byId("data").textContent);
/** A run's own page holds its details, and a site loads them. */
const isSite = !data.details;

const EMPTY_FIELDS = {
  name: "",
  dtype: "",
  category: "",
  cases: {},
  families: {},
  problems: [],
  known_faults: [],
  aten_ops: [],
  fallback_ops: [],
  detail: "",
  notes: [],
  metrics: {},
  figures: {},
  hint: "",
  exceptions: "",
};
const DTYPE_ORDER = ["float32", "float16", "bfloat16", "float64", "int64", "bool"];

const withEveryField = (cell) => ({ ...EMPTY_FIELDS, ...cell });
const cells = data.cells.map(withEveryField);
const cellsById = new Map(cells.map((cell) => [cell.id, cell]));

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** The values that a field takes: the preferred ones in their order, then the others alphabetically. */
function valuesOf(someCells, field, preferred = []) {
  const present = new Set(someCells.map((cell) => cell[field]));
  return [...new Set([...preferred.filter((value) => present.has(value)), ...[...present].sort()])];
}

const partition = (items, test) => [items.filter(test), items.filter((item) => !test(item))];
