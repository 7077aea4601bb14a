"""The words for a run that is not over."""

from msgspec.structs import replace

from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import findings


def _progress_lines(matrix: Matrix, cells_left: int, seconds_needed: float | None, budget_left: float) -> list[str]:
    time_left = ""
    if seconds_needed is not None:
        of_budget = " of the budget" if budget_left < seconds_needed else ""
        time_left = f", and about {_roughly(min(seconds_needed, budget_left))}{of_budget}"
    found = findings(replace(matrix, cells=[cell for cell in matrix.cells if cell.status != "not_run"]))
    worst = [f"The worst so far: {finding.title}" for finding in found[:1] if finding.is_fault]
    said = [f"{counted(cells_left, 'cell')} left{time_left}. {headline(matrix, found)}", *worst]
    return [f"amdgpu: {without_commands(line)}" for line in said]


def _roughly(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(1, round(seconds / 10)) * 10} s"
