// How an environment with several runs has changed.

const CHANGES_LISTED = 200;
const TREND_LINES = [
  ["solid", (status) => data.runs_through.includes(status)],
  ["dashed", (status) => data.failing.includes(status), "failing"],
  ["dotted", (status) => status === "unsupported", "unsupported"],
];

function trendChart(column) {
  const best = column.trend.flatMap(({ totals }) => totals).find(([status]) => data.runs_through.includes(status));
  const series = TREND_LINES.map(([style, counts, name = data.looks[best?.[0]]?.label]) => {
    const points = column.trend.map(({ totals }, index) => [
      index + 1,
      totals.reduce((sum, [status, count]) => sum + (counts(status) ? count : 0), 0),
    ]);
    return { name, style, points, summary: `${thousands(points[0][1])} to ${thousands(points.at(-1)[1])}` };
  });
  return lineChart({
    title: "Cells by status",
    xLabel: "run",
    yLabel: "cells",
    series: series.filter((one) => one.name),
  });
}

function changeList(title, positions, run, matches) {
  const changed = positions.map((position) => cells[position]).filter((cell) => matches.has(cell));
  if (!changed.length) return element("div", { class: "muted" }, `${title}: 0`);
  const items = changed.slice(0, CHANGES_LISTED).map((cell) => {
    const name = element("span", { class: "code" }, cell.id);
    return resultButton(cell, run, cellMark(kindIn(run, cell)), name);
  });
  const rest = changed.length - items.length;
  const summary = element("summary", {}, `${title}: ${thousands(changed.length)}`);
  return element("details", {}, summary, items, rest > 0 && `and ${thousands(rest)} more; search to narrow them down`);
}

function trendRow(run, index, matches) {
  const { totals, fallbacks, changes } = run.column.trend[index];
  const cellCount = totals.reduce((sum, [, count]) => sum + count, 0);
  const facts = [
    counted(cellCount, "cell"),
    run.depth && `${run.depth} depth`,
    `${thousands(fallbacks)} with CPU fallback`,
  ];
  const link = element("a", { href: `runs/${run.key}/matrix.html` }, `Run ${index + 1}, ${run.date}`);
  return element(
    "li",
    {},
    element("p", {}, link, " ", !run.whole && evidenceTag("incomplete"), " ", facts.filter(Boolean).join(" · ")),
    element("p", {}, totals.map(statusTally)),
    changes && [changeList("Regressions", changes[0], run, matches), changeList("Fixes", changes[1], run, matches)],
  );
}

function trendView({ chosen, filters }) {
  const matches = new Set(searchWithin(filters));
  const sections = chosen
    .filter((column) => column.trend.length)
    .map((column) => {
      const runs = column.runs.map((run, index) => trendRow(run, index, matches)).reverse();
      return element(
        "section",
        { class: "trend" },
        environmentHeader(column),
        element("div", { class: "beside" }, trendChart(column), element("ul", {}, runs)),
      );
    });
  return element("div", {}, sections);
}
