"""Says now and then how far the curated suites have come, how long is left, and what has been found."""

import sys
import time
from collections import Counter

import pytest
from msgspec.structs import replace

from pytest_amdgpu.report.console import without_commands
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.results import Results
from pytest_amdgpu.session.run import Run

SECONDS_ON_A_TERMINAL, SECONDS_IN_A_LOG = 20, 180


class TimeEstimate:
    """Cells of one suite and category take about as long as each other."""

    def __init__(self) -> None:
        self._cells: Counter[tuple[str, str]] = Counter()
        self._seconds: dict[tuple[str, str], float] = {}

    def add(self, node_id: str, seconds: float) -> None:
        self._cells[kind := _kind(node_id)] += 1
        self._seconds[kind] = self._seconds.get(kind, 0) + seconds

    def seconds_for(self, node_ids: list[str], elapsed: float) -> float | None:
        """`elapsed` is the wall time of those that were added, which tells how many run at once."""
        if not (work := sum(self._seconds.values())):
            return None
        means = {kind: self._seconds[kind] / count for kind, count in self._cells.items()}
        overall = work / self._cells.total()
        return sum(means.get(_kind(node_id), overall) for node_id in node_ids) * elapsed / work


def _kind(node_id: str) -> tuple[str, str]:
    key = key_of(node_id)
    return key.suite, catalogue()[key.name].category if key.traits.is_catalogue else ""


class Progress:
    """The plugin that prints an update at intervals during a long run."""

    def __init__(self, run: Run, results: Results) -> None:
        self._run, self._results, self._estimate = run, results, TimeEstimate()
        self._began = self._last_said = 0.0

    def pytest_runtest_logstart(self) -> None:
        if not self._began:
            self._began = self._last_said = time.monotonic()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and self._is_to_measure(report.nodeid):
            self._estimate.add(report.nodeid, report.duration)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        terminal = self._run.config.pluginmanager.get_plugin("terminalreporter")
        interval = SECONDS_ON_A_TERMINAL if sys.__stdout__ and sys.__stdout__.isatty() else SECONDS_IN_A_LOG
        if terminal is None or time.monotonic() - self._last_said < interval:
            return
        left = list(filter(self._is_to_measure, self._results.unfinished))
        if left and (matrix := self._results.matrix()):
            seconds = self._estimate.seconds_for(left, time.monotonic() - self._began)
            terminal.ensure_newline()
            if terminal._tw.width_of_current_line:  # of dots
                terminal.write("\n")
            for line in _progress_lines(matrix, len(left), seconds, self._run.seconds_left()):
                terminal.write_line(line)
        self._last_said = time.monotonic()

    def _is_to_measure(self, node_id: str) -> bool:
        return is_curated(node_id) and key_of(node_id).id not in self._run.inputs.resumed


def _progress_lines(matrix: Matrix, cells_left: int, seconds_needed: float | None, budget_left: float) -> list[str]:
    time_left = ""
    if seconds_needed is not None:
        of_budget = " of the budget" if budget_left < seconds_needed else ""
        time_left = f", and about {_roughly(min(seconds_needed, budget_left))}{of_budget}"
    found = findings(replace(matrix, cells=[cell for cell in matrix.cells if cell.status != "not_run"]))
    worst = [f"The worst so far: {finding.title}" for finding in found[:1] if finding.is_fault]
    said = [f"{counted(cells_left, 'test')} left{time_left}. {headline(matrix, found)}", *worst]
    return [f"amdgpu: {without_commands(line)}" for line in said]


def _roughly(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(1, round(seconds / 10)) * 10} s"
