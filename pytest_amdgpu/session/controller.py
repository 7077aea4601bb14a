"""The part of a run that happens once, also under xdist: requiring the device, gathering cells, reporting."""

import signal
import threading
import time
from collections.abc import Generator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
import pytest

from pytest_amdgpu import __version__
from pytest_amdgpu.errors import SetupError
from pytest_amdgpu.matrix.document import Cell, CellKey, Matrix, RunInfo
from pytest_amdgpu.ops.suite import uncatalogued_ops
from pytest_amdgpu.report import folder, pytest_html, terminal
from pytest_amdgpu.session.cells import key_of
from pytest_amdgpu.session.payload import cells_on, ran_on_device
from pytest_amdgpu.session.run import DETECTION_KEY, Run, as_usage_error

_MOST_FAILURES_SHOWN = 10
_NOTHING_RAN = (
    "no test ran on the device. Tests count if they use a device fixture, such as amd_device, or a marker such as "
    "amd_requires, and are not skipped. For the curated suites, add --amd-suite=all."
)


class Controller:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._started = datetime.now(timezone.utc)
        self._clock = time.monotonic()
        self._planned: dict[str, CellKey] = {}
        self._cells: dict[str, Cell] = {}
        self._uncatalogued: list[str] = []
        self._ran_on_device = False
        self._matrix: Matrix | None = None
        self._errors: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        settings = self._run.settings
        if settings.suites:
            with as_usage_error("--amd-report: "):
                folder.check_writable(settings.report)
            _treat_sigterm_as_interrupt(session.config)
        with as_usage_error(f"--amd-backend={settings.backend}: "):
            device = self._run.device()
        if "ops" in settings.suites:
            self._uncatalogued = uncatalogued_ops(device)
        if session.config.pluginmanager.has_plugin("dsession"):  # each xdist worker starts its own
            self._run.hardware.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[DETECTION_KEY] = msgspec.json.encode(self._run.device().detection).decode()

    def pytest_report_header(self) -> list[str]:
        detection = self._run.device().detection
        return terminal.header(detection.environment(), detection.opened.info.evidence, detection.health)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._plan([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._plan(ids)

    def _plan(self, node_ids: Sequence[str]) -> None:
        self._planned.update({key.id: key for key in map(key_of, node_ids) if key})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._ran_on_device |= ran_on_device(report)
        self._cells.update({cell.id: cell for cell in cells_on(report)})

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._run.hardware.close()
        if self._planned or self._cells:
            self._matrix = self._build_matrix()
        if self._matrix and self._cells:  # a run that measured nothing leaves the last report alone
            try:
                folder.write(self._matrix, self._run.settings.report)
            except SetupError as error:
                self._errors.append(str(error))
        green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if green and not self._ran_on_device:
            self._errors.append(f"--amd-backend={self._run.settings.backend}: {_NOTHING_RAN}")
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif green and self._matrix and not self._matrix.complete:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _build_matrix(self) -> Matrix:
        settings, detection = self._run.settings, self._run.device().detection
        unreached = "The run ended before this cell was measured."
        cells = {key.id: key.cell("not_run", detail=unreached) for key in self._planned.values()} | self._cells
        return Matrix(
            complete=all(cell.status != "not_run" for cell in cells.values()),
            evidence=detection.opened.info.evidence,
            environment=detection.environment(),
            run=RunInfo(
                tool_version=__version__,
                started=self._started.isoformat(timespec="seconds"),
                seconds=round(time.monotonic() - self._clock, 1),
                depth=settings.depth,
                families=list(settings.families),
            ),
            uncatalogued_ops=self._uncatalogued,
            cells=[cells[cell_id] for cell_id in sorted(cells)],
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        _hide_long_failure_lists(terminalreporter)
        yield
        if self._matrix:
            terminalreporter.write_sep("=", "amdgpu")
            saved = self._run.settings.report if self._cells and not self._errors else None
            for line in terminal.summary(self._matrix, saved):
                terminalreporter.write_line(line)
        for error in self._errors:
            terminalreporter.write_line(f"ERROR: {error}", red=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str], session: pytest.Session) -> None:
        if self._matrix and self._cells:
            config = session.config
            page = config.invocation_params.dir / Path(config.getoption("htmlpath")).expanduser()
            prefix.append(pytest_html.summary(self._matrix, self._run.settings.report, page))


def _hide_long_failure_lists(reporter: Any) -> None:
    """Hundreds of failing cells would bury the summary, which groups them. --tb and -r bring them back."""
    failed = reporter.stats.get("failed", [])
    if len(failed) > _MOST_FAILURES_SHOWN and all(key_of(report.nodeid) for report in failed):
        if reporter.config.option.tbstyle == "auto" and not reporter.stats.get("error"):
            reporter.config.option.tbstyle = "no"
        if reporter.config.option.reportchars == "fE":
            reporter.reportchars = reporter.reportchars.replace("f", "")


def _treat_sigterm_as_interrupt(config: pytest.Config) -> None:
    """A cancelled CI job should leave its partial matrix, as Ctrl-C does."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        config.add_cleanup(_restore_sigterm)


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
