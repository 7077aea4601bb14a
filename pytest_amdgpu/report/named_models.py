"""Words the results of the models that the user named: one list by cause, and then a line for each model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_amdgpu.base.advice import hint, workaround_in
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results import support
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, Matrix, worst
from pytest_amdgpu.results.findings.kernels import kernel_of, wrong_kernels
from pytest_amdgpu.results.findings.remedies import IN_FLOAT32, ON_THE_CPU
from pytest_amdgpu.results.findings.titles import dtypes_in_order, listed
from pytest_amdgpu.results.origins import explanations

_WORDS = {
    "crash": "crashes",
    "timeout": "hangs",
    "mismatch": "gives wrong values",
    "leak": "leaks memory",
    "error": "raises an error",
    "unsupported": "is not supported",
    "not_run": "was not measured",
}
_MOST_CAUSES, _LONGEST_QUOTE = 10, 300


class _Sighting(NamedTuple):
    """One cause, as one cell shows it."""

    key: tuple[str, str]
    """Equal for the same cause in another cell."""
    words: str
    advice: str
    cell: Cell


def by_cause(matrix: Matrix) -> list[str]:
    """Words, for each model, what is wrong and what to do about it, and then what was not checked."""
    lines = []
    for name, cells in _by_model(matrix).items():
        causes: dict[tuple[str, str], list[_Sighting]] = defaultdict(list)
        for sighting in (*_failures(cells), *_fallbacks(cells)):
            causes[sighting.key].append(sighting)
        lines.append(name)
        for number, alike in enumerate(list(causes.values())[:_MOST_CAUSES], 1):
            lines.append(f"  {number}. {_when([each.cell for each in alike])}: {alike[0].words}")
            lines += [f"     {each.advice}" for each in alike if each.advice][:1]
        if len(causes) > _MOST_CAUSES:
            lines.append(f"  ... and {len(causes) - _MOST_CAUSES:,} more, in the report.")
        lines += [f"  - {remark}" for remark in dict.fromkeys(_remarks(cells))]
    return lines


def verdicts(matrix: Matrix) -> list[str]:
    """One line for each model, which says what works."""
    return [f"{name}: {'; '.join(_clauses(cells, matrix))}" for name, cells in _by_model(matrix).items()]


def _by_model(matrix: Matrix) -> dict[str, list[Cell]]:
    cells: dict[str, list[Cell]] = defaultdict(list)
    for cell in matrix.cells:
        if cell.is_of_a_named_model:
            cells[cell.name.removeprefix("auto:")].append(cell)
    return cells


def _fails(cell: Cell) -> bool:
    return cell.status in FAILING or cell.status == "unsupported"


def _compares_values(cell: Cell) -> bool:
    traits = cell.traits
    return not (traits.measures_fallbacks or traits.measures_memory or traits.measures_speed)


def _use(cell: Cell) -> str:
    return "inference" if cell.phase == "inference" else "training"


def _failures(cells: Sequence[Cell]) -> Iterator[_Sighting]:
    """The ops that were named come first. A cell that fails as one of them does is only a knock-on of that op."""
    failing = [cell for cell in cells if _fails(cell)]
    works_in_float32 = not any(cell.dtype == "float32" for cell in failing)
    raising: dict[str, _Sighting] = {}
    for cell in failing:
        for op in cell.metrics.get("raising_ops", ()):
            said = "." if op["status"] == "unsupported" else f": {op['error']:.{_LONGEST_QUOTE}}"
            words = f"{_op_in_module(op['op'], op['module'])} {_WORDS.get(op['status'], 'fails')}{said}"
            advice = hint(op["error"]) or workaround_in(f"{op['op']} {op['error']}") or ON_THE_CPU
            yield (sighting := _Sighting(("raises", kernel_of(op["op"])), words, advice, cell))
            raising.setdefault(op["cause"], sighting)
        for op in cell.metrics.get("wrong_ops", ()):
            words = f"{_op_in_module(op['op'], op['module'])} gives wrong values."
            advice = " ".join(explanations(cell)) or (IN_FLOAT32 if works_in_float32 else ON_THE_CPU)
            yield _Sighting(("wrong", kernel_of(op["op"])), words, advice, cell)
    has_wrong_values = any(cell.status == "mismatch" and _compares_values(cell) for cell in failing)
    for cell in failing:
        problem = next((problem for problem in cell.problems if problem.decides), None)
        cause, code = (problem.cause, problem.code) if problem else ("", "")
        is_named = cell.metrics.get("raising_ops") or (cell.status == "mismatch" and wrong_kernels(cell))
        if is_named or (has_wrong_values and code == Cause.WRONG_OUTPUT.code and cell.traits.measures_speed):
            continue
        if cause in raising:
            yield raising[cause]._replace(cell=cell)
        else:
            line = cell.detail.strip().partition("\n")[0][:_LONGEST_QUOTE]
            verb = "can't run" if cell.status == "unsupported" else _WORDS.get(cell.status, cell.status)
            words = f"the model {verb}. {line}".strip()
            advice = cell.metrics.get("workaround") or cell.hint or workaround_in(line)
            yield _Sighting((cell.status, cause), words, advice, cell)


def _fallbacks(cells: Sequence[Cell]) -> Iterator[_Sighting]:
    for cell in cells:
        for op in cell.fallback_ops if cell.traits.measures_fallbacks else ():
            words = f"{op} runs on the CPU, which is right but slow."
            yield _Sighting(("fallback", op), words, workaround_in(op), cell)


def _op_in_module(op: str, module: str) -> str:
    own_name = module.partition(".")[2]  # without the wrapper that holds the model's inputs
    return f"{op}, in module {own_name}," if own_name else op


def _when(cells: Sequence[Cell]) -> str:
    uses = listed(sorted({_use(cell) for cell in cells})).capitalize()
    dtypes = dtypes_in_order(cell.dtype for cell in cells)
    kinds = {problem.kind for cell in cells for problem in cell.problems} if all(map(_fails, cells)) else {""}
    if all(map(_only_in_inference_mode, cells)):
        only = ", only under inference_mode"
    elif kinds and "" not in kinds and all(map(_compares_values, cells)):
        only = f", only with a {' or a '.join(sorted(kinds))}"
    else:
        only = ""
    return f"{uses} in {listed(dtypes)}{only}"


def _remarks(cells: Sequence[Cell]) -> Iterator[str]:
    for name in ("about_the_model", "not_checked"):
        yield from (remark for cell in cells for remark in cell.metrics.get(name, ()))
    if ops := sorted({op for cell in cells for op in cell.metrics.get("ops_unchecked", ())}):
        yield f"These ops could not be compared one by one: {listed(ops, 5)}."
    if not any(map(_compares_values, cells)):
        yield "Its values were not compared with the CPU's. That takes the fp16 suite."


def _clauses(cells: Sequence[Cell], matrix: Matrix) -> Iterator[str]:
    is_measured = matrix.evidence != "predicted" and not wording.is_routing_only(matrix)
    ran = [cell for cell in cells if _fails(cell) or support.verdict(cell, matrix.evidence) in support.RUNS_THROUGH]
    inference = [cell for cell in ran if _use(cell) == "inference"]
    training = [cell for cell in ran if _use(cell) == "training"]
    dtypes = dtypes_in_order(cell.dtype for cell in inference)
    troubles = {dtype: _trouble([cell for cell in inference if cell.dtype == dtype]) for dtype in dtypes}
    if working := [dtype for dtype, trouble in troubles.items() if not trouble]:
        yield f"{'runs' if is_measured else 'has no known blocker'} in {listed(working)}"
    for trouble in filter(None, dict.fromkeys(troubles.values())):
        yield f"{trouble} in {listed([dtype for dtype in troubles if troubles[dtype] == trouble])}"
    if any(map(_only_in_inference_mode, inference)):
        yield "needs no_grad in place of inference_mode"
    plain = [cell for cell in training if cell.dtype == "float32"]
    if trouble := _trouble(plain):
        yield f"training {trouble}"
    elif not plain:
        yield "training was not checked"
    elif not is_measured:
        yield "training has no known blocker"
    else:
        yield "trains" if any(map(_compares_values, plain)) else "training runs, but its gradients were not checked"
    if (trouble := _trouble([cell for cell in training if cell.dtype != "float32"])) and not _trouble(plain):
        yield f"under autocast it {trouble}"
    for use, some in (("inference", inference), ("training", training)):
        if ops := {op for cell in some if cell.traits.measures_fallbacks for op in cell.fallback_ops}:
            yield f"{use} falls back on {counted(len(ops), 'op')}"
    timed = [cell for cell in inference if cell.dtype in working and "samples_per_second" in cell.metrics]
    if timed and is_measured:
        best = max(timed, key=lambda cell: cell.metrics["samples_per_second"])
        yield f"{best.metrics['samples_per_second']:,.1f} samples a second in {best.dtype}"


def _only_in_inference_mode(cell: Cell) -> bool:
    return {problem.kind for problem in cell.problems} == {"inference_mode"}


def _trouble(cells: Sequence[Cell]) -> str:
    failing = [cell for cell in cells if _fails(cell) and not _only_in_inference_mode(cell)]
    if not failing:
        return ""
    status = worst(cell.status for cell in failing)
    if wrong := sorted({kernel for cell in failing for kernel in wrong_kernels(cell)}):
        return f"gets {listed(wrong)} wrong"
    if status == "mismatch" and any(p.code == Cause.OVERFLOW.code for cell in failing for p in cell.problems):
        return "overflows"
    return _WORDS.get(status, status)
