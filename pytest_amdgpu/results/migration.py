"""Fills in the fields that earlier releases saved a matrix without.

Only here are facts read from names and prose. Those are the old releases' own, so never update them.
"""

import re

from msgspec.structs import replace

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Matrix, Problem, Status

_WORDINGS = {
    "Wrong values": Cause.WRONG_VALUES,
    "Wrong NaN or infinity": Cause.WRONG_NON_FINITE,
    "Wrong shape": Cause.WRONG_SHAPE,
    "Wrong dtype": Cause.WRONG_DTYPE,
    "Wrong number of results": Cause.WRONG_RESULT_COUNT,
    "Result on the wrong device": Cause.WRONG_DEVICE,
    "Wrong seeding": Cause.WRONG_SEEDING,
    "Wrong distribution": Cause.WRONG_DISTRIBUTION,
    "Changes an input": Cause.CHANGES_INPUT,
    "Writes outside a view": Cause.WRITES_OUTSIDE_VIEW,
    "No output requires a gradient, though one does on the CPU.": Cause.NO_GRADIENT,
    "Accumulates in half precision": Cause.HALF_ACCUMULATOR,
    "An intermediate overflows": Cause.INTERMEDIATE_OVERFLOW,
    "Overflow does not give infinity": Cause.OVERFLOW_STAYS_FINITE,
    "Wrong with a mask": Cause.WRONG_WITH_MASK,
    "Wrong, flat or NaN image": Cause.WRONG_IMAGE,
    "Wrong values, in float32 too": Cause.WRONG_IN_FLOAT32_TOO,
    "Wrong autocast": Cause.WRONG_AUTOCAST,
    "Wrong GradScaler step": Cause.WRONG_GRAD_SCALER,
    "Overflow": Cause.OVERFLOW,
    "Wrong op": Cause.WRONG_OP,
    "Wrong output": Cause.WRONG_OUTPUT,
    "Wrong output in eval mode": Cause.WRONG_EVAL_OUTPUT,
    "Wrong loss": Cause.WRONG_LOSS,
    "Wrong gradient": Cause.WRONG_GRADIENT,
    "Dropped gradient": Cause.DROPPED_GRADIENT,
    "Non-finite gradients": Cause.NON_FINITE_GRADIENTS,
    "Wrong optimizer step": Cause.WRONG_OPTIMIZER_STEP,
    "Wrong buffer": Cause.WRONG_BUFFER,
    "Does not learn": Cause.DOES_NOT_LEARN,
    "CPU fallback": Cause.CPU_FALLBACK,
    "synchronize() returns before the queued work has finished": Cause.SYNCHRONIZE_RETURNS_EARLY,
    "Out of memory": Cause.OUT_OF_MEMORY,
    "The device was lost": Cause.DEVICE_LOST,
    "The machine froze or went down": Cause.MACHINE_DOWN,
    "The run was cut off twice": Cause.CUT_OFF_TWICE,
}
_BY_STATUS: dict[Status, Cause] = {
    "crash": Cause.PROCESS_DIED,
    "timeout": Cause.HUNG,
    "leak": Cause.MEMORY_GROWS,
    "error": Cause.RAISED,
    "unsupported": Cause.UNSUPPORTED,
    "not_run": Cause.NOT_MEASURED,
}
_NULL_ADAPTERS = ("Null ", "Fake ", "No GPU (null adapter)")
_FATAL_DTYPE = re.compile(r"Every \w+ tensor does this, ")
_ASSERTION = re.compile(r"(AssertionError|Failed)\b")


def migrated(matrix: Matrix) -> Matrix:
    """A matrix as this release would have saved it. A resumed or merged run may have both old and new cells."""
    environment = matrix.environment
    if environment.backend == "directml" and environment.device_name.startswith(_NULL_ADAPTERS):
        environment = replace(environment, computes_nothing=True)
    return replace(matrix, environment=environment, cells=[_coded(cell) for cell in matrix.cells])


def _coded(cell: Cell) -> Cell:
    if all(problem.code for problem in cell.problems):
        return cell
    deciding = _deciding(cell)
    problems = [replace(old, code=old.code or _cause(old, cell).code, decides=old is deciding) for old in cell.problems]
    return replace(cell, problems=problems)


def _deciding(cell: Cell) -> Problem | None:
    """The one that the cell's detail and script are about."""

    def likeness(problem: Problem) -> tuple[bool, bool]:
        label = ": ".join(filter(None, [problem.family, problem.kind]))
        return f"\nCase ({label})" in cell.detail, cell.detail.startswith(problem.cause[:30])

    return max((problem for problem in cell.problems if problem.status == cell.status), key=likeness, default=None)


def _cause(problem: Problem, cell: Cell) -> Cause:
    if problem.status in ("crash", "timeout") and _FATAL_DTYPE.match(cell.detail):
        return Cause.FATAL_DTYPE
    if problem.cause in _WORDINGS:
        return _WORDINGS[problem.cause]
    if problem.status == "mismatch" and _ASSERTION.match(problem.cause):
        return Cause.ASSERTION_FAILED
    if problem.family == "prediction" or problem.cause.startswith("Predicted: "):
        return Cause.PREDICTED
    return _BY_STATUS.get(problem.status, Cause.OTHER)
