// Which models run, with what change, what blocks the rest, and the gaps that affect the most.

const GAPS_IN_A_SLOT = 3;
const GAPS_UNFOLDED = 6;

function gapLabel(number) {
  const [verdict, text] = data.gaps[number];
  if (verdict !== "fallback")
    return [statusMark(verdict), element("span", {}, withCode(`${data.looks[verdict].label}: ${text}`))];
  return [
    element("span", { class: "mark not_applicable fallback" }, "\u00a0"),
    element("span", {}, `CPU fallback: ${text}`),
  ];
}

/** A model that is refused, or that needs a change, fails as surely as one that crashes. */
function hasStatusSought(standings, filters) {
  const someKinds = standings.map(({ kind }) => kinds[kind]);
  if (filters.status !== "failing") return kindsMatch(someKinds, filters);
  const fails = ({ kind, changes }) =>
    changes.length > 0 || ![...data.runs_through, ...data.says_nothing].includes(kinds[kind].status);
  return standings.some(fails) && kindsMatch(someKinds, { ...filters, status: "" });
}

function matchingWorkloads(filters, columns) {
  const query = filters.q.trim().toLowerCase();
  const found = new Set(query ? search(filters.q).map((cell) => cell.index) : []);
  const foundModels = new Set([...found].map((index) => `${withoutOverload(cells[index].name)} ${cells[index].dtype}`));
  const isSought = ([gap, hits]) =>
    data.gaps[gap][1].toLowerCase().includes(query) || hits.some((hit) => found.has(hit));
  return data.workloads.filter(({ name, dtype, standings }) => {
    const present = columns.map((column) => standings[column.index]).filter(Boolean);
    return (
      !filters.category &&
      !filters.finding &&
      (!filters.dtype || dtype === filters.dtype) &&
      !filters.support &&
      hasStatusSought(present, filters) &&
      (name.toLowerCase().includes(query) ||
        foundModels.has(`${name} ${dtype}`) ||
        present.some(({ gaps }) => gaps.some(isSought)))
    );
  });
}

function standingWords({ kind, words }) {
  const { placement, exceptions } = kinds[kind];
  const traits = [exceptions && " in some cases", placement === "fallback" && "; some ops on the CPU"];
  return [cellMark(kinds[kind]), element("span", {}, words, traits)];
}

const firstBlocker = ({ changes, gaps }) =>
  changes.length ? undefined : gaps.map(([gap]) => data.gaps[gap]).find(([verdict]) => verdict !== "fallback");

function summaryItem(alike, standing) {
  const { status } = kinds[standing.kind];
  const [, blocker, advice] = firstBlocker(standing) ?? [];
  const names = [...groupBy(alike, ({ dtype }) => dtype)].map(([dtype, some]) =>
    [some.map(({ name }) => name).join(", "), labelled("in", variantOf({ dtype }))].filter(Boolean).join(" "),
  );
  return element(
    "li",
    {},
    element("p", {}, statusMark(status), " ", element("b", {}, `${standing.words}: `), names.join("; ")),
    blocker && element("p", { class: "muted" }, withCode(blocker)),
    [...standing.changes, advice].map((text) => adviceLine(text)),
  );
}

/** The workloads of one environment that fare alike, together: those that run, those that need a change, the rest. */
function modelsSummary(workloads, column) {
  const standingOf = ({ standings }) => standings[column.index];
  const likeness = (standing) => JSON.stringify([standing.words, standing.changes, firstBlocker(standing)]);
  const rank = ({ kind, changes }) => (data.runs_through.includes(kinds[kind].status) ? Math.sign(changes.length) : 2);
  const tested = workloads.filter(standingOf).sort((a, b) => rank(standingOf(a)) - rank(standingOf(b)));
  const groups = [...groupBy(tested, (one) => likeness(standingOf(one))).values()];
  const items = element("ul", {}, groups.map((alike) => summaryItem(alike, standingOf(alike[0]))));
  return groups.length > 0 && element("section", { class: "models-summary" }, isSite && environmentHeader(column), items);
}

function standingSlot(standing, column) {
  if (!standing) return notTested();
  const button = (index, content) => resultButton(cells[index], runShown(column, cells[index]), content);
  const gapLine = ([gap, hits]) => {
    const phases = [...new Set(hits.map((hit) => variantOf({ phase: cells[hit].phase })))].join(", ");
    const [verdict, text] = data.gaps[gap];
    const line = [phases, verdict === "fallback" ? `${text} on the CPU` : text].filter(Boolean).join(": ");
    const words = element("span", { class: "clipped" }, withCode(line));
    return fill(button(hits[0], words), { class: "gap", title: words.textContent, "aria-label": words.textContent });
  };
  const rest = standing.gaps.slice(GAPS_IN_A_SLOT);
  return element(
    "td",
    { class: "edge" },
    button(standing.cell, standingWords(standing)),
    standing.gaps.slice(0, GAPS_IN_A_SLOT).map(gapLine),
    rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`), rest.map(gapLine)),
  );
}

/** Each gap with the workloads that it affects in each column. Columns are never added up: their evidence differs. */
function rankedGaps(workloads, columns) {
  const affected = new Map();
  for (const { name, standings } of workloads) {
    for (const column of columns) {
      for (const [gap, hits] of standings[column.index]?.gaps ?? []) {
        if (!affected.has(gap)) affected.set(gap, new Map());
        const byColumn = affected.get(gap);
        if (!byColumn.has(column)) byColumn.set(column, { names: new Set(), cell: cells[hits[0]] });
        byColumn.get(column).names.add(name);
      }
    }
  }
  const widest = (byColumn) => Math.max(...[...byColumn.values()].map(({ names }) => names.size));
  const onlySlows = (gap) => data.gaps[gap][0] === "fallback";
  return [...affected].sort(([a, hitsA], [b, hitsB]) => widest(hitsB) - widest(hitsA) || onlySlows(a) - onlySlows(b));
}

function gapsTable(workloads, { columns, chosen }) {
  const tested = (column) =>
    new Set(workloads.filter((one) => one.standings[column.index]).map((one) => one.name)).size;
  const totals = columns.map(tested);
  const rows = rankedGaps(workloads, chosen).map(([gap, byColumn]) => {
    const slots = columns.map((column, place) => {
      if (!totals[place]) return notTested();
      const { names, cell } = byColumn.get(column) ?? {};
      if (!names) return element("td", { class: "edge muted" }, "not seen");
      const count = `${names.size} of ${counted(totals[place], "workload")}`;
      const button = fill(resultButton(cell, runShown(column, cell), count), { "aria-label": count });
      return element(
        "td",
        { class: "edge" },
        button,
        element("div", { class: "clipped muted" }, [...names].join(", ")),
      );
    });
    return element(
      "tr",
      { class: "first" },
      element("th", { scope: "row" }, element("div", { class: "gap-name" }, gapLabel(gap)), adviceLine(data.gaps[gap][2])),
      slots,
    );
  });
  if (!rows.length) return element("p", {}, "Nothing was seen to block or slow these workloads.");

  const body = element("tbody", {}, rows.slice(0, GAPS_UNFOLDED));
  const more = element("button", { type: "button", class: "more" }, `Show all ${rows.length} gaps`);
  more.hidden = rows.length <= GAPS_UNFOLDED;
  more.addEventListener("click", () => {
    body.append(...rows.slice(GAPS_UNFOLDED));
    more.hidden = true;
  });
  const attributes = { id: "gaps", class: "compared worded", "data-columns": columns.length };
  return [element("table", attributes, element("thead", {}, headingRow("Gap", columns)), body), more];
}

function modelsView(context) {
  const { columns, workloads } = context;
  const row = ({ name, dtype, standings }) =>
    element(
      "tr",
      { class: "first" },
      rowHeading(name, variantOf({ dtype })),
      columns.map((one) => standingSlot(standings[one.index], one)),
    );
  const attributes = { id: "workloads", class: "compared worded" };
  const table = lazyTable(attributes, headingRow("Workload", columns), workloads, row, { columnCount: columns.length });
  const gaps = gapsTable(workloads, context);
  return element(
    "div",
    {},
    element("div", { class: "summaries" }, columns.map((column) => modelsSummary(workloads, column))),
    element("h2", {}, "Gaps, the widest first"),
    gaps,
    element("h2", {}, "Workloads"),
    table.node,
  );
}
