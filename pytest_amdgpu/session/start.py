"""Makes a run's state on first use, and registers the plugins that work on it."""

import pytest

from pytest_amdgpu.backends.registry import PREDICTING
from pytest_amdgpu.session.collection import SuiteCollector
from pytest_amdgpu.session.isolation import Isolation
from pytest_amdgpu.session.run import Run
from pytest_amdgpu.session.selection import Selection
from pytest_amdgpu.session.skipped_cells import Budget, SkippedCells
from pytest_amdgpu.session.user_tests import PayloadWriter, UserTests

_RUN: pytest.StashKey[Run] = pytest.StashKey()


def run_of(config: pytest.Config) -> Run:
    """Returns the state of this pytest process's run, which the first call sets up."""
    if _RUN not in config.stash:
        config.stash[_RUN] = Run(config)
        _register_plugins(config.stash[_RUN])
    return config.stash[_RUN]


def _register_plugins(run: Run) -> None:
    plugins, predictions = run.config.pluginmanager, None
    if run.inputs.profile or run.settings.backend == PREDICTING:
        from pytest_amdgpu.session.predictions import Predictions

        predictions = Predictions(run)
    user_tests = UserTests(run, predictions)
    plugins.register(user_tests, "amdgpu-user-tests")
    if not run.is_isolated:
        plugins.register(Isolation(run), "amdgpu-isolation")
    if not run.settings.backend:
        return
    if predictions:
        plugins.register(predictions, "amdgpu-predictions")
    selection = Selection(run)
    plugins.register(selection, "amdgpu-selection")
    plugins.register(PayloadWriter(run, user_tests), "amdgpu-payload")
    plugins.register(SkippedCells(run), "amdgpu-skipped-cells")
    if run.settings.suites:
        with_own_tests = bool(run.inputs.rerun and run.inputs.rerun.has_own_tests)
        plugins.register(SuiteCollector(run.config, run.planned, with_own_tests), "amdgpu-suites")
        plugins.register(Budget(run), "amdgpu-budget")
    if run.worker_input is None and not run.config.getoption("collectonly"):
        from pytest_amdgpu.session.controller import Controller

        plugins.register(Controller(run, selection), "amdgpu-controller")
