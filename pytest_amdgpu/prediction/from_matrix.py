"""Makes a profile of a measured matrix, whose cells say which overloads they reached and what became of them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.prediction.matrix_rules import fault_rules, rule_from
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.storage import read_matrix


def profile_from_file(path: Path) -> Profile:
    matrix = read_matrix(path)
    if matrix.evidence == "predicted":
        problem = "is itself a prediction. Give a matrix that was measured on the device"
    elif not matrix.complete or matrix.run.shard not in ("", "1/1"):
        problem = "is incomplete. Finish the run with --amd-resume, or join its shards with `pytest-amdgpu merge`"
    elif not any(cell.traits.is_catalogue and cell.aten_ops for cell in matrix.cells):
        problem = "has no results of the ops suite. Measure them with --amd-suite=ops"
    else:
        return profile_from(matrix, path.name)
    raise SetupError(f"--amd-profile: {path} {problem}.")


def profile_from(matrix: Matrix, file: str) -> Profile:
    cells = [cell for cell in matrix.cells if cell.traits.is_catalogue and cell.status != "not_applicable"]
    environment = matrix.environment
    measured: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        for op in cell.aten_ops:
            measured[op].add(cell.dtype)
    dead = {cell.dtype: p for cell in cells for p in cell.problems if p.code == Cause.FATAL_DTYPE.code}
    return Profile(
        name=f"{file} ({environment.backend} on {environment.device_name}, {matrix.evidence})",
        backend=environment.backend,
        torch=environment.torch,
        arch=environment.arch,
        memory_bytes=environment.memory_bytes,
        warning=f"The operator '{{op}}' will fall back to run on the CPU on {environment.backend}.",
        fatal_dtypes={dtype: rule_from("*", (), problem) for dtype, problem in dead.items()},
        autocast=_autocast(matrix),
        inference_mode=next(
            (rule_from("*", (), p) for cell in cells for p in cell.problems if "inference tensor" in p.cause), None
        ),
        rules=[*fault_rules(matrix, cells), *_fallbacks(cells)],
        measured={op: sorted(dtypes) for op, dtypes in measured.items()},
    )


def _autocast(matrix: Matrix) -> Rule | None:
    cell = next((cell for cell in matrix.cells if cell.id == "fp16/autocast/float16/forward"), None)
    if cell is None:
        return Rule("*", (), "unknown", "was not measured: the matrix lacks the fp16 suite")
    return rule_from("*", (), cell.problems[0]) if cell.problems else None


def _kernel(op: str) -> str:
    return op.partition(".")[0].removesuffix("_")


def _fallbacks(cells: list[Cell]) -> Iterator[Rule]:
    """A fallback belongs to the overload of its own name, or else to those that are never reached without it."""
    always_with: dict[tuple[str, str], set[str]] = {}
    named: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell in cells:
        if cell.placement != "unknown":
            reached = {_kernel(op) for op in cell.aten_ops}
            unexplained = {op for op in cell.fallback_ops if _kernel(op) not in reached}
            if cell.placement == "fallback" and not cell.fallback_ops:
                unexplained = set(cell.aten_ops)
            for op in cell.aten_ops:
                key = op, cell.dtype
                always_with[key] = always_with.get(key, unexplained) & unexplained
                named[key] |= {other for other in cell.fallback_ops if _kernel(other) == _kernel(op)}
    for (op, dtype), others in always_with.items():
        same_overload = {
            other for other in named[op, dtype] if other.removesuffix("_out").endswith(op.partition(".")[2])
        }
        if ops := (same_overload or named[op, dtype]) | others:
            yield Rule(op, (f"an input is {dtype}",), "fallback", fallback_ops=tuple(sorted(ops)))
