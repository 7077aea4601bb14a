"""Cells that are not run: those that an interrupted run has measured, and known crashes."""

import pytest

from pytest_amdgpu.matrix.gate import SKIPPED_AS_KNOWN
from pytest_amdgpu.session.cells import conclude
from pytest_amdgpu.session.node_ids import is_curated, key_of
from pytest_amdgpu.session.payload import Payload, attach
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.worker.running_case import RUNNING_CASE


class SkippedCells:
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

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        resumed = self._run.inputs.resumed
        cell = resumed.get(key_of(pyfuncitem.nodeid).id) if resumed else None
        if cell is None:
            return None
        if benchmark := pyfuncitem.funcargs.get("benchmark"):
            vars(benchmark)["skipped"] = True
        conclude(self._run, pyfuncitem, cell)
        return True
