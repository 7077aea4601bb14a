"""Runs the user's tests in a second pytest process, so that one that kills it costs only that test.

pytest-forked and pytest-isolate need fork, which Windows lacks and GPU runtimes don't survive. xdist has no time limit,
and gives up after a few crashes.
"""

import contextlib
import dataclasses
import time
from typing import Literal

import msgspec
import pytest
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks.callers import user_path
from pytest_amdgpu.process import deaths, gpu_faults
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.protocol import ChildProcess
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.session.cells import with_hint
from pytest_amdgpu.session.gating import apply_gate
from pytest_amdgpu.session.node_ids import is_curated, key_of, plain_id
from pytest_amdgpu.session.payload import Payload, junit_properties, put_on, take_from
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.session.run_inputs import RUN_INPUTS_KEY

_CHILD = "pytest_amdgpu.session.isolated"
_COLLECTION_SECONDS = 600
_TEST_SECONDS = 600


def _not_run(reason: str) -> Outcome:
    return Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=reason)


def _skipped(item: pytest.Item, cell: Cell) -> list[pytest.TestReport]:
    """The reports of a test that is left out."""
    place = (str(item.path), (item.location[1] or 0) + 1, cell.detail)
    setup = pytest.TestReport(item.nodeid, item.location, {}, "skipped", place, "setup")
    put_on(setup, Payload(cell))
    return [setup, pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown")]


def _with_fault(cell: Cell, fault: Cause, words: str) -> Cell:
    """The cell, with the fault in the driver's log as the cause of its exception."""
    problems = [
        replace(problem, code=fault.code, cause=fault.value) if problem.code == Cause.RAISED.code else problem
        for problem in cell.problems
    ]
    return replace(cell, problems=problems, detail=f"{cell.detail}\n{without_paths(words)}")


class Isolation:
    """The plugin that hands tests to the second process, and reports that process's death as a failure."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._child: ChildProcess[m.Event] | None = None
        run.config.add_cleanup(self._end_child)

    def _applies(self, item: pytest.Item | None) -> bool:
        if item is None or is_curated(item.nodeid):
            return False
        return self._run.settings.isolate or item.get_closest_marker("amd_isolate") is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not self._applies(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        following = plain_id(nextitem.nodeid) if nextitem and self._applies(nextitem) else ""
        if cancel_timer := getattr(item.config.hook, "pytest_timeout_cancel_timer", None):
            cancel_timer(item=item)  # the child keeps the test's time limit, without the time that it takes to start
        try:
            reports = self._run_in_child(item, following)
        except BaseException:
            self._end_child()  # or its late reports would go to the next test
            raise
        if any(report.failed or hasattr(report, "wasxfail") for report in reports):
            self._end_child()  # the failure may have left the device unusable
        # The tests before this one may have left their module's fixtures set up for it.
        teardown = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
        if teardown.excinfo:
            reports.append(pytest.TestReport.from_item_and_call(item, teardown))
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run_in_child(self, item: pytest.Item, following: str) -> list[pytest.TestReport]:
        config, reports = self._run.config, []
        key, inputs = key_of(item.nodeid), self._run.inputs
        # A resumed test is not run either, but keeps the result that it had.
        if key.id not in inputs.resumed and (left_out := self._run.resets.left_out(key, inputs.gate)):
            return _skipped(item, left_out)
        try:
            child = self._child or self._start_child()
        except SetupError as error:
            return self._death(item, [], _not_run(str(error)), 0)
        child.clear_log()
        child.send(m.RunTest(node_id := plain_id(item.nodeid), following))
        start, limit = time.monotonic(), self._run.settings.timeout or _TEST_SECONDS
        while isinstance(event := child.receive(limit), m.Reported) and event.node_id == node_id:
            report = config.hook.pytest_report_from_serializable(config=config, data=event.report)
            if isinstance(report.longrepr, list):  # a skip's location and reason, which JSON made a list of
                report.longrepr = tuple(report.longrepr)
            report.location, report.user_properties = item.location, [tuple(x) for x in report.user_properties]
            report.nodeid = item.nodeid
            reports.append(report)
        if isinstance(event, m.Done):
            for report in reports:
                if report.failed or hasattr(report, "wasxfail"):
                    self._name_any_gpu_fault(item, report, deaths.last_output(child.output()))
            return reports
        if isinstance(event, m.Refused):
            outcome = _not_run(event.reason)
        else:
            death = dataclasses.replace(child.death(event, limit), place=deaths.place_in(child.output(), user_path))
            outcome = death.outcome()
        self._end_child()
        return self._death(item, reports, outcome, time.monotonic() - start)

    def _name_any_gpu_fault(self, item: pytest.Item, report: pytest.TestReport, log: str) -> None:
        """From HIP 7 on, a hang raises an ordinary error, and only the child's log says what happened."""
        payload, key = take_from(report), key_of(item.nodeid)
        # The report's own text would have the test's source, which may quote anything.
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        has_reset = gpu_faults.has_reset_the_gpu(f"{message}\n{log}")
        if fault := gpu_faults.fault_in(log):
            words = f"{fault.value}.{deaths.with_log(log)}"
            report.sections.append(("amdgpu", for_terminal(words)))
            if payload.cell:
                payload.cell = _with_fault(payload.cell, fault, words)
        if has_reset:
            self._run.resets.note(key.cell("error"))
            if payload.cell:
                payload.cell = replace(payload.cell, metrics={**payload.cell.metrics, gpu_faults.RESET_METRIC: True})
        if payload != Payload():
            put_on(report, payload)

    def _start_child(self) -> ChildProcess[m.Event]:
        inputs = replace(self._run.inputs)
        if self._run.settings.backend:
            with contextlib.suppress(SetupError):
                inputs.detection = self._run.device().detection
        self._run.release_workers()
        invocation = self._run.config.invocation_params
        self._child = child = ChildProcess[m.Event](_CHILD, m.Event)
        worker_input = {RUN_INPUTS_KEY: msgspec.json.encode(inputs).decode()}
        child.send(m.Collect(list(invocation.args), str(invocation.dir), worker_input))
        event = child.first_message(_COLLECTION_SECONDS)
        if isinstance(event, m.Done):
            return child
        death = child.death(event, _COLLECTION_SECONDS)
        self._end_child()
        raise SetupError(f"The isolated process {death.what} while it collected the tests.{deaths.with_log(death.log)}")

    def _death(
        self, item: pytest.Item, earlier: list[pytest.TestReport], outcome: Outcome, seconds: float
    ) -> list[pytest.TestReport]:
        cell = with_hint(to_cell(key_of(item.nodeid), [outcome]))
        if gpu_faults.RESET_METRIC in cell.metrics:
            self._run.resets.note(cell)
        self._run.test.begin(item, False, [])
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        report = pytest.TestReport(
            item.nodeid, item.location, keywords, "failed", for_terminal(cell.detail), "call", duration=seconds
        )
        expected = next((found for found in earlier if hasattr(found, "amd_xfail_reason")), None)
        if expected and outcome.status != "not_run":
            report.outcome, report.wasxfail = "skipped", vars(expected)["amd_xfail_reason"]
        put_on(report, apply_gate(report, cell, outcome.status != "not_run", self._run))
        properties = junit_properties(cell)
        end = pytest.TestReport(
            item.nodeid, item.location, keywords, "passed", None, "teardown", (), 0, 0, 0, properties
        )
        return [*(found for found in earlier if found.when == "setup"), report, end]

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
