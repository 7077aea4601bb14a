"""Under xdist, gives each worker its GPU, its inputs and its tests."""

import re
from collections import Counter
from typing import Any

import msgspec
import pytest

from pytest_amdgpu.session.run import Run
from pytest_amdgpu.session.run_inputs import RUN_INPUTS_KEY


def is_distributed(config: pytest.Config) -> bool:
    """Whether xdist is spreading this run over workers."""
    return config.pluginmanager.has_plugin("dsession")


def runs_tests_here(config: pytest.Config) -> bool:
    """False if every worker is on another host, in which case this one needs no GPU."""
    if not is_distributed(config):
        return True
    return any(_is_local(re.sub(r"^\d+\*", "", spec)) for spec in config.getoption("tx"))  # as in 4*popen


def _is_local(spec: object) -> bool:
    """Another interpreter, folder or environment may see another torch or GPU, so it counts as another host."""
    keys = {part.partition("=")[0] for part in str(spec).split("//")}
    return "popen" in keys and keys <= {"popen", "id", "nice", "execmodel"}


class Distribution:
    """The plugin that schedules xdist's workers, and hands each its inputs."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._slots_taken: Counter[str] = Counter()

    def _deals_in_order(self) -> bool:
        return bool(self._run.settings.suites) and self._run.config.getoption("dist") == "load"

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from pytest_amdgpu.session.scheduling import InOrder

        return InOrder(config, log) if self._deals_in_order() else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        if spec.amd_slot is None:  # a worker's replacement gets the same spec, though a new name
            host = str(spec.socket or "").rpartition(":")[0] or str(spec.ssh or spec.via or "")
            spec.amd_slot = self._slots_taken[host]
            self._slots_taken[host] += 1
        inputs = msgspec.structs.replace(self._run.inputs, slot=spec.amd_slot, remote=not _is_local(spec))
        inputs.seconds_spent, inputs.times_alone = self._run.seconds_spent(), self._deals_in_order()
        if not inputs.remote:
            inputs.detection = self._run.device().detection.for_slot(spec.amd_slot)
        node.workerinput[RUN_INPUTS_KEY] = msgspec.json.encode(inputs).decode()
