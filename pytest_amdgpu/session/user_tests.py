"""Makes a cell of each of the user's own tests that uses the device, and puts each test's result on its report."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import msgspec
import pytest
from msgspec.structs import replace

from pytest_amdgpu.api.record import CheckFailed
from pytest_amdgpu.base.errors import SetupError, ToolLimit
from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.results.secrets import masked
from pytest_amdgpu.session.cells import with_hint
from pytest_amdgpu.session.gating import apply_gate, disarm
from pytest_amdgpu.session.marking import backends_of_fixtures, fallback_allowance, wants_device
from pytest_amdgpu.session.node_ids import UNASKED, is_curated, key_of, mask_parameters
from pytest_amdgpu.session.payload import Payload, Sighted, attach, detach, junit_properties, put_on
from pytest_amdgpu.session.run import Run

if TYPE_CHECKING:
    from pytest_amdgpu.backends.protocol import Backend
    from pytest_amdgpu.checks.placement import Fallbacks
    from pytest_amdgpu.session.predictions import Predictions

_LONGEST_STATEMENT = 100


class UserTests:
    """The plugin that watches each of the user's tests for its use of the device, and makes its cell."""

    def __init__(self, run: Run, predictions: Predictions | None) -> None:
        self._run, self._test, self._predictions = run, run.test, predictions
        self._has_seen_use = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        allowed = self._run.inputs.gate.allowed_fallbacks(key_of(item.nodeid).id)
        self._test.begin(item, not is_curated(item.nodeid), allowed)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not self._test.is_judged:
            return (yield)
        allowed = fallback_allowance(item, self._run)
        # Any test may turn out to use the device, through the plain functions.
        as_cuda = self._run.settings.as_cuda and self._run.settings.backend
        backend = self._backend_for(item) if allowed is not None or self._run.inputs.gate.name or as_cuda else None
        with contextlib.ExitStack() as watch:
            self._test.is_in_call = True
            watch.callback(setattr, self._test, "is_in_call", False)
            sightings = watch.enter_context(self._watching(backend, allowed is not None)) if backend else None
            if as_cuda or (self._run.settings.backend and not self._has_seen_use and wants_device(item)):
                from pytest_amdgpu.checks.device_use import noticing_use

                device_type = self._run.device().detection.opened.device.partition(":")[0]
                watch.enter_context(noticing_use(device_type, self._note_use, trusts_children=wants_device(item)))
            yield
        if backend and allowed is not None and sightings and sightings.calls:
            from pytest_amdgpu.checks import placement

            outcome = placement.judge(sightings, [*placement.patterns(allowed), *self._test.record.allowed_fallbacks])
            self._test.record.add("no_cpu_fallback", outcome, backend.predicts)

    def _note_use(self) -> None:
        self._test.record.used_device = True

    @contextlib.contextmanager
    def _watching(self, backend: Backend, wants_names: bool) -> Iterator[Fallbacks]:
        from pytest_amdgpu.checks import placement
        from pytest_amdgpu.checks.fallback import watcher_for
        from pytest_amdgpu.checks.placement import Fallbacks

        sightings = Fallbacks(wants_names)
        try:
            with watcher_for(backend).watching(sightings):
                yield sightings
        finally:
            self._test.record.used_device |= sightings.used_device
            self._test.record.outcomes.append(placement.placement_of(sightings))

    def _backend_for(self, item: pytest.Item) -> Backend | None:
        with contextlib.suppress(pytest.skip.Exception):  # with no device, the test runs as it always did
            return self._run.open_or_skip(next(iter(backends_of_fixtures(item)), None))
        return None

    def judge(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        test, record, predictions = self._test, self._test.record, self._predictions
        record.used_device |= bool(predictions and predictions.used_device)
        skipped = report.skipped and not hasattr(report, "wasxfail")
        is_subtest = test.is_in_call
        says_nothing = (report.passed or skipped) if is_subtest or report.when == "teardown" else False
        if not test.is_judged or says_nothing or (report.when == "setup" and report.passed):
            return
        test.has_failed |= report.failed
        record.outcomes.append(self._own_outcome(item, call, report))
        key, asked = key_of(item.nodeid), record.asked_for_device or wants_device(item)
        if not (asked or record.used_device or key.id in self._run.inputs.gate.entries):
            return
        if predictions and not skipped and not is_subtest and report.when != "teardown":
            only_fell_back = call.excinfo and call.excinfo.errisinstance(CheckFailed) and self._ended_by_fallback()
            record.outcomes.append(predictions.outcome(call, not call.excinfo or bool(only_fell_back)))
        category = "" if asked else UNASKED
        cell = to_cell(key, record.outcomes, category=category)
        if skipped and cell.status == "pass":  # after some of its checks had passed
            cell = to_cell(key, record.outcomes[-1:], category=category)
        # Only a test that takes a fixture or has a marker is watched for its first use. A failure may be that use.
        used = record.used_device or (asked and (not wants_device(item) or cell.status != "pass"))
        ran = report.when == "call" and not skipped and used
        self._has_seen_use |= ran
        attach(item, apply_gate(report, with_hint(cell), ran, self._run))

    def _ended_by_fallback(self) -> bool:
        return all(
            found.status in (None, "pass") or found.family == "no_cpu_fallback" for found in self._test.record.outcomes
        )

    def _own_outcome(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> Outcome:
        error = call.excinfo.value if call.excinfo else None
        if error is None:
            return Outcome(status="pass")
        if isinstance(error, CheckFailed):
            return Outcome(status=None if self._test.record.outcomes else "mismatch")
        if isinstance(error, pytest.xfail.Exception) or (report.skipped and not hasattr(report, "wasxfail")):
            return Outcome(status="not_applicable", detail=encodable(str(error)))
        if isinstance(error, ToolLimit):
            return Outcome(status="not_run", detail=f"A limit of this tool: {error}")
        outcome = raised(self._run.adapter_in_use(), error)
        if any(known.kind and known.detail == outcome.detail for known in self._test.record.outcomes):
            return Outcome(status=None)  # a check has listed it under its op
        outcome = replace(outcome, statement=_failing_statement(item, error))
        if outcome.status in ("error", "unsupported") and isinstance(error, AssertionError | pytest.fail.Exception):
            outcome = replace(outcome, status="mismatch", code=Cause.ASSERTION_FAILED.code)
        if self._run.settings.as_cuda and self._run.has_opened_a_device and not self._run.settings.target:
            from pytest_amdgpu.as_cuda.refusals import need_for_cuda

            if need := need_for_cuda(error):
                self._test.record.asked_for_device = True
                return outcome.failed(Cause.NEEDS_CUDA, f"{need[0]}\nWorkaround: {need[1]}", "error", need[0])
        if outcome.status == "error" and self._run.has_opened_a_device:
            from pytest_amdgpu.checks.blame.matcher import known_issue_raised

            if issue := known_issue_raised(error, self._run.adapter_in_use().device):
                return replace(outcome, origin="pytorch", known_fault=issue.id)
        return outcome


def _failing_statement(item: pytest.Item, error: BaseException) -> str:
    """Its text and not its line, which moves, nor its message, which holds values that change."""
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(item.path)]
    return masked(encodable(lines[-1] or ""))[:_LONGEST_STATEMENT] if lines else ""


class PayloadWriter:
    """The plugin that puts each test's cell on its report, for the main process to read."""

    def __init__(self, run: Run, user_tests: UserTests) -> None:
        self._run, self._user_tests = run, user_tests
        self._has_to_introduce = run.inputs.remote

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        yield
        if not metafunc.module.__name__.startswith("pytest_amdgpu."):  # the suites' ids are our own
            mask_parameters(metafunc)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._user_tests.judge(item, call, report)
        payload = detach(item)
        if payload is None and report.failed and report.when != "teardown" and is_curated(item.nodeid):
            reason = call.excinfo.exconly() if call.excinfo else ""
            detail = f"pytest stopped this cell before it had a result. {without_paths(reason)}"
            payload = Payload(key_of(item.nodeid).cell("not_run", detail=detail))
        if self._has_to_introduce:
            self._has_to_introduce = False
            payload = msgspec.structs.replace(payload or Payload(), remote_device=self._own_device())
        if payload:
            put_on(report, payload)
        if payload and payload.cell:
            others = [pair for pair in item.user_properties if pair[0] not in dict(junit_properties(payload.cell))]
            item.user_properties[:] = [*others, *junit_properties(payload.cell)]
        elif any(name == "amd_cell" for name, _ in item.user_properties):
            disarm(report)  # the report of the teardown repeats what the test printed
        return report

    def _own_device(self) -> Sighted | str:
        try:
            detection = self._run.device().detection
        except SetupError as error:
            return str(error)
        return Sighted(detection.environment(), detection.opened.info.evidence)
