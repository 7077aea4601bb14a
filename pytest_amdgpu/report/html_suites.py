"""How the pages introduce each suite."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_amdgpu.report.wording import count_verdicts, falls_back, verdict
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.suites import ALL_SUITES


@dataclass(frozen=True)
class SuiteSummary:
    name: str
    title: str
    explanation: str
    totals: dict[str, int]
    fallback_count: int


def introduce_suites(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The title and explanation of each: the known suites in their order, then the others alphabetically."""
    present = set(names)
    known = {name: (suite.title, suite.explanation) for name, suite in ALL_SUITES.items() if name in present}
    return known | {name: (name, "") for name in sorted(present - known.keys())}


def summarise_suites(matrix: Matrix) -> list[SuiteSummary]:
    summaries = []
    for name, (title, explanation) in introduce_suites(cell.suite for cell in matrix.cells).items():
        cells = [cell for cell in matrix.cells if cell.suite == name]
        totals = count_verdicts(verdict(cell, matrix.evidence) for cell in cells)
        summaries.append(SuiteSummary(name, title, explanation, totals, sum(map(falls_back, cells))))
    return summaries
