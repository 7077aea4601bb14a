// The URL hash is the only store of what is filtered and open, so that every view has a link.

const NO_FILTERS = { q: "", suite: "", status: "", fallback: "", category: "", dtype: "", finding: "" };

function readState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const filters = Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, parameters.get(name) ?? ""]));
  return { filters, cell: parameters.get("cell") ?? "" };
}

/** `replace` keeps the change out of the history, so that Back does not undo a search letter by letter. */
function changeState(changes, { replace = false } = {}) {
  const { filters, cell } = readState();
  const entries = Object.entries({ ...filters, cell, ...changes }).filter(([, value]) => value);
  const hash = `#${new URLSearchParams(entries).toString().replaceAll("%2F", "/")}`;
  if (hash === (location.hash || "#")) return;
  history[replace ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new Event("hashchange"));
}
