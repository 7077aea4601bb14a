"""Makes a profile of a measured matrix, whose cells say which overloads they reached and what became of them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.prediction.profile import CHANGED, HAS_NAN, LONGER_THAN, Effect, Profile, Rule
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Matrix, Problem, Status
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import is_own, kernel_of
from pytest_amdgpu.results.findings.symptoms import symptoms_of
from pytest_amdgpu.results.storage import read_matrix


def profile_from_file(path: Path) -> Profile:
    """Loads the matrix of `--amd-profile` as a profile. Raises SetupError if it can't serve as one."""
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


_EFFECTS: dict[Status, Effect] = {
    "unsupported": "unsupported",
    "error": "raises",
    "crash": "crash",
    "timeout": "timeout",
    "mismatch": "mismatch",
}
_FEATURES = {
    "empty": "an input is empty",
    **dict.fromkeys(("0-d", "0-d operand of a wider dtype"), "an input has rank 0"),
    "high rank": "an input has rank above 4",
    "rank above 8": "an input has rank above 8",
    "NaN": HAS_NAN,
    "infinity": "an input has an infinity",
    "tiny": "an input has tiny values",
    **dict.fromkeys(("far from zero", "large"), "an input is far from zero"),
    **dict.fromkeys(("mixed dtypes", "mixed dtypes in-place", "float32 parameters"), "the inputs' dtypes differ"),
    **dict.fromkeys(
        ("transposed", "stepped", "expanded", "channels-last", "heads swapped"), "an input is not contiguous"
    ),
    **dict.fromkeys(("transposed upstream", "expanded upstream"), "an input is not contiguous"),
    "offset": "an input is a slice with an offset",
    "in-place": "it works in place",
    **dict.fromkeys(("out=", "out= to be resized"), "it has out="),
    **dict.fromkeys(("in-place into a view", "out= into a view"), "it writes into a view"),
    "inference_mode": "inference_mode is on",
    "ignored targets": "a target is ignored",
}
"""By the kind of case, or by what the op's failing samples have in common."""


def rule_from(op: str, when: tuple[str, ...], problem: Problem) -> Rule:
    error, colon, message = problem.cause.partition(": ")
    if not (colon and error.endswith("Error")):
        error, message = "RuntimeError", problem.cause
    return Rule(op, when, _EFFECTS.get(problem.status, "raises"), message.replace("…", "'{op}'"), error)


def fault_rules(matrix: Matrix, cells: Sequence[Cell]) -> list[Rule]:
    """Those that are sure come first."""
    overloads: dict[str, set[str]] = defaultdict(set)
    for op in {op for cell in cells for op in cell.aten_ops}:
        overloads[kernel_of(op)].add(op)
    rules: dict[tuple[str, tuple[str, ...]], Rule] = {}
    for kernel, cell, problem in _faults(matrix, cells):
        for op in sorted(overloads[kernel]):
            for rule in _rules(op, cell, problem):
                if (op, rule.when) not in rules or rules[op, rule.when].effect == "unknown":
                    rules[op, rule.when] = rule
    return sorted(rules.values(), key=lambda rule: rule.effect == "unknown")


def _faults(matrix: Matrix, cells: Sequence[Cell]) -> Iterator[tuple[str, Cell, Problem]]:
    """Each finding's kernels, with the problems of the cells that call them most directly."""
    by_id = {cell.id: cell for cell in cells}
    for finding in findings(matrix):
        themes = {(seen.cell, seen.nature, seen.theme) for seen in finding.occurrences}
        failing = [by_id[cell_id] for cell_id in finding.cells if cell_id in by_id]
        reached = {cell.id: {kernel_of(op) for op in cell.aten_ops} for cell in failing}
        own = {kernel for cell in failing for kernel in reached[cell.id] if is_own(kernel, cell.name)}
        for kernel in finding.kernels or sorted(own):
            reaching = [cell for cell in failing if kernel in reached[cell.id]]
            fewest = min(reaching, key=lambda cell: len(reached[cell.id]), default=None)
            fronts = [cell for cell in reaching if is_own(kernel, cell.name)]
            for cell in fronts or [cell for cell in reaching if fewest and cell.name == fewest.name]:
                symptoms = (s for s in symptoms_of(cell) if (cell.id, s.nature, s.theme) in themes)
                problems = (problem for symptom in symptoms for problem in symptom.problems)
                yield from (
                    (kernel, cell, p) for p in problems if p.status in _EFFECTS and "inference tensor" not in p.cause
                )


def _rules(op: str, cell: Cell, problem: Problem) -> Iterator[Rule]:
    in_dtype = f"an input is {cell.dtype}"
    some = f"gives {problem.status} for some inputs ({problem.kind or problem.family}: {problem.cause})"
    if _is_always(cell, problem):
        yield rule_from(op, (in_dtype,), problem)
    elif feature := _feature(problem):
        yield rule_from(op, (in_dtype, feature), problem)
    elif problem.lengths:
        passing, failing = problem.lengths
        yield rule_from(op, (in_dtype, LONGER_THAN.format(failing - 1)), problem)
        yield Rule(op, (in_dtype, LONGER_THAN.format(passing)), "unknown", some)
    elif not any(other.cause == problem.cause and (_feature(other) or other.lengths) for other in cell.problems):
        yield Rule(op, (in_dtype,), "unknown", some)  # for a reason that the matrix does not give


def _feature(problem: Problem) -> str:
    if feature := _FEATURES.get(problem.trigger or problem.kind):
        return feature
    if setting := re.fullmatch(r"(\w+)='?(\w+)'?", problem.trigger):
        return f"{setting[1]} is {setting[2]}"
    if negative := re.fullmatch(r"a negative (\w+)", problem.trigger):
        return f"{negative[1]} is negative"
    if problem.trigger.endswith(" set"):
        return CHANGED.format(problem.trigger.removesuffix(" set"))
    name = problem.kind.partition(",")[0]
    return CHANGED.format(name) if problem.family == "arguments" and name not in ("combinations", "dim") else ""


def _is_always(cell: Cell, problem: Problem) -> bool:
    """Even a kernel that is always wrong passes on an empty sample. A crash ends its family, so that can't tell."""
    counts = cell.families.get(problem.family, {})
    if problem.family not in BASE_FAMILIES or 2 * counts.get("pass", 0) > sum(counts.values()):
        return False
    is_explained = any(_feature(other) and other.cause == problem.cause for other in cell.problems)
    return not (is_explained and 2 * cell.cases.get("pass", 0) > sum(cell.cases.values()))
