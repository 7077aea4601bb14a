"""The part of a run that happens once, also under xdist: requiring the device, keeping results, the exit status."""

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.running_case import RUNNING_CASE
from pytest_amdgpu.report import folder, own_files
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.report.earlier import EarlierReports
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, Matrix
from pytest_amdgpu.results.merge import changed_conditions, conditions_of
from pytest_amdgpu.results.outcomes import Outcome, failure, to_cell
from pytest_amdgpu.results.suites import SUITES
from pytest_amdgpu.session import journal
from pytest_amdgpu.session.baselines import BaselineFile
from pytest_amdgpu.session.distribution import Distribution, is_distributed, runs_tests_here
from pytest_amdgpu.session.gating import apply_gate
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.payload import Payload, Sighted, put_on, take_from
from pytest_amdgpu.session.progress import Progress
from pytest_amdgpu.session.reporter import Reporter
from pytest_amdgpu.session.resets import shows_a_reset
from pytest_amdgpu.session.results import Results
from pytest_amdgpu.session.run import Run, as_usage_error
from pytest_amdgpu.session.selection import PLAN_KEY, Plan, Selection
from pytest_amdgpu.suites.named_models import require_models
from pytest_amdgpu.suites.ops.suite import uncatalogued_ops

_LISTING_SECONDS = 30
_NOTHING_TIMED = (
    "--amd-throughput-baseline: no test was timed in both runs, so nothing was compared. amd.benchmark is off under "
    "xdist, and all timing with --benchmark-disable. Run the same timed tests as the earlier run did, with -n0."
)


class Controller:
    """The plugin in the main pytest process that saves a run's results and decides its exit status."""

    def __init__(self, run: Run, selection: Selection) -> None:
        self._run, self._selection = run, selection
        self._results = Results(run.settings, run.earlier)
        self._reporter = Reporter(run, self._results)
        self._earlier = EarlierReports(run.settings.report)
        self._has_strayed = self._has_begun = False
        self._left_behind: journal.LeftBehind | None = None
        run.config.pluginmanager.register(self._reporter, "amdgpu-reporter")
        run.config.pluginmanager.register(Distribution(run), "amdgpu-distribution")
        run.config.pluginmanager.register(Progress(run, self._results), "amdgpu-progress")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        settings, config = self._run.settings, session.config
        with as_usage_error("--amd-report: "):
            config.add_cleanup(folder.claim(settings.report))
        _treat_sigterm_as_interrupt(config)
        if runs_tests_here(config):
            self._warn_of_overrides()
            with as_usage_error(f"--amd-backend={settings.backend}: "):
                device = self._run.device()
            self._results.device = Sighted(device.detection.environment(), device.detection.opened.info.evidence)
            with as_usage_error():
                require_models(device, settings.choices)
            if any(SUITES[suite].is_catalogue for suite in settings.suites):
                self._results.uncatalogued = uncatalogued_ops(device)
        if is_distributed(config):  # each xdist worker starts its own
            self._run.hardware.close()
        self._journal = journal.Journal(settings.report)
        with as_usage_error("--amd-rerun: " if self._run.earlier else "--amd-resume: "):
            if settings.resume:
                self._run.inputs.resumed = self._journal.resume()
            self._check_conditions()

    def _warn_of_overrides(self) -> None:
        """Before the first probe, which may be what hangs the machine."""
        if self._run.settings.backend in ("rocm", "auto") and any(
            name.startswith("HSA_OVERRIDE") for name in os.environ
        ):
            from pytest_amdgpu.doctor.collect import machine
            from pytest_amdgpu.doctor.overrides import dangers

            for danger in dangers(machine(_LISTING_SECONDS)):
                print(for_terminal(f"WARNING: {danger}"), flush=True)
                self._reporter.warnings.append(danger)

    def _check_conditions(self) -> None:
        then, now, earlier = self._journal.conditions, self._results.conditions(), self._run.earlier
        if earlier:
            then = dict.fromkeys(now, "") | conditions_of(earlier.environment, earlier.run)
        # A journal of 0.1.0 has "None" for an option that was not given.
        known = {name: "" if then[name] == "None" else then[name] for name in now if name in then}
        changed = changed_conditions(known, {name: now[name] for name in known})
        if changes := [f"{name} was {before}, and is now {after}" for name, (before, after) in changed.items()]:
            raise SetupError(
                f"the environment has changed since the run in {self._run.settings.report}: {'; '.join(changes)}. "
                f"Put that back, or leave {'--amd-rerun' if earlier else '--amd-resume'} out to start again."
            )
        self._journal.note_conditions(now)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._results.expect(item.nodeid for item in session.items)
        self._results.plan = self._selection.plan

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._results.expect(ids)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if plan := getattr(node, "workeroutput", {}).get(PLAN_KEY):
            self._results.plan = msgspec.json.decode(plan, type=Plan)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if not is_curated(crashitem):
            cause = "The test killed its pytest process"
            outcome = failure(Cause.PROCESS_DIED, f"{cause}. --amd-isolate shows its last output.", "crash", cause)
            report.when = "call"
            put_on(report, apply_gate(report, to_cell(key_of(crashitem), [outcome]), True, self._run))
        self.pytest_runtest_logfinish(crashitem)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin_journal()
        if (cell_id := key_of(nodeid).id) not in self._run.inputs.resumed:
            self._journal.write(journal.Running(cell_id))

    def _begin_journal(self) -> None:
        planned = self._results.curated_cell_ids
        try:
            if left_behind := self._journal.left_behind():
                self._earlier.move([own_files.JOURNAL])
                self._left_behind = left_behind
        except SetupError as error:
            self._journal.trouble = f"{error} The run went on, but could not have been resumed."
        self._journal.plan(planned)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        payload = take_from(report)
        if payload.remote_device:
            with self._stopping_on_error():
                self._results.meet(payload.remote_device, getattr(report, "worker_id", ""))
                self._check_conditions()
        if self._has_strayed:
            return
        self._results.add(payload)
        cell = payload.cell
        if cell and _stands_on_resuming(report.nodeid, cell) and cell.id not in self._run.inputs.resumed:
            self._journal.write(journal.Ran(cell.id, cell))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._results.unfinished.discard(nodeid)
        cell = self._results.cells.get(cell_id := key_of(nodeid).id)
        if cell is None or not _stands_on_resuming(nodeid, cell):
            self._journal.write(journal.Ran(cell_id))

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            self._reporter.errors.append(str(error))
            self._has_strayed = True
            vars(self._run.config.pluginmanager.get_plugin("dsession"))["shouldstop"] = "a worker's device won't do"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        results, errors = self._results, self._reporter.errors
        self._run.hardware.close()
        results.device = self._run.device_used or results.device
        self._add_skipped_files()
        self._note_the_budget(session)
        matrix = self._reporter.matrix = None if self._has_strayed else results.matrix()
        if matrix and self._is_worth_saving():
            self._save(matrix)
        RUNNING_CASE.close()
        has_ended = self._reporter.saved and not results.unfinished and not results.lost
        self._journal.close(results.cells if has_ended else None)
        if place := self._earlier.moved_to:
            self._reporter.notices.append(f"The last run had results that this one lacks, so it was moved to {place}")
        self._reporter.warnings += filter(None, [self._journal.trouble])
        self._reporter.notices += self._rerun_notices()
        green = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if green and not results.ran_on_device and not results.regressions:
            shard = " With --amd-shard, there may be more shards than tests." if self._run.settings.shard else ""
            errors.append(f"--amd-backend={self._run.settings.backend}: {self._run.nothing_ran}{shard}")
        elif green and matrix and self._has_compared_no_speed(matrix):
            errors.append(_NOTHING_TIMED)
        if errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif green and (results.lost or results.regressions):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _note_the_budget(self, session: pytest.Session) -> None:
        has_ended = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not session.shouldfail
        if has_ended and self._run.seconds_left() <= 0:
            self._results.end_by_budget()
        if left_out := len(self._results.over_budget):
            self._reporter.notices.append(
                f"--amd-budget left out {counted(left_out, 'test')}. To go on, add --amd-resume."
            )

    def _rerun_notices(self) -> list[str]:
        if not (again := self._run.inputs.rerun):
            return []
        measured = [cell for cell in self._results.cells.values() if cell.status != "not_run"]
        failing = sum(cell.status in FAILING for cell in measured)
        left = len(again.cells - {cell.id for cell in measured})
        kept = f" Not run, and so left as they were: {left:,}." if left and self._run.earlier else ""
        return [f"Measured again: {counted(len(measured), 'test')}, of which {failing:,} failed.{kept}"]

    def _has_compared_no_speed(self, matrix: Matrix) -> bool:
        gate = self._run.inputs.gate
        if not gate.speeds or gate.why_speed_is_not_gated(matrix.environment, matrix.run.depth):
            return False
        is_left_to_other_shards = self._run.settings.shard and not gate.speeds.rounds.keys() & self._results.cells
        return not is_left_to_other_shards and not gate.timed_in_both(matrix.cells)

    def _is_worth_saving(self) -> bool:
        """A run that reported no cell, or in which the user's tests all skipped, leaves the last report alone."""
        cells = self._results.cells.values()
        return any(not cell.traits.is_users or cell.status != "not_applicable" for cell in cells)

    def _add_skipped_files(self) -> None:
        for node_id, reason in self._results.plan.skipped_whole.items():
            cell = to_cell(key_of(node_id), [Outcome(status="not_applicable", detail=reason)])
            regression = self._run.inputs.gate.regression(cell)
            self._results.add(Payload(cell, regression=regression and f"{regression}: {reason}"))

    def _save(self, matrix: Matrix) -> None:
        settings = self._run.settings
        try:
            own_files.require_free(settings.report)  # again, since a test or a program may have written there
            if not self._run.earlier:  # --amd-rerun asks for the report to be updated
                self._earlier.make_way_for(matrix)
        except SetupError as error:
            self._reporter.errors.append(f"{error}{folder.rescue(matrix)}")
            return
        try:
            for path in folder.write(matrix, settings.report):
                self._reporter.warnings.append(
                    f"{path} is yours or was edited, so it was left alone. The new script is in matrix.html."
                )
            self._reporter.saved = True
            if self._left_behind and self._left_behind.is_repeated_by(self._journal.conditions, matrix.cells):
                self._earlier.drop_journal()
            self._earlier.prune(matrix)
            if settings.update_baseline and settings.baseline and self._results.ran_on_device:
                BaselineFile(settings, self._run.config).update(matrix)
                self._reporter.updated_baseline = True
        except SetupError as error:
            self._reporter.errors.append(str(error))


def _stands_on_resuming(node_id: str, cell: Cell) -> bool:
    """The user's own tests run again, since their code may have changed, unless one has reset the GPU."""
    return cell.status != "not_run" and (is_curated(node_id) or shows_a_reset(cell))


def _treat_sigterm_as_interrupt(config: pytest.Config) -> None:
    """A cancelled CI job should leave its partial matrix, as Ctrl-C does."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        config.add_cleanup(_restore_sigterm)


def _restore_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
