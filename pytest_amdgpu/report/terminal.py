"""The header and the summary that a run prints."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_amdgpu.report import finding_text, mapped_calls, named_models, predictions
from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.headline import headline, ops_in_words
from pytest_amdgpu.report.own_files import MATRIX_HTML
from pytest_amdgpu.report.text import command_line, counted
from pytest_amdgpu.report.wording import caveats
from pytest_amdgpu.results.document import FAILING, Cell, Environment, Evidence, Matrix, Status
from pytest_amdgpu.results.fallbacks import falls_back
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.storage import MATRIX_JSON
from pytest_amdgpu.results.summary import CAVEATS, count_statuses
from pytest_amdgpu.results.support import count_levels, lacks, supports, works_except

INCOMPLETE = "INCOMPLETE: some planned tests did not run. To finish the run, repeat it with --amd-resume."


def describe(environment: Environment) -> str:
    """Names a run's backend, device and versions in one line."""
    versions = {"torch": environment.torch, **environment.versions, "driver": environment.driver}
    is_posing = environment.real_arch not in ("", environment.arch)
    arch = f"{environment.real_arch} posing as {environment.arch}" if is_posing else environment.arch
    facts = [environment.device, arch, *(f"{name} {value}" for name, value in versions.items() if value)]
    return f"{environment.backend} on {environment.device_name} ({', '.join(filter(None, facts))})"


def header(environment: Environment, evidence: Evidence, health: Mapping[str, Status]) -> list[str]:
    """Returns the lines that open a run: the device, any caveat about it, and the probes that it fails."""
    lines = [describe(environment)]
    if evidence in CAVEATS:
        lines.append(CAVEATS[evidence])
    if failed := [f"{probe} ({status})" for probe, status in health.items() if status != "pass"]:
        lines.append(f"The device fails these basic checks: {', '.join(failed)}. Run `pytest-amdgpu doctor`.")
    return [f"amdgpu: {without_commands(line)}" for line in lines]


def totals(matrix: Matrix) -> list[str]:
    """One line for each suite."""
    suites = dict.fromkeys(cell.suite for cell in matrix.cells)
    return [_suite_total(suite, [cell for cell in matrix.cells if cell.suite == suite]) for suite in suites]


def summary(
    matrix: Matrix, folder: Path | None, gate: Sequence[str] = (), repeat: Callable[[str], str] | None = None
) -> list[str]:
    """Returns the lines that end a run: its headline, findings and totals, and where the report is.

    `repeat` gives the command that measures a finding again.
    """
    lines = [describe(matrix.environment), *caveats(matrix)]
    matrix = as_far_as_shown(matrix)
    if not matrix.complete:
        lines.append(INCOMPLETE)
    if matrix.cells and all(cell.is_of_a_named_model for cell in matrix.cells):
        lines += [*named_models.by_cause(matrix), *gate, *_where(folder), *named_models.verdicts(matrix)]
        return [without_commands(line) for line in lines]
    found = findings(matrix)
    lines += filter(None, [headline(matrix, found), ops_in_words(count_levels(supports(matrix).values()))])
    lines += predictions.summary(matrix)
    lines += finding_text.briefly(predictions.unexplained(found, matrix))
    lines += totals(matrix)
    if flaky := [cell.id for cell in matrix.cells if cell.flaky]:
        lines.append(f"Flaky, since a failure did not recur in a fresh process: {_some(flaky)}")
    if matrix.uncatalogued_ops:
        lines.append(f"Ops of this torch that pytest-amdgpu has no tests for: {_some(matrix.uncatalogued_ops)}")
    lines += mapped_calls.lines(mapped_calls.joined(c.metrics.get(mapped_calls.METRIC, {}) for c in matrix.cells))
    lines += gate
    if folder and found:
        lines.append(f"Every finding in full: {command_line('pytest-amdgpu', 'findings', folder)}")
    if folder and repeat and found and found[0].is_fault:
        lines.append(f"To measure one again: {repeat(found[0].id)}")
    return [without_commands(line) for line in (*lines, *_where(folder), *named_models.verdicts(matrix))]


def around(own: Sequence[str], matrix: Matrix, folder: Path | None, gate: Sequence[str]) -> list[str]:
    """The summary of a command that words its results itself."""
    lines = [describe(matrix.environment), *caveats(matrix), *own, *gate, *_where(folder)]
    return [without_commands(line) for line in lines]


def _where(folder: Path | None) -> list[str]:
    return [f"Report: {folder / MATRIX_HTML} and {MATRIX_JSON}"] if folder else []


def _suite_total(suite: str, cells: Sequence[Cell]) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in count_statuses(cells).items())
    remarks = {
        "ran partly on the CPU": sum(cell.placement == "fallback" and falls_back(cell) for cell in cells),
        "passed but for some unsupported cases": sum(bool(lacks(cell)) for cell in cells),
        "failed only in some kinds of case": sum(c.status in FAILING and bool(works_except(c)) for c in cells),
        "failed only by PyTorch's own known issues": sum(map(only_pytorch_fails, cells)),
    }
    said = (f"{count:,} {remark}" for remark, count in remarks.items() if count)
    return f"{suite}: {counted(len(cells), 'test')}: {'; '.join([counts, *said])}"


def _some(names: Sequence[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
