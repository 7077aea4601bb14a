"""Adds the curated suites to pytest's collection, from wherever they are installed."""

from collections.abc import Generator, Iterable
from pathlib import Path

import pytest

from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.suites.protocol import suite_module


class SuiteCollector:
    """The plugin that makes pytest collect the chosen suites, alone or beside the user's tests."""

    def __init__(self, config: pytest.Config, planned: Iterable[CellKey], with_own_tests: bool) -> None:
        self._suites = list(dict.fromkeys(key.suite for key in planned))
        # The suites run alone, or beside named paths.
        if config.args_source != pytest.Config.ArgsSource.ARGS and not with_own_tests:
            config.args = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            named = {node.path.resolve() for node in report.result}
            modules = [suite_node(collector, suite) for suite in self._suites]
            # --lf finds a failure's file from its id, so it would skip ours, whose ids are not their paths.
            last_failed = collector.config.pluginmanager.get_plugin("lfplugin")
            getattr(last_failed, "_last_failed_paths", set[Path]()).update(module.path for module in modules)
            paths = {module: module.path.resolve() for module in modules}
            report.result += [module for module, path in paths.items() if not named & {path, path.parent}]
        return report


def suite_node(parent: pytest.Collector, suite: str, path: Path | None = None) -> pytest.Module:
    """Makes pytest's node for a suite's file, with an id that is the same wherever it is installed.

    Outside the root folder, pytest would give it an empty one.
    """
    module = suite_module(suite)
    path = path or Path(str(module.__file__))
    node = _SuiteModule.from_parent(parent, path=path, nodeid=f"suites/{path.name}")
    node.obj = module
    return node


class _SuiteModule(pytest.Module):
    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test_")  # whatever the project's python_functions says
