"""`pytest-amdgpu check`: one program as the run's only test, so that reports and baselines work as ever."""

import contextlib
import os
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_amdgpu.program import runtime_variables, verdict
from pytest_amdgpu.program.messages import Program
from pytest_amdgpu.program.running import ProgramRun
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.session.cells import conclude, with_hint
from pytest_amdgpu.session.node_ids import key_of
from pytest_amdgpu.session.payload import Sighted
from pytest_amdgpu.session.start import run_of

_QUIET_SECONDS = 600
_KEPT_FILES = "files"
_NOTHING_RAN = (
    "the program did not use the device. It has to put a tensor on `cuda` in its own process; what it starts, as "
    "torchrun does, is not checked."
)


class ProgramCheck:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.args = []
        if not self.program.is_module:
            os.environ.update(runtime_variables.set_by(Path(self.program.target)))
        run = run_of(config)
        run.own_summary, run.nothing_ran = self._summary, _NOTHING_RAN

    def _summary(self, matrix: Matrix) -> list[str]:
        return self.lines

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        name = f"-m {self.program.target}" if self.program.is_module else _relative(self.program.target)
        report.result = [_ProgramItem.from_parent(collector, name=name, nodeid=name, check=self)]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, tuple[str, str, str], tuple[str, str, str]]:
        category, _, _ = yield
        return category, "", ""


def _relative(script: str) -> str:
    with contextlib.suppress(ValueError):
        return Path(script).resolve().relative_to(Path.cwd().resolve()).as_posix()
    return without_paths(Path(script).name)


class _ProgramItem(pytest.Item):
    def __init__(self, *, check: ProgramCheck, name: str, parent: pytest.Collector, nodeid: str) -> None:
        super().__init__(name, parent, nodeid=nodeid)
        self._check = check

    def setup(self) -> None:
        run_of(self.config).test.is_judged = False

    def runtest(self) -> None:
        run, key = run_of(self.config), key_of(self.nodeid)
        settings = run.settings
        device = run.device()
        running = ProgramRun(device, settings.timeout or _QUIET_SECONDS, settings.report / _KEPT_FILES, _show)
        seen = running.check(self._check.program)
        if seen.device:
            opened = replace(device.detection.opened, info=seen.device)
            device.detection = replace(device.detection, opened=opened)
            run.device_used = Sighted(device.detection.environment(), seen.device.evidence)
        allowed = [*settings.allowed_fallbacks, *run.inputs.gate.allowed_fallbacks(key.id)]
        outcomes = verdict.outcomes_of(seen, allowed if settings.no_cpu_fallback else None)
        cell = with_hint(verdict.cell_of(key, seen, outcomes))
        self._check.lines = for_terminal("\n".join(verdict.lines(cell, seen, outcomes))).splitlines()
        if running.was_interrupted:
            print("\n".join(self._check.lines))
            raise KeyboardInterrupt
        conclude(run, self, cell)

    def reportinfo(self) -> tuple[str, int, str]:
        return self._check.program.target, 0, self.name


def _show(line: str) -> None:
    print(for_terminal(line), flush=True)
