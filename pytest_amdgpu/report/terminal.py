"""The header and the summary that a run prints."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pytest_amdgpu.report import finding_text, mapped_calls, predictions
from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.own_files import MATRIX_HTML
from pytest_amdgpu.report.text import command_line, counted
from pytest_amdgpu.report.wording import caveats, works_except
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, Environment, Evidence, Matrix, Status, worst
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.findings.kernels import wrong_kernels
from pytest_amdgpu.results.findings.titles import dtypes_in_order, listed
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import MATRIX_JSON
from pytest_amdgpu.results.summary import CAVEATS, count_statuses
from pytest_amdgpu.results.support import lacks

INCOMPLETE = "INCOMPLETE: some planned cells did not run."


def describe(environment: Environment) -> str:
    versions = {"torch": environment.torch, **environment.versions, "driver": environment.driver}
    is_posing = environment.real_arch not in ("", environment.arch)
    arch = f"{environment.real_arch} posing as {environment.arch}" if is_posing else environment.arch
    facts = [environment.device, arch, *(f"{name} {value}" for name, value in versions.items() if value)]
    return f"{environment.backend} on {environment.device_name} ({', '.join(filter(None, facts))})"


def header(environment: Environment, evidence: Evidence, health: Mapping[str, Status]) -> list[str]:
    lines = [describe(environment)]
    if evidence in CAVEATS:
        lines.append(CAVEATS[evidence])
    if failed := [f"{probe} ({status})" for probe, status in health.items() if status != "pass"]:
        lines.append(f"The device fails these first checks: {', '.join(failed)}.")
    return [f"amdgpu: {without_commands(line)}" for line in lines]


def totals(matrix: Matrix) -> list[str]:
    """One line for each suite."""
    suites = dict.fromkeys(cell.suite for cell in matrix.cells)
    return [_suite_total(suite, [cell for cell in matrix.cells if cell.suite == suite]) for suite in suites]


def summary(
    matrix: Matrix, folder: Path | None, gate: Sequence[str] = (), repeat: Callable[[str], str] | None = None
) -> list[str]:
    """`repeat` gives the command that measures a finding again."""
    lines = [describe(matrix.environment), *caveats(matrix)]
    matrix = as_far_as_shown(matrix)
    if not matrix.complete:
        lines.append(INCOMPLETE)
    found = findings(matrix)
    lines.append(headline(matrix, found))
    if predicted := predictions.verdicts(matrix):
        lines += predictions.lines(predicted, matrix.environment.profile)
    lines += finding_text.briefly(predictions.unexplained(found, matrix))
    lines += totals(matrix)
    if flaky := [cell.id for cell in matrix.cells if cell.flaky]:
        lines.append(f"Flaky, since a failure did not recur in a fresh process: {_some(flaky)}")
    if matrix.uncatalogued_ops:
        lines.append(f"Not tested, since the catalogue lacks them: {_some(matrix.uncatalogued_ops)}")
    lines += mapped_calls.lines(mapped_calls.joined(c.metrics.get(mapped_calls.METRIC, {}) for c in matrix.cells))
    lines += gate
    if folder and found:
        lines.append(f"Every finding in full: {command_line('pytest-amdgpu', 'findings', folder)}")
    if folder and repeat and found and found[0].is_fault:
        lines.append(f"To measure one again: {repeat(found[0].id)}")
    return [without_commands(line) for line in (*lines, *_where(folder), *_model_lines(matrix))]


def around(own: Sequence[str], matrix: Matrix, folder: Path | None, gate: Sequence[str]) -> list[str]:
    """The summary of a command that words its results itself."""
    lines = [describe(matrix.environment), *caveats(matrix), *own, *gate, *_where(folder)]
    return [without_commands(line) for line in lines]


def _where(folder: Path | None) -> list[str]:
    return [f"Report: {folder / MATRIX_HTML} and {MATRIX_JSON}"] if folder else []


def _suite_total(suite: str, cells: Sequence[Cell]) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in count_statuses(cells).items())
    remarks = {
        "ran partly on the CPU": sum(cell.placement == "fallback" for cell in cells),
        "passed but for some unsupported cases": sum(bool(lacks(cell)) for cell in cells),
        "failed only in some kinds of case": sum(c.status in FAILING and bool(works_except(c)) for c in cells),
        "failed only by PyTorch's own known faults": sum(map(only_pytorch_fails, cells)),
    }
    said = (f"{count:,} {remark}" for remark, count in remarks.items() if count)
    return f"{suite}: {counted(len(cells), 'cell')}: {'; '.join([counts, *said])}"


def _some(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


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
