"""Spreads `pytest-amdgpu run` over the host's cores, once the device has said how much free memory it has."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_amdgpu.process.capacity import Host, workers_that_fit
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.session.cells import needs_pytest_benchmark
from pytest_amdgpu.session.node_ids import runs_alone
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.session.start import run_of

_OP_SECONDS, _OTHER_SECONDS = {"quick": 0.025, "standard": 0.2, "full": 1.0}, 2.0
"""A cell's, roughly."""
_WORTH_A_WORKER = 12
"""Seconds of work."""
_START_SECONDS, _LEAST_GAIN = 6, 1.5


class Spreading:
    """The plugin that chooses the number of xdist workers, and starts them."""

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        config, run = session.config, run_of(session.config)
        wanted = int(_seconds_to_share(run) // _WORTH_A_WORKER)
        if wanted < 2 or not _is_ours_to_decide(run):
            return
        device = run.device()
        fit, reason = workers_that_fit(Host.here(), device.detection.opened.peers, device.free_memory())
        count = min(wanted, fit, config.getoption("maxprocesses") or fit)
        share_of_budget_left = 1 - _START_SECONDS / max(run.seconds_left(), 1)
        if count * share_of_budget_left < _LEAST_GAIN:
            count = 1
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            why = reason if count == fit else "the size of the run"
            terminal.write_line(f"{counted(count, 'worker')}, set by {why}. -n sets another number.")
        if count > 1:
            run.hardware.close()
            _start_xdist(session, count)


def _is_ours_to_decide(run: Run) -> bool:
    config = run.config
    if not config.pluginmanager.has_plugin("xdist") or config.getoption("numprocesses") is not None:
        return False
    is_given = config.getoption("tx") or config.getoption("dist") != "no"
    needs_one_process = any(map(config.getoption, ("usepdb", "trace", "collectonly"))) or needs_pytest_benchmark(config)
    # A named model may need all of the memory.
    return not (is_given or needs_one_process or run.settings.choices.models)


def _seconds_to_share(run: Run) -> float:
    cells = (key for key in run.planned if key.id not in run.inputs.resumed and not runs_alone(key))
    seconds = sum(_OP_SECONDS[run.settings.depth] if key.traits.is_catalogue else _OTHER_SECONDS for key in cells)
    return seconds / (run.settings.shard or (1, 1))[1]


def _start_xdist(session: pytest.Session, count: int) -> None:
    """As `-n` would have, had the number been known before the device was."""
    options, plugins = session.config.option, session.config.pluginmanager
    options.numprocesses, options.tx, options.dist = count, ["popen"] * count, "load"
    xdist: Any = plugins.get_plugin("xdist")
    xdist.pytest_configure(session.config)
    distributed: Any = plugins.get_plugin("dsession")
    distributed.pytest_sessionstart(session)
