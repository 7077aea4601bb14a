"""Reduces a run on the null adapter to what that rig can show: `routing.py MATRIX OUT`.

The plugin's routing is real there. Its kernels compute nothing, so a value that is right or wrong means nothing,
and an error, a hang or a segfault may come from the unwritten memory that a later op reads.
"""

import re
import sys
from pathlib import Path

from msgspec.structs import replace

from pytest_amdgpu.backends.directml import DirectML
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.matrix.document import Cell, CellKey, Matrix, Problem, worst
from pytest_amdgpu.matrix.storage import encode, read_matrix

_SUITES = ("ops", "fallback", "fp16")
_RAN = "The values were not checked: this adapter computes nothing."
_UNKNOWN = "It did not finish, but that may be the doing of this adapter, which computes nothing."


def routing_only(matrix: Matrix) -> Matrix:
    # The adapter's name, vendor, driver and memory are invented.
    environment = replace(
        matrix.environment, device_name="No GPU (null adapter)", vendor="", arch="", driver="", memory_bytes=None
    )
    cells = [_reduce(cell) for cell in matrix.cells if cell.suite in _SUITES]
    return replace(matrix, evidence="software", environment=environment, cells=cells)


def _is_routing(problem: Problem) -> bool:
    is_deliberate = problem.status == "crash" and re.search(DirectML.deliberate_abort, problem.cause)
    # Autograd raises this for the plugin's views, before any kernel runs.
    is_refused = problem.status == "error" and "Cannot set version_counter for inference tensor" in problem.cause
    return problem.status == "unsupported" or bool(is_deliberate) or is_refused


def _reduce(cell: Cell) -> Cell:
    if cell.status in ("not_applicable", "not_run"):
        return cell
    bare = CellKey(cell.suite, cell.name, cell.dtype, cell.phase).cell(
        "not_applicable",
        placement=cell.placement,
        category=cell.category,
        aten_ops=cell.aten_ops,
        fallback_ops=cell.fallback_ops,
    )
    if cell.status == "pass":  # whatever edge cases it lacks
        return replace(bare, detail=_RAN, metrics={"routing": "ran"})
    problems = [problem for problem in cell.problems if _is_routing(problem)]
    if not problems:
        ran = cell.status == "mismatch" and all(problem.status == "mismatch" for problem in cell.problems)
        return replace(bare, detail=_RAN if ran else _UNKNOWN, metrics={"routing": "ran" if ran else "unknown"})
    status = worst(problem.status for problem in problems)
    bare = replace(bare, status=status, problems=problems, metrics={"routing": status})
    if status == cell.status and all(_is_routing(problem) for problem in cell.problems if problem.status == status):
        return replace(bare, detail=cell.detail, hint=cell.hint, script=cell.script)
    return replace(bare, detail=next(problem.cause for problem in problems if problem.status == status))


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    write_atomically(target, encode(routing_only(read_matrix(source))))
