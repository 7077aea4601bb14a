// Each environment's findings, under the sentence that says how it did.

// Shared among the environments on the screen, so that drawing costs the same for any number of them.
const FINDINGS_UNFOLDED = 6;

data.columns.forEach((column, index) => {
  column.reports = data.reports[index].map(({ run, headline, findings }) => ({
    run: runsByKey.get(run),
    headline,
    findings: findings.map(([id, title, severity, group, models, positions]) => ({
      id,
      title,
      severity,
      group: data.groups[group],
      models,
      cells: positions.map((position) => cells[position]),
    })),
  }));
});

const findingsIn = (columns) => columns.flatMap(({ reports }) => reports.flatMap(({ findings }) => findings));
const findingsNamed = (id, columns) => findingsIn(columns).filter((finding) => finding.id === id);

/** Those with a cell that matches in their own column, and those that a plain search mentions. */
function matchingFindings(filters, columns, matches) {
  const words = asksForCells(filters) ? [] : wordsIn(filters.q);
  const isSought = (finding, run) =>
    (!filters.finding || finding.id === filters.finding) &&
    (finding.cells.some((cell) => matches.has(cell) && resultMatches(kindIn(run, cell), filters)) ||
      (words.length > 0 && findingMentions(finding, words)));
  return columns.flatMap(({ reports }) =>
    reports.flatMap(({ run, findings }) => findings.filter((finding) => isSought(finding, run))),
  );
}

function runReport({ run, headline, findings }, sought, unfolded) {
  const load = async ({ id }) => (await loadFindings(run)).find((finding) => finding.id === id);
  const shownFindings = findings.filter((finding) => sought.has(finding));
  const link = (file, text) => element("a", { href: `runs/${run.key}/${file}` }, text);
  const files = [" · ", link("matrix.html", "The run's page"), " · ", link("matrix.json", "matrix.json")];
  return [
    element("p", { class: "headline" }, headline),
    element("p", { class: "muted" }, run.date, files),
    findings.length > 0 && !shownFindings.length && element("p", {}, "No finding matches."),
    findingGroups(shownFindings, unfolded, { load, place: { columns: run.column.key } }),
  ];
}

function findingsView({ columns, findings }) {
  const sought = new Set(findings);
  const unfolded = Math.max(1, Math.floor(FINDINGS_UNFOLDED / Math.max(2, columns.length)));
  const section = (column) =>
    element(
      "section",
      { class: "environment-findings" },
      environmentHeader(column),
      column.reports.map((report) => runReport(report, sought, unfolded)),
    );
  return element("div", {}, columns.map(section));
}
