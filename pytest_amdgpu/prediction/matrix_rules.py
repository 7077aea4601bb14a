"""The rules that a matrix's faults give: which overloads each is in, and which calls set it off."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_amdgpu.prediction.profile import CHANGED, HAS_NAN, LONGER_THAN, Effect, Rule
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.document import Cell, Matrix, Problem, Status
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import is_own, kernel_of
from pytest_amdgpu.results.findings.symptoms import symptoms_of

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
