"""The entry point. pytest loads it into every run, so it does nothing, and imports little, until asked."""

from typing import Any

import pytest

from pytest_amdgpu import options
from pytest_amdgpu.fixtures import active_run, amd, amd_device, dml_device, opencl_device, rocm_device, running
from pytest_amdgpu.markers import MARKERS

__all__ = ["amd", "amd_device", "dml_device", "opencl_device", "rocm_device"]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    for name, text in MARKERS.items():
        config.addinivalue_line("markers", f"{name}{text}")
    running.append(config)
    config.add_cleanup(running.pop)  # type: ignore[arg-type]
    if options.any_given(config) and not config.getoption("help"):
        active_run(config)


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.get_closest_marker("amd_isolate"):  # it has to be acted on before the test's set-up
        active_run(item.config)


@pytest.hookimpl(tryfirst=True)  # the xfail mark has to be there before pytest's own hook looks for it
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(mark.name in MARKERS for mark in item.iter_markers()):
        from pytest_amdgpu.session.marking import apply_markers

        apply_markers(item, active_run(item.config))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, clears away what the workers shared while they looked for devices."""
    from pytest_amdgpu.worker.shared_answers import SharedAnswers

    node.config.add_cleanup(SharedAnswers(node.workerinput["testrunuid"]).remove)
