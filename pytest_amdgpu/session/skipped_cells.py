"""Cells that are not run: those already measured, known crashes, the likes of a reset, and those over the budget."""

from collections.abc import Generator

import pytest
from msgspec.structs import replace

from pytest_amdgpu.process.gpu_faults import RESET_METRIC
from pytest_amdgpu.process.running_case import RUNNING_CASE
from pytest_amdgpu.results.document import SKIPPED_AS_KNOWN
from pytest_amdgpu.session.cells import conclude
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.payload import Payload, attach, detach
from pytest_amdgpu.session.resets import shows_a_reset
from pytest_amdgpu.session.run import Run


class SkippedCells:
    """The plugin that gives a cell its result without running it, where that is known or running is unsafe."""

    def __init__(self, run: Run) -> None:
        self._run = run
        run.config.add_cleanup(RUNNING_CASE.close)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        inputs, key = self._run.inputs, key_of(item.nodeid)
        if is_curated(item.nodeid) and not inputs.remote:
            RUNNING_CASE.follow(self._run.settings.report, key.id)
        if key.id in inputs.resumed:
            if not is_curated(item.nodeid):  # its fixtures may be what stopped the machine
                self._run.test.is_judged = False
                conclude(self._run, item, inputs.resumed[key.id])
        elif self._run.settings.skip_known_crashes and (death := inputs.gate.known_death(key.id)):
            reason = f"Skipped to save time, since {inputs.gate.name} has it as {death}."
            self._run.test.is_judged = False
            attach(item, Payload(key.cell("not_run", detail=reason, metrics={SKIPPED_AS_KNOWN: death})))
            raise pytest.skip.Exception(reason, _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        run, key = self._run, key_of(item.nodeid)
        if not is_curated(item.nodeid) or key.id in run.inputs.resumed:
            return (yield)
        with run.resets.lock_for(key):
            if cell := run.resets.left_out(key, run.inputs.gate):
                _excuse_benchmark(item)
                attach(item, Payload(cell))
                raise pytest.skip.Exception(cell.detail, _use_item_location=True)
            resets = run.hardware.resets
            try:
                return (yield)
            finally:
                self._note_any_reset(item, is_counted=run.hardware.resets > resets)

    def _note_any_reset(self, item: pytest.Item, is_counted: bool) -> None:
        """Marks the cell for a run that resumes this one. A reset while a failure was shrunk is in no other field."""
        if payload := detach(item):
            if payload.cell and (is_counted or shows_a_reset(payload.cell)):
                payload.cell = replace(payload.cell, metrics={**payload.cell.metrics, RESET_METRIC: True})
                self._run.resets.note(payload.cell)
            attach(item, payload)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        resumed = self._run.inputs.resumed
        cell = resumed.get(key_of(pyfuncitem.nodeid).id) if resumed else None
        if cell is None:
            return None
        _excuse_benchmark(pyfuncitem)
        conclude(self._run, pyfuncitem, cell)
        return True


def _excuse_benchmark(item: pytest.Item) -> None:
    """Keeps pytest-benchmark from warning that the test did not use its fixture."""
    if benchmark := getattr(item, "funcargs", {}).get("benchmark"):
        vars(benchmark)["skipped"] = True


class Budget:
    """The plugin that stops measuring cells once the time of `--amd-budget` is spent."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_measured = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """One cell is always measured, so that resuming with any budget comes to an end."""
        if not is_curated(item.nodeid) or key_of(item.nodeid).id in self._run.inputs.resumed:
            return None
        if not self._has_measured or self._run.seconds_left() > 0:
            self._has_measured = True
            return None
        item.session._setupstate.teardown_exact(nextitem)  # the last test was torn down for this one
        return True
