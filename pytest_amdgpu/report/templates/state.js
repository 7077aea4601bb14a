// The URL hash is the only store of what is filtered and open, so that every view has a link.

const FILTERS = ["q", "status", "fallback", "category", "dtype", "support", "differ", "finding"];
const PLACES = ["view", "columns", "cell", "run"];
const STATE_NAMES = [...FILTERS, ...PLACES];
const blank = (names) => Object.fromEntries(names.map((name) => [name, ""]));
const NO_FILTERS = blank(FILTERS);

function readState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const read = (names) => Object.fromEntries(names.map((name) => [name, parameters.get(name) ?? ""]));
  const places = read(PLACES);
  return { filters: read(FILTERS), ...places, view: places.view || (parameters.get("suite") ?? "") };
}

/** The search is for findings too. */
const asksForCells = (filters) => Object.values({ ...filters, q: "" }).some(Boolean);

/** `replace` keeps the change out of the history, so that Back does not undo a search letter by letter. */
function changeState(changes, { replace = false } = {}) {
  const { filters, ...places } = readState();
  const entries = Object.entries({ ...filters, ...places, ...changes }).filter(([, value]) => value);
  const hash = `#${new URLSearchParams(entries).toString().replaceAll("%2F", "/").replaceAll("%2C", ",")}`;
  if (hash === (location.hash || "#")) return;
  history[replace ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new Event("hashchange"));
}
