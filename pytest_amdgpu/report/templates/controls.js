// The filter controls, links and keys. Each only changes the URL, from which the page is then drawn.

const selects = [...byId("filters").querySelectorAll("select")];
const checkboxes = [...byId("filters").querySelectorAll("[type=checkbox]")];

function hasStatus(result, status) {
  if (status === "failing") return data.failing.includes(result.status);
  if (status === "pytorch" || status === "tool") return result.culprit === status;
  if (status === "broken") return Boolean(result.broken);
  if (status === "partial") return Boolean(result.exceptions);
  return result.status === status;
}

const resultMatches = (result, { status, fallback }) =>
  (!status || hasStatus(result, status)) && (!fallback || result.placement === "fallback");

const searchWithin = ({ q, category, dtype }) =>
  search(q).filter((cell) => (!category || cell.category === category) && (!dtype || cell.dtype === dtype));

function goToResults() {
  byId("results").scrollIntoView();
  byId("results").focus({ preventScroll: true });
}

function setUpControls() {
  const options = (values) => values.filter(Boolean).map((value) => element("option", { value }, value));
  byId("category").append(...options(valuesOf(cells, "category")));
  byId("dtype").append(...options(valuesOf(cells, "dtype", DTYPE_ORDER)));
  byId("category").parentElement.hidden = !cells.some((cell) => cell.category);

  byId("q").addEventListener("input", ({ target }) => {
    const { q, finding } = readState().filters;
    // A new search is not meant to stay within the finding that was open, nor within that finding's environment.
    changeState({ q: target.value, ...(finding && { finding: "", columns: "" }) }, { replace: Boolean(q) });
  });
  for (const select of selects) select.addEventListener("change", () => changeState({ [select.id]: select.value }));
  for (const box of checkboxes) box.addEventListener("change", () => changeState({ [box.id]: box.checked ? "1" : "" }));
  byId("clear").addEventListener("click", () => {
    changeState(NO_FILTERS);
    byId("results").focus({ preventScroll: true });
  });

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-cell]");
    if (button) changeState({ ...button.dataset });

    const shortcut = event.target.closest("a.shortcut");
    if (shortcut && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
      event.preventDefault();
      // Other filters are dropped, so that the cells shown are the ones that the link counted.
      changeState({ ...blank(STATE_NAMES), ...Object.fromEntries(new URLSearchParams(shortcut.hash.slice(1))) });
      goToResults();
    }
  });

  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") closeDetails();
    if (event.key === "/" && event.target !== byId("q") && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      byId("q").focus();
      byId("q").select();
    }
  });
}

function showControls(filters, matchCount, { cellCount, columns }) {
  // Assigning an equal value would still interrupt an input method in mid-word.
  if (byId("q").value !== filters.q) byId("q").value = filters.q;
  for (const select of selects) select.value = filters[select.id];
  for (const box of checkboxes) box.checked = Boolean(filters[box.id]);

  const isFiltered = Object.values(filters).some(Boolean);
  const all = counted(cellCount, "cell");
  byId("match-count").textContent = isFiltered ? `${thousands(matchCount)} of ${all} match` : all;
  if (columns.length > 1) byId("match-count").append(`, over ${columns.length} environments`);
  byId("clear").hidden = !isFiltered;
}

function showSuggestions(query) {
  const buttons = nearMisses(query).map((q) => {
    const button = element("button", { type: "button", class: "code" }, q);
    button.addEventListener("click", () => {
      changeState({ q });
      byId("q").focus();
    });
    return button;
  });
  byId("suggestions").replaceChildren(...(buttons.length ? ["Did you mean", ...buttons] : []));
}

/** Says why nothing is shown. What is hidden or misspelt must not be said to be untested. */
function showNoMatch(query, isInOtherViews) {
  const hidden = search(query).length;
  const [reason, text] = isInOtherViews
    ? ["elsewhere", "Nothing matches in this view. The counts beside the other views show what does."]
    : hidden
      ? ["filtered", `Filtered out: the filters or the choice of environments hide ${counted(hidden, "cell")}.`]
      : ["untested", "Nothing here has that name or that error. An op or a model that is not listed was not tested."];
  const isMisspelt = reason === "untested" && byId("suggestions").hasChildNodes();
  Object.assign(byId("no-match"), { className: reason, textContent: text, hidden: isMisspelt });
}
