"""Whose fault a cell's failure is: the device's, or PyTorch's own."""

import re

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.results.document import FAILING, Cell, Environment, Matrix, Problem
from pytest_amdgpu.results.known_issues import KNOWN_FAULTS, KnownFault
from pytest_amdgpu.results.summary import kind_label


def device_failures(cell: Cell) -> list[Problem]:
    return [problem for problem in cell.problems if problem.status in FAILING and problem.origin == "device"]


def fault_ids(cell: Cell) -> list[str]:
    return sorted({problem.known_fault for problem in cell.problems if problem.origin == "pytorch"})


def only_pytorch_fails(cell: Cell) -> bool:
    return cell.status in FAILING and bool(fault_ids(cell)) and not device_failures(cell)


def explanations(cell: Cell) -> list[str]:
    return [KNOWN_FAULTS[fault_id].explanation() for fault_id in fault_ids(cell) if fault_id in KNOWN_FAULTS]


def with_inferred_origins(matrix: Matrix) -> Matrix:
    """Labels a matrix that was measured without witnesses, by op, kind, cause and torch's version."""
    faults = [fault for fault in KNOWN_FAULTS.values() if _is_expected_in(matrix.environment, fault)]
    if matrix.witnessed or not faults:
        return matrix
    return replace(matrix, cells=[_labelled(cell, faults) if cell.problems else cell for cell in matrix.cells])


def _is_expected_in(environment: Environment, fault: KnownFault) -> bool:
    try:
        version = Version(environment.torch).base_version
    except InvalidVersion:
        return False
    return environment.backend in fault.backends and SpecifierSet(fault.torch).contains(version)


def _labelled(cell: Cell, faults: list[KnownFault]) -> Cell:
    problems = cell.problems
    for fault in faults:
        if _could_meet(cell, fault):
            problems = [
                replace(problem, origin="pytorch", known_fault=fault.id) if _shows(problem, fault) else problem
                for problem in problems
            ]
    return replace(cell, problems=problems)


def _could_meet(cell: Cell, fault: KnownFault) -> bool:
    if cell.suite != "ops" or cell.name not in fault.ops or not fault.applies_to(cell.dtype, cell.phase):
        return False
    error = cell.metrics.get("max_rel_error")
    return fault.largest_error is None or (isinstance(error, float) and error <= fault.largest_error)


def _shows(problem: Problem, fault: KnownFault) -> bool:
    kind = kind_label(problem.family, problem.kind)
    return any(
        problem.code == sign.cause.code
        and (not sign.kinds or kind in sign.kinds)
        and re.search(sign.error_text, problem.cause)
        for sign in fault.signs
    )
