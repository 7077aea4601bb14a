"""Shows a run's results: in the terminal, on GitHub, and in JUnit's and pytest-html's reports."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_amdgpu.report import github, pytest_html, terminal
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.report.gate import GateReport
from pytest_amdgpu.results.baseline import Origin
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.session.distribution import runs_tests_here
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.rerun import repeat_command
from pytest_amdgpu.session.results import Results
from pytest_amdgpu.session.run import Run

_MOST_FAILURES_SHOWN = 10


class Reporter:
    """The plugin that prints a run's header and summary, and adds them to other tools' reports."""

    def __init__(self, run: Run, results: Results) -> None:
        self._run, self._results = run, results
        self.matrix: Matrix | None = None
        self.saved = self.updated_baseline = False
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.notices: list[str] = []
        self._failures: dict[str, github.Place] = {}

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        lines = []
        if runs_tests_here(config):
            detection = self._run.device().detection
            lines = terminal.header(detection.environment(), detection.opened.info.evidence, detection.health)
        if self._run.settings.resume:
            kept = len(self._run.inputs.resumed)
            lines.append(f"amdgpu: resuming, with {kept:,} results kept" if kept else "amdgpu: nothing to resume")
        return lines

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            file, line, _ = report.location
            own = not is_curated(report.nodeid)
            place = (self._run.config.rootpath / file, (line or 0) + 1) if own else None
            self._failures[key_of(report.nodeid).id] = place

    @pytest.hookimpl(wrapper=True)  # before the XML is written, whose environment a remote worker tells only late
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            plugins = session.config.pluginmanager.get_plugins()
            junit = next((plugin for plugin in plugins if hasattr(type(plugin), "add_global_property")), None)
            if junit and (device := self._results.device):
                for name in ("backend", "device_name", "arch", "driver", "torch", "profile"):
                    if fact := getattr(device.environment, name):
                        junit.add_global_property(f"amd_{name}", fact)
                junit.add_global_property("amd_evidence", device.evidence)

    def _gate_report(self, matrix: Matrix) -> GateReport:
        gate = self._run.inputs.gate
        return GateReport(
            gate,
            matrix.cells,
            self._results.regressions | dict.fromkeys(self._results.lost, "it was planned, and did not run"),
            self._results.plan.stale,
            self._run.baseline.environment.differences(Origin.of(matrix)),
            gate.why_speed_is_not_gated(matrix.environment, matrix.run.depth),
            self.updated_baseline,
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        _hide_long_failure_lists(terminalreporter)
        yield
        gate_report = self._gate_report(self.matrix) if self.matrix else None
        if self.matrix and gate_report:
            terminalreporter.write_sep("=", "amdgpu")
            saved = self._run.settings.report if self.saved else None
            repeat = partial(repeat_command, settings=self._run.settings, config=self._run.config)
            remarks, own = [*gate_report.lines(), *self.notices], self._run.own_summary
            if workarounds := self._run.inputs.workarounds:
                remarks += filter(
                    None, [workarounds.staleness(self.matrix.environment, self._run.settings.workarounds or "")]
                )
            if own:
                lines = terminal.around(own(self.matrix), self.matrix, saved, remarks)
            else:
                lines = terminal.summary(self.matrix, saved, remarks, repeat)
            for line in lines:
                terminalreporter.write_line(line)
        self.warnings += github.write_summary(self.matrix, gate_report, self.errors)
        for line in github.annotations(self.matrix, self._results.regressions, self._failures, self.errors):
            terminalreporter.write_line(line)
        for warning in self.warnings:
            terminalreporter.write_line(for_terminal(f"WARNING: {warning}"), yellow=True)
        for error in self.errors:
            terminalreporter.write_line(for_terminal(f"ERROR: {error}"), red=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str], session: pytest.Session) -> None:
        if self.matrix and self.saved:
            config = session.config
            page = config.invocation_params.dir / Path(config.getoption("htmlpath")).expanduser()
            prefix.append(pytest_html.summary(self.matrix, self._run.settings.report, page))


def _hide_long_failure_lists(reporter: Any) -> None:
    """Hundreds of failing cells would bury the summary, which groups them. --tb and -r bring them back."""
    failed = reporter.stats.get("failed", [])
    if len(failed) > _MOST_FAILURES_SHOWN and all(is_curated(report.nodeid) for report in failed):
        if reporter.config.option.tbstyle == "auto" and not reporter.stats.get("error"):
            reporter.config.option.tbstyle = "no"
        if reporter.config.option.reportchars == "fE":
            reporter.reportchars = reporter.reportchars.replace("f", "")
