"""Makes a profile of a measured matrix, whose cells say which overloads they reached and what became of them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.catalogue import BASE_FAMILIES
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.document import Cell, Matrix, Problem, Status
from pytest_amdgpu.matrix.storage import read_matrix
from pytest_amdgpu.prediction.profile import Effect, Profile, Rule

_EFFECTS: dict[Status, Effect] = {
    "unsupported": "unsupported",
    "error": "raises",
    "crash": "crash",
    "timeout": "timeout",
    "mismatch": "mismatch",
}
_FEATURES = {
    "empty": "an input is empty",
    "0-d": "an input has rank 0",
    "0-d operand of a wider dtype": "an input has rank 0",
    "high rank": "an input has rank above 4",
    "rank above 8": "an input has rank above 8",
    "NaN": "an input has a NaN",
    **dict.fromkeys(("mixed dtypes", "mixed dtypes in-place"), "the inputs' dtypes differ"),
    **dict.fromkeys(
        ("transposed", "stepped", "expanded", "channels-last", "transposed upstream", "expanded upstream"),
        "an input is not contiguous",
    ),
}
"""By the kind of case."""


def profile_from_file(path: Path) -> Profile:
    matrix = read_matrix(path)
    if matrix.evidence == "predicted":
        problem = "is itself a prediction. Give a matrix that was measured on the device"
    elif not matrix.complete or matrix.run.shard not in ("", "1/1"):
        problem = "is incomplete. Finish the run with --amd-resume, or join its shards with `pytest-amdgpu merge`"
    elif not any(cell.suite == "ops" and cell.aten_ops for cell in matrix.cells):
        problem = "has no results of the ops suite. Measure them with --amd-suite=ops"
    else:
        return profile_from(matrix, path.name)
    raise SetupError(f"--amd-profile: {path} {problem}.")


def profile_from(matrix: Matrix, file: str) -> Profile:
    cells = [cell for cell in matrix.cells if cell.suite == "ops" and cell.status != "not_applicable"]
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
        fatal_dtypes={dtype: _rule("*", (), problem) for dtype, problem in dead.items()},
        autocast=_autocast(matrix),
        inference_mode=next(
            (_rule("*", (), p) for cell in cells for p in cell.problems if "inference tensor" in p.cause), None
        ),
        rules=[*_faults(cells), *_fallbacks(cells)],
        measured={op: sorted(dtypes) for op, dtypes in measured.items()},
    )


def _rule(op: str, when: tuple[str, ...], problem: Problem) -> Rule:
    error, colon, message = problem.cause.partition(": ")
    if not (colon and error.endswith("Error")):
        error, message = "RuntimeError", problem.cause
    return Rule(op, when, _EFFECTS.get(problem.status, "raises"), message.replace("…", "'{op}'"), error)


def _autocast(matrix: Matrix) -> Rule | None:
    cell = next((cell for cell in matrix.cells if cell.id == "fp16/autocast/float16/forward"), None)
    if cell is None:
        return Rule("*", (), "unknown", "was not measured: the matrix lacks the fp16 suite")
    return _rule("*", (), cell.problems[0]) if cell.problems else None


def _kernel(op: str) -> str:
    return op.partition(".")[0].removesuffix("_")


def _faults(cells: list[Cell]) -> Iterator[Rule]:
    """A fault is laid on the overloads that only cells with that kind of fault reach."""
    reaching: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        for op in cell.aten_ops:
            reaching[op, cell.dtype].append(cell)
    rules: dict[tuple[str, tuple[str, ...]], Rule] = {}
    for cell in cells:
        for problem in cell.problems:
            if problem.status not in _EFFECTS or "inference tensor" in problem.cause:
                continue
            suspects = [
                op for op in cell.aten_ops if all(_shares(other, problem) for other in reaching[op, cell.dtype])
            ]
            own = [op for op in cell.aten_ops if _kernel(op) == f"aten::{cell.name.rpartition('.')[2]}"]
            feature = _feature(problem)
            if not feature and any(
                _feature(p) and p.cause == problem.cause and _some_pass(cell) for p in cell.problems
            ):
                continue  # the op's samples that fail are of a kind that has its own rule
            always = problem.family in BASE_FAMILIES and _mostly_fails(cell, problem.family)
            for op in suspects or (own if cell.phase == "forward" else []):
                when = (f"an input is {cell.dtype}", *filter(None, [feature]))
                # One that fails in some cases, for a reason that the matrix does not give, may or may not fail here.
                some = f"gives {problem.status} for some inputs ({problem.kind or problem.family}: {problem.cause})"
                rule = _rule(op, when, problem) if always or feature else Rule(op, when, "unknown", some)
                if (op, when) not in rules or rules[op, when].effect == "unknown":
                    rules[op, when] = rule
    yield from sorted(rules.values(), key=lambda rule: rule.effect == "unknown")


def _feature(problem: Problem) -> str:
    return _FEATURES.get(problem.kind, "")


def _some_pass(cell: Cell) -> bool:
    """Beyond the odd empty case. A crash ends its family, so that family alone does not tell."""
    return 2 * cell.cases.get("pass", 0) > sum(cell.cases.values())


def _mostly_fails(cell: Cell, family: str) -> bool:
    """Even a kernel that is always wrong passes on an empty sample."""
    counts = cell.families.get(family, {})
    return 2 * counts.get("pass", 0) <= sum(counts.values())


def _shares(cell: Cell, problem: Problem) -> bool:
    """Whether a cell fails to clear its ops of a problem."""
    if problem.family in BASE_FAMILIES:
        return any(found.family in BASE_FAMILIES for found in cell.problems)
    return problem.family not in cell.families or any(found.family == problem.family for found in cell.problems)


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
