"""The plugin's state for one run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
import pytest

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.errors import SetupError
from pytest_amdgpu.matrix.document import CellKey
from pytest_amdgpu.session.hardware import Hardware
from pytest_amdgpu.session.planning import plan_cells
from pytest_amdgpu.session.settings import SUITES, read_settings
from pytest_amdgpu.session.sharing import SharedAnswers
from pytest_amdgpu.worker.device import Detection, Device

DETECTION_KEY = "amd_detection"


@contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(f"{prefix}{error}") from None


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.worker_input: dict[str, Any] | None = getattr(config, "workerinput", None)
        with as_usage_error():
            self.settings = read_settings(config)
            if self.settings.suites:
                self.planned  # noqa: B018 (a bad name is refused before any work)
        preload = ["pytest_amdgpu.ops.tasks"] if "ops" in self.settings.suites else []
        self.hardware = Hardware(self.settings, preload, SharedAnswers((self.worker_input or {}).get("testrunuid")))
        self._opened: dict[str, Backend] = {}
        config.add_cleanup(self.hardware.close)
        if self.worker_input and DETECTION_KEY in self.worker_input:
            self.hardware.adopt(msgspec.json.decode(self.worker_input[DETECTION_KEY], type=Detection))
        if self.settings.backend:
            self._register_plugins()

    def _register_plugins(self) -> None:
        from pytest_amdgpu.session.collection import SuiteCollector
        from pytest_amdgpu.session.controller import Controller
        from pytest_amdgpu.session.payload import PayloadWriter

        plugins = self.config.pluginmanager
        plugins.register(PayloadWriter(), "amdgpu-payload")
        if self.settings.suites:
            plugins.register(SuiteCollector(self.config, self.planned), "amdgpu-suites")
        if self.worker_input is None and not self.config.getoption("collectonly"):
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
        if backend not in (None, device.backend):
            raise SetupError(f"--amd-backend selects {device.backend}.")
        return device

    def device_or_skip(self, backend: str | None) -> Device:
        try:
            return self.device(backend)
        except SetupError as error:
            reason = f"needs {backend or 'an AMD GPU'}: {error}"
        raise pytest.skip.Exception(reason, _use_item_location=True)

    def release_workers(self) -> None:
        """Gives the workers' memory back before the user's own tests need it. They restart on demand."""
        if not self.settings.suites:
            self.hardware.close()

    def open_or_skip(self, backend: str | None) -> Backend:
        """Opens in this process a device that a worker has shown to be usable."""
        device = self.device_or_skip(backend)
        self.release_workers()
        if device.backend not in self._opened:
            adapter = registry.create(device.backend)
            self._check_one_extension(device)
            adapter.describe()
            adapter.device = adapter.open(device.detection.opened.info.index)
            self._opened[device.backend] = adapter
        return self._opened[device.backend]

    def _check_one_extension(self, device: Device) -> None:
        built_in = ("cuda", "cpu")
        rivals = [name for name, adapter in self._opened.items() if adapter.device.type not in built_in]
        if rivals and not device.detection.opened.device.startswith(built_in):
            pytest.skip(
                f"needs {device.backend}, but {rivals[0]} is open and torch takes one such backend in a process. "
                f"Run these tests with --amd-backend={device.backend}."
            )
