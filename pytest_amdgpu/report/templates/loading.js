// The details of one cell in one run. A site loads them when asked, as a script: a page in a folder can't fetch.

const scriptUrls = window.trustedTypes?.createPolicy("cells", { createScriptURL: (url) => url });
const loadedChunks = new Map();

function loadChunk(url) {
  return new Promise((resolve, reject) => {
    const script = element("script");
    script.src = scriptUrls?.createScriptURL(url) ?? url;
    script.onload = () => resolve(script.cellsJson);
    script.onerror = reject;
    document.head.append(script);
  }).then(JSON.parse);
}

async function loadFile(run, name) {
  if (!isSite) return data.details[name];
  const url = `runs/${run.key}/${name}.js`;
  if (!loadedChunks.has(url)) loadedChunks.set(url, await loadChunk(url));
  return loadedChunks.get(url);
}

const loadFinding = async ({ run, id }) => (await loadFile(run, "findings")).find((finding) => finding.id === id);

/** All that one run knows of a cell. */
async function loadCell(run, cell) {
  const whole = (await loadFile(run, `cells-${cell.chunk}`)).find(({ id }) => id === cell.id);
  return { ...withEveryField(whole), index: cell.index, run };
}

function elsewhere(cell, runs, nameOf) {
  const items = runs.map((run) => {
    const kind = kindIn(run, cell);
    const words = [nameOf(run), statusInWords(kind), ...figureTexts(run, cell)].filter(Boolean).join(" · ");
    return resultButton(cell, run, cellMark(kind), element("span", {}, words));
  });
  return items.length > 1 && element("div", { class: "elsewhere" }, items);
}

async function detailsOf(cell, run, columns) {
  const { column } = run;
  const hasIt = (other) => kindIn(other, cell);
  const content = await loadCell(run, cell).then((whole) => cellDetails(whole, column), notLoaded);
  const others = columns.map((one) => runShown(one, cell)).filter(hasIt);
  const page = `runs/${run.key}/matrix.html#${new URLSearchParams({ cell: cell.id })}`;
  return [
    element("p", {}, element("b", {}, columnTitle(column)), " ", evidenceTag(run.label, column.trusted && run.whole)),
    element("p", { class: "muted" }, [...column.facts, run.date].join(" · ")),
    content,
    part(
      "Runs of this environment",
      elsewhere(cell, column.runs.filter(hasIt).reverse(), (one) => one.date),
    ),
    part(
      "Across environments",
      elsewhere(cell, others, (one) => `${columnTitle(one.column)} (${one.label})`),
    ),
    isSite && element("p", {}, element("a", { href: page }, "This run's own page")),
  ];
}

let latestRequest = null;
/** Settles once a view that loads its cells is on the page. */
let viewDrawn = null;

async function showDetails(cellId, run, columns) {
  const request = (latestRequest = {});
  if (!cellId) return hidePanel();
  const cell = cellsById.get(cellId);
  const isThere = run && kindIn(run, cell);
  const content = isThere ? await detailsOf(cell, run, columns) : element("p", {}, "This page has no such result.");
  await viewDrawn;
  // The reader may have moved on while it loaded.
  if (request === latestRequest)
    showPanel(cell?.name ?? cellId, content, () => (isThere ? buttonFor(cell, run) : null));
}

function buttonFor(cell, run) {
  const selector = `[data-cell="${CSS.escape(cell.id)}"][data-run="${linkKey(run, cell)}"]`;
  return lastPressed?.isConnected && lastPressed.matches(selector) ? lastPressed : byId("view").querySelector(selector);
}

// One cell can have several buttons, and the page should not jump from the one that was pressed to another.
let lastPressed = null;
byId("view").addEventListener("click", ({ target }) => (lastPressed = target.closest("[data-cell]")));
