"""Adds the curated suites to pytest's collection, from wherever they are installed."""

import importlib
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_amdgpu.matrix.document import CellKey


class SuiteCollector:
    def __init__(self, config: pytest.Config, planned: list[CellKey]) -> None:
        self._suites = list(dict.fromkeys(key.suite for key in planned))
        if config.args_source != pytest.Config.ArgsSource.ARGS:  # the suites run alone, or beside named paths
            config.args = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            named = {node.path for node in report.result}
            modules = [_suite_module(collector, suite) for suite in self._suites]
            report.result += [module for module in modules if not named & {module.path, module.path.parent}]
        return report


def _suite_module(session: pytest.Session, suite: str) -> pytest.Module:
    # In a checkout, `python -m` takes the package from there, where the suites lie beside it and not in it.
    package = "pytest_amdgpu.suites" if find_spec("pytest_amdgpu.suites") else "suites"
    module = importlib.import_module(f"{package}.test_{suite}")
    path = Path(str(module.__file__))
    # Outside the root folder, pytest would give all the files the same empty id.
    node = _SuiteModule.from_parent(session, path=path, nodeid=f"suites/{path.name}")
    node.obj = module
    return node


class _SuiteModule(pytest.Module):
    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test_")  # whatever the project's python_functions says
