"""The checks as plain functions, for unittest classes and scripts. Each is the method of `Amd` with its name."""

import os
import sys
import unittest
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from pytest_amdgpu.api.amd import Amd
from pytest_amdgpu.api.half import HalfSource
from pytest_amdgpu.api.hosting import hosts
from pytest_amdgpu.api.info import Info
from pytest_amdgpu.api.record import Record
from pytest_amdgpu.api.speed import Throughput
from pytest_amdgpu.backends import registry
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks.model_copy import ModelSource
from pytest_amdgpu.process.hardware import Hardware

BACKEND_VARIABLE = "PYTEST_AMDGPU_BACKEND"
Where = str | torch.device | None
"""A backend's name, or a device that is already open. By default the one that the run selects."""


class NoAmdGpu(SetupError, unittest.SkipTest):
    """No backend was asked for and no AMD GPU was found, so unittest skips and a script stops."""


def open_amd(device: Where = None) -> Amd:
    """What the `amd` fixture gives. Outside pytest, PYTEST_AMDGPU_BACKEND selects the backend."""
    run = hosts[-1]() if hosts else None
    if isinstance(device, torch.device):
        name = _backend_of(device)
        adapter = (run and run.adapter_on(device)) or registry.create(name)
        adapter.device = device
        return Amd(adapter, lambda: open_amd(name).info, run.record if run else Record)
    chosen = device or ("" if run and run.selected_backend else os.environ.get(BACKEND_VARIABLE))
    name = registry.backend_name(chosen or registry.AUTO)
    if run and name != registry.AUTO and not run.selected_backend:
        run.device(name)  # one that was asked for by name is required
    return run.amd(None if name == registry.AUTO else name) if run else _open_without_pytest(name)


@cache
def _open_without_pytest(name: str) -> Amd:
    hardware = Hardware()
    try:
        device = hardware.find(name)
    except SetupError as error:
        raise (NoAmdGpu if name == registry.AUTO else SetupError)(f"needs {name}: {error}") from None
    finally:
        hardware.close()
    return Amd(device.open_here(), lambda: Info.of(device))


def _backend_of(device: torch.device) -> str:
    if device.type == "privateuseone" and "torch_directml" in sys.modules:
        return "directml"
    if device.type == "cuda" and torch.version.hip:
        return "rocm"
    known = {"cuda": "cuda", "cpu": "cpu", "sim": "sim", "ocl": "opencl", "vulkan": "vulkan"}
    return known.get(device.type, f"torch:{device}")


def assert_matches_cpu(make_model: ModelSource, batch: Any, backward: bool = False, *, device: Where = None) -> None:
    """Fails unless each op and every output of the model agree with the CPU's, and names the wrong ops."""
    __tracebackhide__ = True
    open_amd(device).assert_matches_cpu(make_model, batch, backward)


def assert_fp16_safe(
    load_fp32: ModelSource, batch: Any, half: HalfSource | None = None, *, device: Where = None
) -> None:
    """Fails if the model overflows or goes wrong in half precision, and names the first module that overflows."""
    __tracebackhide__ = True
    open_amd(device).assert_fp16_safe(load_fp32, batch, half)


def check_op(
    function: Callable[..., Any],
    samples: Iterable[Sequence[Any]],
    reference: Callable[..., Any] | None = None,
    *,
    device: Where = None,
) -> None:
    """Fails unless `function` gives the right results on the device for each sample of arguments."""
    __tracebackhide__ = True
    open_amd(device).check_op(function, samples, reference)


def no_cpu_fallback(allow: str | Iterable[str] = (), *, device: Where = None) -> AbstractContextManager[None]:
    """Returns a context manager that fails at its end if an op ran on the CPU, unless `allow` lists it."""
    return open_amd(device).no_cpu_fallback(allow)


def assert_no_leak(step: Callable[[], object], warmup: int = 20, steps: int = 80, *, device: Where = None) -> None:
    """Fails if memory keeps growing as `step` is repeated, after `warmup` steps."""
    __tracebackhide__ = True
    open_amd(device).assert_no_leak(step, warmup, steps)


def benchmark(step: Callable[[], object], items: float = 1, *, device: Where = None) -> Throughput | None:
    """Times `step`, which handles `items` samples. Returns None where a time would mean nothing."""
    return open_amd(device).benchmark(step, items)


def synchronize(device: Where = None) -> None:
    """Waits for the device's queued work."""
    open_amd(device).synchronize()
