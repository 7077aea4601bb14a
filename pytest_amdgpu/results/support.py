"""Tells an op that lacks a few forms from one that is missing."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.results.summary import kind_label

_NEARLY_ALL, _SOME = 0.75, 0.25


def ordinary_cases_pass(outcomes: Sequence[Outcome]) -> bool:
    """Even a missing kernel passes on empty inputs, and where a sample takes another route, so a few aren't enough."""
    ordinary = [case for case in outcomes if case.options is not None and case.status]
    if not ordinary:
        return False
    fewest = min(case.options or 0 for case in ordinary)
    plainest = [case for case in ordinary if case.options == fewest]
    # Most of an op's samples may set the one option that is refused.
    return _passing_share(ordinary) > _NEARLY_ALL or (
        _passing_share(plainest) > _NEARLY_ALL and _passing_share(ordinary) > _SOME
    )


def _passing_share(cases: Sequence[Outcome]) -> float:
    return sum(case.status == "pass" for case in cases) / len(cases)


def lacks(cell: Cell) -> list[str]:
    """The kinds of case that are refused in a cell that passes."""
    refused = [problem for problem in cell.problems if problem.status == "unsupported" and cell.status == "pass"]
    return sorted({kind_label(problem.family, problem.kind) for problem in refused})


def as_working(cell: Cell) -> Cell:
    """An `unsupported` cell as a pass that says what it lacks."""
    refused = (
        kind_label(problem.family, problem.kind) if problem.kind else f"some samples ({problem.cause})"
        for problem in cell.problems
    )
    note = f"Works, except for: {'; '.join(dict.fromkeys(refused))}."
    return replace(cell, status="pass", notes=[note, *cell.notes])
