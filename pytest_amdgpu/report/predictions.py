"""Words what is predicted for the user's tests."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.findings.titles import listed

BLOCKED, UNKNOWN, FALLS_BACK, CLEAR = VERDICTS = ("blocked", "unknown", "falls back", "no known blocker")
"""The values of a cell's `prediction`, which are saved and so never change. The first that applies is the verdict."""
_MOST_CLEAR_LISTED, _MOST_EXPLAINED_ONE_BY_ONE = 20, 3

Row = tuple[str, str, list[str]]
"""A name, its verdict, and the reasons."""


class Reason(msgspec.Struct, frozen=True):
    """One cause of a prediction, with all the ops and lines that have it."""

    verdict: str
    cause: str
    """What the subjects have in common, such as "would run on the CPU"."""
    workaround: str
    subjects: dict[str, str]
    """Ops, dtypes or modes, each with the sentence that says it of that one alone."""
    calls: int
    places: tuple[str, ...]
    tests: tuple[str, ...] = ()

    def __str__(self) -> str:
        first, *others = self.subjects.values()
        what = f"{listed(list(self.subjects), 4)} {self.cause}" if others else first
        tests = f" in {counted(len(self.tests), 'test')}" if self.tests else ""
        workaround = f" Workaround: {self.workaround}" if self.workaround else ""
        return f"{what} ({counted(self.calls, 'call')}{tests}, from {listed(self.places, 2)}).{workaround}"


def by_cause(reasons: Iterable[Reason]) -> list[Reason]:
    """Joins those that have the same cause and workaround. Blockers come first, in the order in which they were met."""
    groups: dict[tuple[str, str, str], list[Reason]] = {}
    for reason in sorted(reasons, key=lambda reason: VERDICTS.index(reason.verdict)):
        groups.setdefault((reason.verdict, reason.cause, reason.workaround), []).append(reason)
    return [
        Reason(
            *shared,
            subjects={subject: text for reason in group for subject, text in reason.subjects.items()},
            calls=sum(reason.calls for reason in group),
            places=tuple(dict.fromkeys(place for reason in group for place in reason.places)),
            tests=tuple(dict.fromkeys(test for reason in group for test in reason.tests)),
        )
        for shared, group in groups.items()
    ]


def verdicts(matrix: Matrix) -> list[Row]:
    predicted = [cell for cell in matrix.cells if cell.metrics.get("prediction") in VERDICTS]
    rows = [(cell.name, cell.metrics["prediction"], cell.metrics.get("reasons", [])) for cell in predicted]
    return sorted(rows, key=lambda row: VERDICTS.index(row[1]))


def unexplained(found: Sequence[Finding], matrix: Matrix) -> list[Finding]:
    """The findings that the list of predictions does not give already."""
    predicted = {cell.id for cell in matrix.cells if cell.metrics.get("prediction") in (BLOCKED, FALLS_BACK)}
    return [finding for finding in found if not predicted.issuperset(finding.cells)]


def summary(matrix: Matrix) -> list[str]:
    """A few tests are explained one by one. More get one list by cause, which stays short however many they are."""
    rows = verdicts(matrix)
    reasons = [
        msgspec.convert({**cause, "tests": [cell.name]}, Reason)
        for cell in matrix.cells
        for cause in cell.metrics.get("causes", ())
    ]
    if not reasons or sum(verdict != CLEAR for _, verdict, _ in rows) <= _MOST_EXPLAINED_ONE_BY_ONE:
        return lines(rows, matrix.environment.profile) if rows else []
    text, causes = [_counts(rows, matrix.environment.profile)], by_cause(reasons)
    for verdict in VERDICTS:
        if names := [name for name, found, _ in rows if found == verdict]:
            text.append(f"  {verdict}: {listed(names)}")
        elif any(reason.verdict == verdict for reason in causes):
            text.append(f"  {verdict}, besides:")
        text += [f"      {reason}" for reason in causes if reason.verdict == verdict]
    return text


def lines(rows: Sequence[Row], profile: str) -> list[str]:
    clear = sum(verdict == CLEAR for _, verdict, _ in rows)
    text = [_counts(rows, profile)]
    for name, verdict, reasons in rows:
        if verdict != CLEAR or clear <= _MOST_CLEAR_LISTED:
            text += [f"  {verdict}: {name}", *(f"      {reason}" for reason in reasons)]
    return text


def _counts(rows: Sequence[Row], profile: str) -> str:
    counts = Counter(verdict for _, verdict, _ in rows)
    return f"Predicted from {profile}: {', '.join(f'{count:,} {verdict}' for verdict, count in counts.items())}"
