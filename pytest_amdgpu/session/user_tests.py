"""Makes a cell of each of the user's own tests that uses the device, and holds it against the baseline."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_amdgpu.api.record import CheckFailed, Record
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.document import Cell
from pytest_amdgpu.matrix.outcomes import Outcome, to_cell
from pytest_amdgpu.session.cells import is_curated, key_of, regression_of, tolerance_note, whose_fault, with_hint
from pytest_amdgpu.session.device_requests import backends_of_fixtures, wants_device
from pytest_amdgpu.session.marking import fallback_allowance
from pytest_amdgpu.session.payload import Payload, attach
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.worker.steps import raised

if TYPE_CHECKING:
    from pytest_amdgpu.backends.protocol import Backend
    from pytest_amdgpu.session.predictions import Predictions


class UserTests:
    def __init__(self, run: Run, predictions: Predictions | None) -> None:
        self._run, self._test, self._predictions = run, run.test, predictions

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._test.item, self._test.is_judged = item, not is_curated(item.nodeid)
        if self._test.is_judged:
            self._test.record = Record(self._run.inputs.gate.allowed_fallbacks(key_of(item.nodeid).id))
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        allowed = None if is_curated(item.nodeid) else fallback_allowance(item, self._run)
        is_gated = self._test.is_judged and self._run.inputs.gate.name and self._is_cell(item)
        backend = self._backend_for(item) if allowed is not None or is_gated else None
        if backend is None:
            return (yield)
        from pytest_amdgpu.api import placement
        from pytest_amdgpu.checks.fallback_watcher import Sightings, watcher_for

        sightings = Sightings(wants_names=allowed is not None)
        try:
            with watcher_for(backend).watching(sightings):
                yield
        finally:
            self._test.record.used_device |= sightings.used_device
            self._test.record.outcomes.append(placement.placement_of(sightings))
        if allowed is not None and sightings.calls:
            outcome = placement.judge(sightings, [*placement.patterns(allowed), *self._test.record.allowed_fallbacks])
            self._test.record.add("no_cpu_fallback", outcome, backend.predicts)

    def _backend_for(self, item: pytest.Item) -> Backend | None:
        with contextlib.suppress(pytest.skip.Exception):  # with no device, the test runs as it always did
            return self._run.open_or_skip(next(iter(backends_of_fixtures(item)), None))
        return None

    def _is_cell(self, item: pytest.Item) -> bool:
        in_baseline = key_of(item.nodeid).id in self._run.inputs.gate.entries
        return self._test.record.used_device or wants_device(item) or in_baseline

    def judge(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        undecided = report.when == "teardown" or (report.when == "setup" and report.passed)
        predictions = self._predictions
        self._test.record.used_device |= bool(predictions and predictions.used_device)
        if not self._test.is_judged or undecided or not self._is_cell(item):
            return
        self._test.record.outcomes.append(self._own_outcome(call, report))
        skipped = report.skipped and not hasattr(report, "wasxfail")
        if predictions and not skipped:
            only_fell_back = call.excinfo and call.excinfo.errisinstance(CheckFailed) and self._ended_by_fallback()
            self._test.record.outcomes.append(predictions.outcome(item, call, not call.excinfo or bool(only_fell_back)))
        cell = to_cell(key_of(item.nodeid), self._test.record.outcomes)
        if skipped and cell.status == "pass":  # after some of its checks had passed
            cell = to_cell(key_of(item.nodeid), self._test.record.outcomes[-1:])
        ran = report.when == "call" and not skipped and (self._test.record.used_device or wants_device(item))
        attach(item, apply_gate(report, with_hint(cell), ran, self._run))

    def _ended_by_fallback(self) -> bool:
        return all(
            found.status in (None, "pass") or found.family == "no_cpu_fallback" for found in self._test.record.outcomes
        )

    def _own_outcome(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> Outcome:
        error = call.excinfo.value if call.excinfo else None
        if error is None:
            return Outcome(status="pass")
        if isinstance(error, CheckFailed):
            return Outcome(status=None if self._test.record.outcomes else "mismatch")
        if isinstance(error, pytest.xfail.Exception) or (report.skipped and not hasattr(report, "wasxfail")):
            return Outcome(status="not_applicable", detail=str(error))
        outcome = raised(self._run.adapter_in_use(), error)
        if outcome.status in ("error", "unsupported") and isinstance(error, AssertionError | pytest.fail.Exception):
            outcome.status, outcome.code = "mismatch", Cause.ASSERTION_FAILED.code
        if outcome.status == "error" and self._run.has_opened_a_device:
            from pytest_amdgpu.checks.blame.user_code import known_fault_raised

            if fault := known_fault_raised(error, self._run.adapter_in_use().device):
                outcome.origin, outcome.known_fault = "pytorch", fault.id
        return outcome


def apply_gate(report: pytest.TestReport, cell: Cell, ran: bool, run: Run) -> Payload:
    """Changes a report's outcome where the baseline disagrees with it. An expected failure stays one."""
    regression = "" if hasattr(report, "wasxfail") else regression_of(cell, run)
    if report.passed and cell.status != "pass":  # the test caught a check's failure on purpose
        regression = ""
    if regression and not report.failed:
        sites = cell.notes if cell.placement == "fallback" else []
        report.outcome = "failed"
        report.longrepr = "\n".join([f"Regression: {regression}.", *filter(None, [cell.detail]), *sites])
    elif report.failed and cell.status != "pass" and run.inputs.gate.tolerates(cell):
        report.outcome = "skipped"
        report.wasxfail = tolerance_note(cell, run)
    elif report.failed and (remarks := "\n".join(filter(None, [cell.hint, *whose_fault(cell)]))):
        report.sections.append(("amdgpu", remarks))
    return Payload(cell, ran, regression)
