// Which cells and findings of matrix.html the filters let through.

const FINDINGS_UNFOLDED = 3;
const findingsById = new Map(data.findings.map((finding) => [finding.id, finding]));

function matchingCells(filters) {
  const { suite, finding } = filters;
  const inFinding = new Set(findingsById.get(finding)?.cells);
  return new Set(
    searchWithin(filters).filter(
      (cell) => resultMatches(cell, filters) && (!suite || cell.suite === suite) && (!finding || inFinding.has(cell.id)),
    ),
  );
}

function showFindings(query) {
  const [found, words] = [new Set(search(query).map((cell) => cell.id)), wordsIn(query)];
  const sought = data.findings.filter(
    (finding) => finding.cells.some((id) => found.has(id)) || findingMentions(finding, words),
  );
  const none = !sought.length && found.size > 0 && query && element("p", {}, "No finding matches. Its cells follow.");
  byId("findings").replaceChildren(...findingGroups(sought, FINDINGS_UNFOLDED), none || "");
  document.body.classList.toggle("searching", Boolean(query));
}

function showFilters(filters, matches) {
  showControls(filters, matches.size, cells.length);
  byId("suite").parentElement.hidden = data.suites.length < 2;
  byId("active-finding").textContent =
    filters.finding && (findingsById.get(filters.finding)?.title ?? "This run has no such finding.");
}
