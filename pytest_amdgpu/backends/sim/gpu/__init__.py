"""Lets the simulated device take a GPU's paths: its fused kernels, its float32 statistics and its own saved values."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from pytest_amdgpu.backends.sim import autocast, kernels
from pytest_amdgpu.backends.sim.gpu import attention, convolution, norms, opencl, rnn
from pytest_amdgpu.backends.sim.gpu.paths import Paths
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import unknown_name


def _vendors(library: str) -> Paths:
    return attention.paths(library) | convolution.paths(library) | norms.paths(library) | rnn.paths(library)


_PATHS: dict[str, Callable[[], Paths]] = {
    "rocm": lambda: _vendors("miopen"),
    "cuda": lambda: _vendors("cudnn"),
    "opencl": opencl.paths,
}
_registrations = ExitStack()


def take(name: str, device: torch.device, changed: Paths | None = None) -> None:
    """Replaces the paths taken. With no name, the device runs the CPU's kernels. `changed` overrides some."""
    if name and name not in _PATHS:
        raise unknown_name("set of GPU paths", name, _PATHS)
    _registrations.close()
    if not name:
        return
    paths = _PATHS[name]() | (changed or Paths())
    library = _registrations.enter_context(torch_private.scoped_library("aten", "IMPL"))
    _registrations.callback(kernels.replacements.clear)
    for op_name, function in paths.kernels.items():
        op = kernels.overload(f"aten::{op_name}")
        kernels.replacements[op] = function
        if op_name != "convolution" and not torch_private.has_kernel(op.name(), "PrivateUse1"):
            library.impl(op, kernels.Kernel(op), "PrivateUse1")
    for op_name, route in paths.routes.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(op_name, _routed(op_name, route), key)
    for op_name, dtype in paths.casts.items():
        autocast.register_op(library, op_name, device.type, dtype)


def _routed(op_name: str, route: Callable[..., Any]) -> Callable[..., Any]:
    op = kernels.overload(f"aten::{op_name}")

    def run(*args: Any, **kwargs: Any) -> Any:
        result = route(*args, **kwargs)
        if result is None:
            return op._op_dk(torch_private.parse_key("CompositeImplicitAutograd"), *args, **kwargs)
        return result

    return run
