"""The plugin's state for one run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.baseline import Baseline
from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.planning import plan_cells
from pytest_amdgpu.session.run_inputs import BRIEFING_KEY, Briefing, load_baseline, read_briefing
from pytest_amdgpu.session.settings import SUITES, read_settings
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.worker.hardware import Hardware
from pytest_amdgpu.worker.messages import Open
from pytest_amdgpu.worker.shared_answers import SharedAnswers
from pytest_amdgpu.worker.worker import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.api.amd import Amd
    from pytest_amdgpu.session.predictions import Predictions

ISOLATED_PLUGIN = "amdgpu-isolated"


@contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(f"{prefix}{error}") from None


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        isolated = config.pluginmanager.get_plugin(ISOLATED_PLUGIN)
        self.is_isolated = isolated is not None
        self.worker_input: dict[str, Any] | None = getattr(isolated or config, "workerinput", None)
        self.baseline, self.briefing = Baseline(), Briefing()
        with as_usage_error():
            self.settings = settings = read_settings(config)
            if settings.suites:
                self.planned  # noqa: B018 (a bad name is refused before any work)
            if self.worker_input and BRIEFING_KEY in self.worker_input:
                self.briefing = msgspec.json.decode(self.worker_input[BRIEFING_KEY], type=Briefing)
            elif settings.backend:
                self.baseline = load_baseline(settings)
                self.briefing = read_briefing(settings, self.baseline)
        briefing = self.briefing
        self.hardware = Hardware(
            Open(settings.backend or "", settings.device, settings.any_vendor, briefing.slot, briefing.profile),
            settings.timeout or DEFAULT_TIMEOUT,
            ["pytest_amdgpu.ops.tasks"] if "ops" in settings.suites else [],
            SharedAnswers(None if briefing.remote else (self.worker_input or {}).get("testrunuid")),
        )
        self.predictions: Predictions | None = None
        self._opened: dict[str, Backend] = {}
        config.add_cleanup(self.hardware.close)
        if briefing.detection:
            self.hardware.adopt(briefing.detection)
        self._register_plugins()

    def _register_plugins(self) -> None:
        from pytest_amdgpu.session.collection import SuiteCollector
        from pytest_amdgpu.session.isolation import Isolation
        from pytest_amdgpu.session.payload import PayloadWriter
        from pytest_amdgpu.session.selection import Selection
        from pytest_amdgpu.session.skipped_cells import Shortcuts
        from pytest_amdgpu.session.user_tests import UserTests

        plugins = self.config.pluginmanager
        self.user_tests = UserTests(self)
        plugins.register(self.user_tests, "amdgpu-user-tests")
        if not self.is_isolated:
            plugins.register(Isolation(self), "amdgpu-isolation")
        if not self.settings.backend:
            return
        if self.briefing.profile or self.settings.backend == "sim-directml":
            from pytest_amdgpu.session.predictions import Predictions

            self.predictions = Predictions(self)
            plugins.register(self.predictions, "amdgpu-predictions")
        self.selection = Selection(self)
        plugins.register(self.selection, "amdgpu-selection")
        plugins.register(PayloadWriter(self), "amdgpu-payload")
        plugins.register(Shortcuts(self), "amdgpu-shortcuts")
        if self.settings.suites:
            plugins.register(SuiteCollector(self.config, self.planned), "amdgpu-suites")
        if self.worker_input is None and not self.config.getoption("collectonly"):
            from pytest_amdgpu.session.controller import Controller

            plugins.register(Controller(self), "amdgpu-controller")

    @cached_property
    def planned(self) -> list[CellKey]:
        # Without --amd-suite, suite files can still be named on the command line.
        return plan_cells(self.settings.suites or SUITES, self.settings)

    def device(self, backend: str | None = None) -> Device:
        """The device of a backend; by default the selected one. Raises SetupError if it is not to be had."""
        selected = self.settings.backend
        if selected is None:
            return self.hardware.find(backend or registry.AUTO)
        device = self.hardware.find(selected)
        if backend and backend not in device.names:
            raise SetupError(f"--amd-backend selects {device.backend}.")
        return device

    def device_or_skip(self, backend: str | None) -> Device:
        try:
            return self.device(backend)
        except SetupError as error:
            reason = f"needs {backend or 'an AMD GPU'}: {error}"
        raise pytest.skip.Exception(reason, allow_module_level=True, _use_item_location=True)

    def release_workers(self) -> None:
        """Gives the workers' memory back before the user's own tests need it. They restart on demand."""
        if not self.settings.suites:
            self.hardware.close()

    def open_or_skip(self, backend: str | None) -> Backend:
        """Opens in this process a device that a worker has shown to be usable."""
        device = self.device_or_skip(backend)
        self.release_workers()
        if device.backend not in self._opened:
            self._check_one_extension(device)
            self._opened[device.backend] = device.open_here()
        return self._opened[device.backend]

    def adapter_on(self, device: torch.device) -> Backend | None:
        return next((adapter for adapter in self._opened.values() if adapter.device == device), None)

    @property
    def has_opened_a_device(self) -> bool:
        return bool(self._opened)

    def adapter_in_use(self) -> Backend:
        """The one that can best read a test's errors."""
        return next(iter(self._opened.values()), None) or registry.create("cpu")

    def amd(self, backend: str | None, benchmark_fixture: Callable[[], Any] = lambda: None) -> Amd:
        adapter, device = self.open_or_skip(backend), self.device(backend)
        from pytest_amdgpu.api.amd import Amd
        from pytest_amdgpu.api.info import Info

        return Amd(adapter, lambda: Info.of(device), self.user_tests.record, benchmark_fixture)

    def _check_one_extension(self, device: Device) -> None:
        built_in = ("cuda", "cpu")
        rivals = [name for name, adapter in self._opened.items() if adapter.device.type not in built_in]
        if rivals and not device.detection.opened.device.startswith(built_in):
            pytest.skip(
                f"needs {device.backend}, but {rivals[0]} is open and torch takes one such backend in a process. "
                f"Run these tests with --amd-backend={device.backend}."
            )
