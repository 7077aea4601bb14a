"""The entry point. pytest loads it into every run, so it does nothing, and imports little, until asked."""

from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_amdgpu import options, suites
from pytest_amdgpu.api.hosting import hosts
from pytest_amdgpu.fixtures import active_run, amd, amd_device, dml_device, opencl_device, rocm_device
from pytest_amdgpu.markers import MARKERS
from pytest_amdgpu.results.suites import SUITES

__all__ = ["amd", "amd_device", "dml_device", "opencl_device", "rocm_device"]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if options.predicts_rocm(early_config) and not early_config.known_args_namespace.help:
        from pytest_amdgpu.session.targets import prepare

        if not prepare(early_config):
            return
    if options.wants_cuda_mapped(early_config):
        from pytest_amdgpu.session.as_cuda import map_before_any_import

        map_before_any_import(early_config)


def pytest_configure(config: pytest.Config) -> None:
    for name, text in MARKERS.items():
        config.addinivalue_line("markers", f"{name}{text}")
    options.refuse_unknown_ini_keys(config)
    hosts.append(partial(active_run, config))
    config.add_cleanup(hosts.pop)  # type: ignore[arg-type]
    if options.any_given(config) and not config.getoption("help"):
        active_run(config)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    """For a suite's file that is named on the command line."""
    suite = module_path.stem.removeprefix("test_")
    if suite not in SUITES or not module_path.parent.samefile(suites.__path__[0]):
        return None
    from pytest_amdgpu.session.collection import suite_node

    return suite_node(parent, suite, module_path)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if getattr(metafunc.module, "__package__", None) == suites.__name__:
        from pytest_amdgpu.session.cells import parametrize

        parametrize(metafunc, active_run(metafunc.config))


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.get_closest_marker("amd_isolate"):  # it has to be acted on before the test's set-up
        active_run(item.config)


@pytest.hookimpl(tryfirst=True)  # the xfail mark has to be there before pytest's own hook looks for it
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(mark.name in MARKERS for mark in item.iter_markers()):
        from pytest_amdgpu.session.marking import apply_markers

        apply_markers(item, active_run(item.config))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodeready(node: Any) -> None:
    """Under xdist, has what the workers share cleared away at the end, even of an interrupted run."""
    from pytest_amdgpu.process.shared_answers import SharedAnswers

    node.config.add_cleanup(SharedAnswers(node.workerinput["testrunuid"]).remove)
