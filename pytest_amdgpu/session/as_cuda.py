"""--amd-as-cuda: in the user's tests, `cuda` means the selected device."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_amdgpu.backends import registry
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.hardware import Hardware
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.report import mapped_calls
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.session.run import Run, as_usage_error
from pytest_amdgpu.session.start import run_of
from pytest_amdgpu.session.targets import TARGET, encoded_profile
from pytest_amdgpu.workarounds.rules import BUILT_IN, Workarounds, read_workarounds

if TYPE_CHECKING:
    from pytest_amdgpu.as_cuda.mapping import Card


def map_before_any_import(config: pytest.Config) -> None:
    """Called before the first conftest.py, when only the raw options are known."""
    with as_usage_error("--amd-as-cuda: "):
        backend = registry.backend_name(_early(config, "backend") or ("sim" if _early(config, "profile") else "auto"))
        if TARGET in config.stash:
            backend = registry.PREDICTING_ROCM
        registry.require_packages("cpu")
    import torch

    is_cuda = backend in ("rocm", "cuda") or (backend == registry.AUTO and torch.version.hip)
    config.pluginmanager.register((_SelectedGpu if is_cuda else _MappedTests)(config, backend), "amdgpu-as-cuda")


def _early(config: pytest.Config, name: str) -> str:
    return str(getattr(config.known_args_namespace, f"amd_{name}") or config.getini(f"amd_{name}") or "")


def _find_for_conftest(config: pytest.Config, backend: str) -> Device:
    index, file = _early(config, "device"), _early(config, "profile")
    try:
        profile = encoded_profile(Path(file) if file else None, config.stash.get(TARGET, None))
        wanted = Open(backend, int(index) if index else None, bool(_early(config, "any_vendor")), 0, profile)
        if given := _early(config, "workarounds"):
            wanted.workarounds = (Workarounds() if given == BUILT_IN else read_workarounds(Path(given))).encoded()
        with contextlib.closing(Hardware(wanted)) as hardware:
            return hardware.find(backend)
    except (SetupError, ValueError) as error:
        raise pytest.UsageError(f"--amd-backend={backend}: {error}") from None


class _SelectedGpu:
    """On ROCm and CUDA nothing needs mapping, but `cuda` has to mean the GPU that the report names."""

    def __init__(self, config: pytest.Config, backend: str) -> None:
        self._config, self._backend = config, backend
        self._selection = contextlib.ExitStack()
        self._is_past_conftest = False
        config.add_cleanup(self._selection.close)
        # Not at once: a conftest.py may set the runtime's variables first.
        torch_private.when_cuda_starts(self._select_for_conftest)

    def _select_for_conftest(self) -> None:
        if not self._is_past_conftest:
            self._select(_find_for_conftest(self._config, self._backend))

    def pytest_collectstart(self) -> None:
        if not self._is_past_conftest:
            self._is_past_conftest = True
            with contextlib.suppress(SetupError):  # on another host; its first report says so
                self._select(run_of(self._config).device())

    def _select(self, found: Device) -> None:
        import torch

        from pytest_amdgpu.checks.current_device import as_current_device

        self._selection.close()
        if (name := found.detection.opened.device).startswith("cuda"):
            self._selection.enter_context(as_current_device(torch.device(name)))
            found.detection.request.apply_workarounds(found.detection.opened.info, name)


class _MappedTests:
    def __init__(self, config: pytest.Config, backend: str) -> None:
        from pytest_amdgpu.as_cuda.installing import map_cuda

        self._config, self._backend = config, backend
        self._run: Run | None = None
        target = config.stash.get(TARGET, None)
        imitation = registry.create(backend, encoded_profile(None, target)) if target else None
        self._mapping = map_cuda(self._open_device, imitation)
        self._on_import: mapped_calls.Calls | None = None
        config.add_cleanup(self._mapping.close)

    def _open_device(self) -> Card:
        from pytest_amdgpu.as_cuda.mapping import Card

        device = self._run.device_or_skip(None) if self._run else _find_for_conftest(self._config, self._backend)
        backend = self._run.open_or_skip(None) if self._run else device.open_here()

        def has_bfloat16() -> bool:
            with contextlib.closing(device):
                return device.dtype_outcome("bfloat16").status == "pass"

        return Card(backend, device.detection.opened.info, has_bfloat16)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._run = run = run_of(config)
        self._mapping.on_use = lambda: setattr(run.test.record, "used_device", True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        if self._on_import is None:
            self._on_import = self._mapping.calls()
        self._mapping.forget_calls()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            assert self._run
            calls, record = self._mapping.calls(), self._run.test.record
            if record.used_device:  # the first cell also gets what importing the tests called
                calls, self._on_import = mapped_calls.joined([self._on_import or {}, calls]), {}
            if TARGET in self._config.stash:  # on ROCm, none of them has to change
                calls = {}
            record.outcomes.append(Outcome(status=None, metrics={mapped_calls.METRIC: calls} if calls else {}))
