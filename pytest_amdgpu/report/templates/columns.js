// The results. `cells` only names them; each run has a string with one character for each cell.

const kinds = data.kinds.map(([status, fallsBack, isPartial, isBroken, culprit]) => ({
  status,
  placement: fallsBack ? "fallback" : "",
  exceptions: isPartial,
  broken: isBroken,
  culprit,
}));
cells.forEach((cell, index) => Object.assign(cell, { index, aten_ops: cell.ops.map((op) => data.ops[op]) }));
data.columns.forEach((column, index) => {
  column.index = index;
  for (const run of column.runs) run.column = column;
  column.supports = new Map(column.supports.map(([name, level, sentence]) => [name, { level, sentence }]));
  for (const finding of column.findings)
    Object.assign(finding, { run: column.runs[finding.run], cells: finding.cells.map((index) => cells[index]) });
});
const runsByKey = new Map(data.columns.flatMap((column) => column.runs.map((run) => [run.key, run])));

const kindIn = (run, cell) => kinds[run.marks.charCodeAt(cell.index) - data.first_code];
const runShown = (column, cell) => column.runs.at(column.older[cell.index] ?? -1);
const kindShown = (column, cell) => kindIn(runShown(column, cell), cell);

/** What a link must say to lead to one environment. */
const placeOf = (column) => (data.columns.length > 1 ? { columns: column.key } : {});

/** Columns that could not tell do not differ, and nor do a pass and a run whose values went unchecked. */
function differ(someKinds) {
  const outcomes = someKinds
    .filter(({ status }) => !data.says_nothing.includes(status))
    .map(({ status, placement }) => `${data.runs_through.includes(status) ? "" : status} ${placement}`);
  return new Set(outcomes).size > 1;
}

function chosenColumns(keys) {
  const chosen = data.columns.filter((column) => keys.split(",").includes(column.key));
  return chosen.length ? chosen : data.columns;
}

let comparison = { keys: null };

/** Reduces each cell to a pattern, the set of kinds that it has. Few patterns occur, so a filter tests each once. */
function compareColumns(keys) {
  if (keys === comparison.keys) return comparison;
  const columns = chosenColumns(keys);
  const patterns = new Map();
  const patternOf = cells.map((cell) => {
    const present = new Set(columns.map((column) => kindShown(column, cell)));
    const name = kinds.reduce((text, kind) => text + Number(present.has(kind)), "");
    if (!patterns.has(name))
      patterns.set(
        name,
        kinds.filter((kind) => present.has(kind)),
      );
    return patterns.get(name);
  });
  const cellCount = patternOf.filter((pattern) => pattern.length).length;
  comparison = { keys, columns, patterns: [...patterns.values()], patternOf, cellCount };
  return comparison;
}

const kindsMatch = (someKinds, filters) =>
  someKinds.some((kind) => resultMatches(kind, filters)) && (!filters.differ || differ(someKinds));

function matchingCells(filters, { columns, patterns, patternOf }) {
  const wanted = new Set(patterns.filter((pattern) => kindsMatch(pattern, filters)));
  const inFinding = filters.finding && new Set(findingsNamed(filters.finding, columns).flatMap((one) => one.cells));
  const hasSupport = ({ suite, name }) =>
    suite === "ops" && columns.some(({ supports }) => supports.get(name)?.level === filters.support);
  const isWanted = (cell) =>
    wanted.has(patternOf[cell.index]) && (!inFinding || inFinding.has(cell)) && (!filters.support || hasSupport(cell));
  return searchWithin(filters).filter(isWanted);
}

/** Those that tested what is sought come first, and for a search those where it has a problem. */
function answersFirst(columns, query, isInView) {
  const found = search(query).filter(isInView);
  const says = (kind) => Boolean(kind) && !data.says_nothing.includes(kind.status);
  const isProblem = (kind) => says(kind) && (!data.runs_through.includes(kind.status) || kind.placement === "fallback");
  const has = (column, test) => found.some((cell) => test(kindShown(column, cell)));
  const score = (column) => 4 * has(column, says) + 2 * column.trusted + Boolean(query && has(column, isProblem));
  const scores = new Map(columns.map((column) => [column, score(column)]));
  return [...columns].sort((a, b) => scores.get(b) - scores.get(a));
}

/** The run that a link means: the one that it names, or else the one that its column, or any column, shows. */
function runOfLink(cell, key, columns) {
  if (runsByKey.has(key)) return runsByKey.get(key);
  const column = key
    ? data.columns.find((candidate) => key.startsWith(candidate.key))
    : columns.find((candidate) => kindShown(candidate, cell));
  return column && runShown(column, cell);
}
