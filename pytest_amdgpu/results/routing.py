"""Reduces a run on a device that computes nothing, such as the null adapter, to what it can show.

The plugin's routing is real there. Its kernels compute nothing, so a value that is right or wrong means nothing,
and an error, a hang or a segfault may come from the unwritten memory that a later op reads.
"""

from collections import Counter

from msgspec.structs import replace

from pytest_amdgpu.base.advice import named_fault
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.document import PARTLY, Cell, CellKey, Matrix, Problem, worst
from pytest_amdgpu.results.fallbacks import refused_ops

NO_GPU = "No GPU (null adapter)"
_RAN = "The values were not checked: this adapter computes nothing."
_UNKNOWN = "It did not finish, but that may be the doing of this adapter, which computes nothing."


def as_far_as_shown(matrix: Matrix) -> Matrix:
    """Any other matrix is returned as it is."""
    if not matrix.environment.computes_nothing:
        return matrix
    # The adapter's name, vendor, driver and memory are invented.
    environment = replace(matrix.environment, device_name=NO_GPU, vendor="", arch="", driver="", memory_bytes=None)
    return replace(matrix, evidence="software", environment=environment, cells=list(map(_reduce, matrix.cells)))


def _is_routing(problem: Problem) -> bool:
    """The backend turned the call down before any kernel ran."""
    return problem.status == "unsupported" or (problem.status != "mismatch" and bool(named_fault(problem.cause)))


def _takes_ordinary_calls(cell: Cell, problems: list[Problem]) -> bool:
    """A wrong value here is a call that the backend took. Even a missing kernel takes a few, such as empty ones."""
    samples = sum((Counter(cell.families.get(family, {})) for family in BASE_FAMILIES), Counter())
    turned_down = sum(problem.count for problem in problems if problem.family in BASE_FAMILIES)
    return not refused_ops(cell) and 3 * (samples["pass"] + samples["mismatch"]) > turned_down


def _with_its_example(problem: Problem, cell: Cell) -> Problem:
    return replace(problem, decides=False, detail=cell.detail, script=cell.script) if problem.decides else problem


def _reduce(cell: Cell) -> Cell:
    if cell.status in ("not_applicable", "not_run") or "routing" in cell.metrics:
        return cell
    bare = CellKey(cell.suite, cell.name, cell.dtype, cell.phase).cell(
        "not_applicable",
        placement=cell.placement,
        category=cell.category,
        aten_ops=cell.aten_ops,
        fallback_ops=cell.fallback_ops,
    )
    workaround = {name: cell.metrics[name] for name in ("workaround",) if name in cell.metrics}
    problems = [problem for problem in cell.problems if _is_routing(problem)]
    partly = {PARTLY: True} if problems and (cell.status == "pass" or _takes_ordinary_calls(cell, problems)) else {}
    if cell.status == "pass" or (partly and all(problem.status == "unsupported" for problem in problems)):
        refused = [_with_its_example(problem, cell) for problem in problems]
        return replace(bare, detail=_RAN, problems=refused, metrics={"routing": "ran", **partly, **workaround})
    if not problems:
        ran = cell.status == "mismatch" and all(problem.status == "mismatch" for problem in cell.problems)
        return replace(bare, detail=_RAN if ran else _UNKNOWN, metrics={"routing": "ran" if ran else "unknown"})
    status = worst(problem.status for problem in problems)
    bare = replace(bare, status=status, problems=problems, metrics={"routing": status, **partly, **workaround})
    if status == cell.status and all(_is_routing(p) for p in cell.problems if p.decides or p.status == status):
        return replace(bare, detail=cell.detail, hint=cell.hint, script=cell.script)
    example = next(problem for problem in problems if problem.status == status)
    return replace(bare, detail=example.detail or example.cause, script=example.script)
