// The first screen: for each environment, what works, the worst problems and what to do about them.

const WORST_SHOWN = 3;
const REASONS_SHOWN = 2;
const SUCCESS_WORDS = { pass: "Run", unchecked: "Run (values unchecked)", no_known_blocker: "No known blocker" };
const PREDICTION_MARKS = { blocked: "blocked", unknown: "unknown" };

const findingsIn = (columns) => columns.flatMap(({ findings }) => findings);
const findingsNamed = (id, columns) => findingsIn(columns).filter((finding) => finding.id === id);

/** Those with a cell that matches in their own column, and those that a plain search mentions. The op's own lead. */
function matchingFindings(filters, columns, matches) {
  const words = asksForCells(filters) ? [] : wordsIn(filters.q);
  const isSought = (finding) =>
    (!filters.finding || finding.id === filters.finding) &&
    (finding.cells.some((cell) => matches.has(cell) && resultMatches(kindIn(finding.run, cell), filters)) ||
      findingMentions(finding, words));
  const sought = findingsIn(columns).filter(isSought);
  if (!filters.q) return sought;
  const isExact = exactNameTest(filters.q);
  const own = new Set([...matches].filter(({ name }) => isExact(name) || isExact(withoutOverload(withoutNamespace(name)))));
  const isOwn = (cell) => own.has(cell);
  const isSubject = (finding) => finding.kernels.some(isExact) || finding.cells.every(isOwn);
  const distance = new Map(sought.map((one) => [one, isSubject(one) ? 0 : one.cells.some(isOwn) ? 1 : 2]));
  return sought.sort((a, b) => distance.get(a) - distance.get(b));
}

const shortcut = (state, text) => element("a", { class: "shortcut link", href: `#${new URLSearchParams(state)}` }, text);

/** Names the models, by how they fare over all their dtypes. */
function modelsInWords(column) {
  const judged = data.workloads
    .map(({ name, standings }) => ({ name, ...standings[column.index] }))
    .filter(({ kind }) => kind !== undefined && !data.says_nothing.includes(kinds[kind].status));
  const runs = ({ kind }) => data.runs_through.includes(kinds[kind].status);
  function outcome(dtypes) {
    const running = dtypes.find(runs);
    if (!running) return column.evidence === "predicted" ? "Blocked" : "Do not pass";
    const words = SUCCESS_WORDS[kinds[running.kind].status];
    if (!dtypes.every(runs)) return `${words} in some dtypes`;
    return dtypes.some(({ changes }) => changes.length) ? `${words} with a change` : words;
  }
  const groups = groupBy([...groupBy(judged, ({ name }) => name)], ([, dtypes]) => outcome(dtypes));
  const sentences = [...groups].map(([words, models]) => `${words}: ${firstFew(models.map(([name]) => name), MODELS_NAMED)}.`);
  return sentences.length > 0 && [element("b", {}, "Models and tests. "), sentences.join(" ")];
}

function whatWorks(column) {
  const line = (text, view, label) => text && element("p", {}, text, " ", shortcut({ view, ...placeOf(column) }, label));
  return [line(column.ops_in_words, "ops", "See each op"), line(modelsInWords(column), "workloads", "See each model")];
}

function targetItem({ name, card, system, build, prediction, alike, total, reasons }, _, every) {
  // Many targets must still fit on one screen.
  const shown = every.length > WORST_SHOWN ? 0 : REASONS_SHOWN;
  const said = reasons.map((reason) => element("p", {}, withCode(reason)));
  const rest = said.slice(shown);
  return element(
    "li",
    {},
    element(
      "p",
      {},
      statusMark(PREDICTION_MARKS[prediction] ?? "no_known_blocker"),
      " ",
      element("b", {}, `${card || name} on ${system}: ${prediction}`),
      total > 1 && ` in ${thousands(alike)} of ${counted(total, "test")}`,
      element("span", { class: "muted" }, ` (${name}, assuming ${build})`),
    ),
    said.slice(0, shown),
    rest.length > 0 && element("details", {}, element("summary", {}, counted(rest.length, shown ? "more reason" : "reason")), rest),
  );
}

const targetsPart = ({ targets }) =>
  targets.length > 0 &&
  element(
    "section",
    { class: "targets" },
    element("h3", {}, "ROCm targets ", evidenceTag("predicted, not measured on these cards")),
    element("ul", {}, targets.map(targetItem)),
  );

function filesLine(column) {
  const link = (file, text) => element("a", { href: `runs/${column.runs.at(-1).key}/${file}` }, text);
  const page = link("matrix.html", column.runs.length > 1 ? "The latest run's page" : "The run's page");
  return isSite && element("p", { class: "muted files" }, page, " · ", link("matrix.json", "matrix.json"));
}

function columnSummary(column) {
  // PyTorch's own issues harm the reader as much as the device's do. A false alarm does not.
  const rank = ({ severity }) => Object.keys(data.severities).indexOf(severity);
  const real = column.findings.filter(({ origin }) => origin !== "tool");
  const worst = real.sort((a, b) => rank(a) - rank(b)).slice(0, WORST_SHOWN);
  const [outcome, ...tally] = column.headline.split(/(?<=\.) /);
  const heading = worst.length > 1 ? `The ${["two", "three"][worst.length - 2]} worst problems` : "The only finding";
  const others = column.findings.filter((finding) => !worst.includes(finding));
  return [
    isSite && column.caveats.map((caveat) => element("p", { class: "caveat" }, caveat)),
    element("p", { class: "headline" }, element("b", {}, outcome), tally.map((sentence) => ` ${sentence}`)),
    whatWorks(column),
    targetsPart(column),
    worst.length > 0 && element("section", { class: "worst" }, element("h3", {}, heading), worst.map(advisedCard)),
    findingGroups(others, data.columns.length > 1 ? 0 : WORST_SHOWN, "More findings"),
    filesLine(column),
  ];
}

function findingsView({ columns, filters, findings }) {
  const section = (column, content) =>
    element("section", { class: "environment-findings" }, isSite && environmentHeader(column), content);
  if (!Object.values(filters).some(Boolean))
    return element("div", { class: "cards" }, columns.map((column) => section(column, columnSummary(column))));
  // The environments on the screen, in the order of their best answers. If they have none, others answer.
  const answering = [...groupBy(findings, ({ run }) => run.column)];
  const onScreen = answering.filter(([column]) => columns.includes(column));
  const byColumn = onScreen.length ? onScreen : answering.slice(0, columns.length);
  const unfolded = Math.ceil((2 * WORST_SHOWN) / columns.length);
  return element("div", {}, byColumn.map(([column, own]) => section(column, findingGroups(own, unfolded))));
}

/** If the search names an op: its support in each environment, whichever view is open. */
function showAnswers(query, columns) {
  const name = query.trim() && [...opRows.keys()].find(exactNameTest(query));
  const answer = (column) =>
    element(
      "li",
      {},
      element("span", { class: "code" }, withoutNamespace(name)),
      isSite && [` on ${column.name} (${column.backend})`],
      ": ",
      supportWords(column, name),
      isSite && [" ", evidenceTag(column.label, column.trusted)],
    );
  byId("answers").replaceChildren(...(name ? columns.map(answer) : []));
}
