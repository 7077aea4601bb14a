"""Words what is predicted for the user's tests."""

from collections import Counter
from collections.abc import Sequence

from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding

BLOCKED, UNKNOWN, FALLS_BACK, CLEAR = VERDICTS = ("blocked", "unknown", "falls back", "no known blocker")
"""The values of a cell's `prediction`, which are saved and so never change. The first that applies is the verdict."""
_MOST_CLEAR_LISTED = 20

Row = tuple[str, str, list[str]]
"""A name, its verdict, and the reasons."""


def verdicts(matrix: Matrix) -> list[Row]:
    predicted = [cell for cell in matrix.cells if cell.metrics.get("prediction") in VERDICTS]
    rows = [(cell.name, cell.metrics["prediction"], cell.metrics.get("reasons", [])) for cell in predicted]
    return sorted(rows, key=lambda row: VERDICTS.index(row[1]))


def unexplained(found: Sequence[Finding], matrix: Matrix) -> list[Finding]:
    """The findings that the list of predictions does not give already."""
    predicted = {cell.id for cell in matrix.cells if cell.metrics.get("prediction") in (BLOCKED, FALLS_BACK)}
    return [finding for finding in found if not predicted.issuperset(finding.cells)]


def lines(rows: Sequence[Row], profile: str) -> list[str]:
    counts = Counter(verdict for _, verdict, _ in rows)
    text = [f"Predicted from {profile}: {', '.join(f'{count:,} {verdict}' for verdict, count in counts.items())}"]
    for name, verdict, reasons in rows:
        if verdict != CLEAR or counts[CLEAR] <= _MOST_CLEAR_LISTED:
            text += [f"  {verdict}: {name}", *(f"      {reason}" for reason in reasons)]
    return text
