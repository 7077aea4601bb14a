"""One line for each model that the user named."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Matrix, worst
from pytest_amdgpu.results.findings.kernels import wrong_kernels
from pytest_amdgpu.results.findings.titles import dtypes_in_order, listed

_WORDS = {
    "crash": "crashes",
    "timeout": "hangs",
    "mismatch": "gives wrong values",
    "leak": "leaks memory",
    "error": "raises an error",
    "unsupported": "is not supported",
    "not_run": "was not measured",
}


def _model_lines(matrix: Matrix) -> list[str]:
    """One line for each model that the user named."""
    by_model: dict[str, list[Cell]] = defaultdict(list)
    for cell in matrix.cells:
        if not cell.traits.is_users and ":" in cell.name and cell.status != "not_applicable":
            by_model[cell.name].append(cell)
    return [f"{name}: {'; '.join(_clauses(cells)) or 'passes'}" for name, cells in by_model.items()]


def _clauses(cells: Sequence[Cell]) -> Iterator[str]:
    inference = [cell for cell in cells if cell.phase == "inference"]
    training = [cell for cell in cells if cell.phase != "inference"]
    by_dtype = {
        dtype: [c for c in inference if c.dtype == dtype] for dtype in dtypes_in_order(c.dtype for c in inference)
    }
    troubles = {dtype: _trouble(some) for dtype, some in by_dtype.items()}
    if working := [dtype for dtype, trouble in troubles.items() if not trouble]:
        yield f"runs in {listed(working)}"
    for trouble in filter(None, dict.fromkeys(troubles.values())):
        yield f"{trouble} in {listed([dtype for dtype in troubles if troubles[dtype] == trouble])}"
    if any(map(_only_in_inference_mode, inference)):
        yield "needs no_grad in place of inference_mode"
    if plain := [cell for cell in training if cell.dtype == "float32"]:
        yield f"training {trouble}" if (trouble := _trouble(plain)) else "trains"
    if (trouble := _trouble([cell for cell in training if cell.dtype != "float32"])) and not _trouble(plain):
        yield f"under autocast it {trouble}"
    for phase, some in (("inference", inference), ("training", training)):
        if ops := {op for cell in some if cell.traits.measures_fallbacks for op in cell.fallback_ops}:
            yield f"{phase} falls back on {counted(len(ops), 'op')}"
    if timed := [cell for cell in inference if cell.status == "pass" and "samples_per_second" in cell.metrics]:
        best = max(timed, key=lambda cell: cell.metrics["samples_per_second"])
        yield f"{best.metrics['samples_per_second']:,.1f} samples a second in {best.dtype}"


def _only_in_inference_mode(cell: Cell) -> bool:
    return {problem.kind for problem in cell.problems} == {"inference_mode"}


def _trouble(cells: Sequence[Cell]) -> str:
    failing = [cell for cell in cells if cell.status != "pass" and not _only_in_inference_mode(cell)]
    if not failing:
        return ""
    status = worst(cell.status for cell in failing)
    if wrong := sorted({kernel for cell in failing for kernel in wrong_kernels(cell)}):
        return f"gets {listed(wrong)} wrong"
    if status == "mismatch" and any(p.code == Cause.OVERFLOW.code for cell in failing for p in cell.problems):
        return "overflows"
    return _WORDS.get(status, status)
