// Which cells of matrix.html the filters let through.

const findingsByKey = new Map(data.findings.map((finding) => [finding.key, finding]));

function matchingCells(filters) {
  const { suite, finding } = filters;
  const inFinding = new Set(findingsByKey.get(finding)?.positions.map((position) => cells[position]));
  return new Set(
    searchWithin(filters).filter(
      (cell) => resultMatches(cell, filters) && (!suite || cell.suite === suite) && (!finding || inFinding.has(cell)),
    ),
  );
}

function showFilters(filters, matches) {
  showControls(filters, matches.size, cells.length);
  byId("suite").parentElement.hidden = data.suites.length < 2;
  byId("active-finding").textContent =
    filters.finding && (findingsByKey.get(filters.finding)?.cause ?? "This run has no such finding.");
}
