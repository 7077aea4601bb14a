// One section for each suite. A view takes its suite's cells and returns { node, show(matches, filters) }.

const SUITE_VIEWS = new Map([
  ["ops", opsGrid],
  ["fallback", fallbackView],
  ["fp16", fp16View],
  ["memory", memoryView],
  ["throughput", throughputView],
  ["export", exportView],
]);

function suiteSection({ name, title, explanation, totals }) {
  const view = (SUITE_VIEWS.get(name) ?? cellTable)(cells.filter((cell) => cell.suite === name));
  const header = element(
    "header",
    {},
    element("h2", {}, title),
    element("p", { class: "muted" }, explanation),
    element("p", {}, Object.entries(totals).map(statusTally)),
  );
  const node = element("section", { "data-suite": name }, header, view.node);
  function show(matches, filters) {
    view.show(matches, filters);
    node.hidden = view.node.hidden;
  }
  return { title, node, show };
}

/** Buttons that jump to each section shown, since nobody would find a short table under hundreds of rows. */
function showSuiteIndex(sections) {
  const shown = sections.filter(({ node }) => !node.hidden);
  const buttons = shown.map(({ title, node }) => {
    const button = element("button", { type: "button" }, title);
    button.addEventListener("click", () => {
      node.scrollIntoView();
      node.querySelector("summary, button:not([tabindex='-1'])").focus({ preventScroll: true });
    });
    return button;
  });
  byId("suite-index").replaceChildren(...(shown.length > 1 ? ["Go to", ...buttons] : []));
}
