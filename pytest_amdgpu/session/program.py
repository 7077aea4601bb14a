"""`pytest-amdgpu check`: one program as the run's only test, so that reports and baselines work as ever."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.program import runtime_variables, wording
from pytest_amdgpu.program.messages import Program
from pytest_amdgpu.program.running import ProgramRun
from pytest_amdgpu.program.verdict import judge
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.session.cells import conclude, with_hint
from pytest_amdgpu.session.node_ids import key_of
from pytest_amdgpu.session.payload import Sighted
from pytest_amdgpu.session.start import run_of
from pytest_amdgpu.session.targets import RUNS_AGAIN

_QUIET_SECONDS = 600
_KEPT_FILES = "files"


class ProgramCheck:
    """The plugin that collects the user's program as a test, runs it, and keeps the lines of its report."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []
        self.exit_status: pytest.ExitCode | None = None
        """For a run that is neither a pass nor a failure."""

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.args = []
        os.environ.update(runtime_variables.set_by(Path(self.program.script)))
        run_of(config).own_summary = self._summary

    def _summary(self, matrix: Matrix) -> list[str]:
        return self.lines

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        name = self.program.name
        report.result = [_ProgramItem.from_parent(collector, name=name, nodeid=name, check=self)]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, tuple[str, str, str], tuple[str, str, str]]:
        category, _, _ = yield
        return category, "", ""

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        session.exitstatus = self.exit_status or session.exitstatus


class _ProgramItem(pytest.Item):
    def __init__(self, *, check: ProgramCheck, name: str, parent: pytest.Collector, nodeid: str) -> None:
        super().__init__(name, parent, nodeid=nodeid)
        self._check = check

    def setup(self) -> None:
        run_of(self.config).test.is_judged = False

    def runtest(self) -> None:
        run, key = run_of(self.config), key_of(self.nodeid)
        settings, device = run.settings, run.device()
        running = ProgramRun(device, settings.timeout or _QUIET_SECONDS, settings.report / _KEPT_FILES, _show)
        result = running.check(replace(self._check.program, runs_again=self.config.stash.get(RUNS_AGAIN, False)))
        if info := next((seen.device for seen in result.processes if seen.device), None):
            device.detection = replace(device.detection, opened=replace(device.detection.opened, info=info))
            run.device_used = Sighted(device.detection.environment(), info.evidence)
        allowed = [*settings.allowed_fallbacks, *run.inputs.gate.allowed_fallbacks(key.id)]
        verdict = judge(result, allowed if settings.no_cpu_fallback else None)
        cell = with_hint(verdict.cell(key, [f"Files: {without_paths(note)}" for note in wording.file_notes(result)]))
        self._check.lines = for_terminal("\n".join(wording.lines(verdict, cell, settings.report))).splitlines()
        run.nothing_ran = f"the program {verdict.nothing_checked or 'could not be checked to its end.'}"
        if not verdict.failures and result.ending.how == "interrupted":
            self._check.exit_status = pytest.ExitCode.INTERRUPTED
        elif not verdict.failures and result.ending.culprit == "tool":
            self._check.exit_status = pytest.ExitCode.USAGE_ERROR
        conclude(run, self, cell)

    def reportinfo(self) -> tuple[str, int, str]:
        return self._check.program.script or self.name, 0, self.name


def _show(line: str) -> None:
    print(for_terminal(line), flush=True)
