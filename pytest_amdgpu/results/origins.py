"""Whose fault a cell's failure is: the device's, or PyTorch's own."""

import re

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.results.document import FAILING, Cell, Environment, Matrix, Problem
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES, KnownIssue
from pytest_amdgpu.results.summary import kind_label


def device_failures(cell: Cell) -> list[Problem]:
    """Lists those of a cell's failures that are put down to the device."""
    return [problem for problem in cell.problems if problem.status in FAILING and problem.origin == "device"]


def fault_ids(cell: Cell) -> list[str]:
    """Lists the ids of the known issues in PyTorch that a cell met."""
    return sorted({problem.known_fault for problem in cell.problems if problem.origin == "pytorch"})


def only_pytorch_fails(cell: Cell) -> bool:
    """Whether a cell fails, and known issues in PyTorch explain all of its failures."""
    return cell.status in FAILING and bool(fault_ids(cell)) and not device_failures(cell)


def explanations(cell: Cell) -> list[str]:
    """Words each known issue in PyTorch that a cell met."""
    return [KNOWN_ISSUES[issue_id].explanation() for issue_id in fault_ids(cell) if issue_id in KNOWN_ISSUES]


def with_inferred_origins(matrix: Matrix) -> Matrix:
    """Labels a matrix that was measured without probes, by op, kind, cause and torch's version."""
    issues = [issue for issue in KNOWN_ISSUES.values() if _is_expected_in(matrix.environment, issue)]
    if matrix.witnessed or not issues:
        return matrix
    return replace(matrix, cells=[_labelled(cell, issues) if cell.problems else cell for cell in matrix.cells])


def _is_expected_in(environment: Environment, issue: KnownIssue) -> bool:
    try:
        version = Version(environment.torch).base_version
    except InvalidVersion:
        return False
    return environment.backend in issue.backends and SpecifierSet(issue.torch).contains(version)


def _labelled(cell: Cell, issues: list[KnownIssue]) -> Cell:
    problems = cell.problems
    for issue in issues:
        if _could_meet(cell, issue):
            problems = [
                replace(problem, origin="pytorch", known_fault=issue.id) if _shows(problem, issue) else problem
                for problem in problems
            ]
    return replace(cell, problems=problems)


def _could_meet(cell: Cell, issue: KnownIssue) -> bool:
    if not cell.traits.is_catalogue or cell.name not in issue.ops or not issue.applies_to(cell.dtype, cell.phase):
        return False
    error = cell.metrics.get("max_rel_error")
    return issue.largest_error is None or (isinstance(error, float) and error <= issue.largest_error)


def _shows(problem: Problem, issue: KnownIssue) -> bool:
    kind = kind_label(problem.family, problem.kind)
    return any(
        problem.code == sign.cause.code
        and (not sign.kinds or kind in sign.kinds)
        and re.search(sign.error_text, problem.cause)
        for sign in issue.signs
    )
