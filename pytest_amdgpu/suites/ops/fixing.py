"""`fix` for a matrix: finds workarounds for the failing cells of its ops suite."""

from pathlib import Path

from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops.cell import PARTNERS, OpCell
from pytest_amdgpu.suites.ops.failing_calls import CollectFailingCalls
from pytest_amdgpu.workarounds.collecting import failures_in, fatal_call_in
from pytest_amdgpu.workarounds.rules import Rule
from pytest_amdgpu.workarounds.search import Search

_FAILED = ("mismatch", "error", "unsupported", "crash")
"""A cell that hung is not run again, since that may reset the GPU."""
_MOST_ROUNDS = 4


def failing_cells(matrix: Matrix) -> list[Cell]:
    """Lists the cells of a matrix that need a workaround."""
    return [cell for cell in matrix.cells if cell.status in (*_FAILED, "timeout")]


def fix_cell(cell: Cell, matrix: Matrix, search: Search, folder: Path) -> list[Rule] | None:
    """The rules with which the cell's failing cases pass, or None if they still fail. `folder` is a temporary one."""
    device = search.device
    kinds = tuple(dict.fromkeys((each.family, each.kind) for each in cell.problems if each.status in _FAILED))
    if cell.suite != "ops" or cell.status == "timeout" or "gpu_" in "".join(each.code for each in cell.problems):
        return None
    if not kinds or device.fatal_dtype(cell.dtype):
        return None
    families = tuple(dict.fromkeys(family for family, _ in kinds))
    partners = tuple(x for x in PARTNERS if "types" in families and device.dtype_outcome(x).status == "pass")
    request = OpCell(cell.name, cell.dtype, cell.phase == "backward", families, matrix.run.depth, partners)
    for attempt in range(_MOST_ROUNDS):
        calls, before = folder / str(attempt), list(search.rules)
        calls.mkdir(parents=True)
        task = CollectFailingCalls(request, kinds, tuple(search.rules), str(calls))
        outcomes = device.supervisor.run(task, confirm=False).outcomes
        if _all_pass(outcomes):
            return [rule for rule in search.rules if set(rule.ops) & {*cell.aten_ops, *_ops_in(folder)}]
        search.fix_all([*failures_in(calls), *fatal_call_in(calls)], calls)
        if search.rules == before:
            break
    return None


def _all_pass(outcomes: list[Outcome]) -> bool:
    return {outcome.status for outcome in outcomes if outcome.status} == {"pass"}


def _ops_in(folder: Path) -> set[str]:
    return {each.call.name for calls in folder.iterdir() for each in (*failures_in(calls), *fatal_call_in(calls))}
