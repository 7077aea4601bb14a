// What the grids of both pages have in common.

const PHASE_ORDER = ["forward", "backward"];
const SHORT_PHASES = { forward: "fwd", backward: "bwd" };

const shortDtype = (dtype) => dtype.replace(/float(?=\d)/, "f").replace(/int(?=\d)/, "i");
const longAndShort = (long, short) => [
  element("span", { class: "long" }, long),
  element("span", { class: "short" }, short),
];

/** The button that an arrow key leads to, stepping over blank cells. */
function neighbourInGrid(button, key) {
  const start = button.parentElement;
  const sibling = key === "ArrowUp" || key === "ArrowLeft" ? "previousElementSibling" : "nextElementSibling";
  const isVertical = key === "ArrowUp" || key === "ArrowDown";
  const step = (slot) => (isVertical ? slot.parentElement[sibling]?.cells[start.cellIndex] : slot[sibling]);
  for (let slot = step(start); slot; slot = step(slot)) {
    if (!slot.hidden && slot.querySelector("button")) return slot.querySelector("button");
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
