"""Keeps CPU tensors from the custom ops that may launch a GPU kernel whatever they are given.

Such a kernel reads host pointers on the GPU, which ends the process or resets the GPU. So the check of each op leaves
these ops unchecked, and a model's copy on the CPU runs them on the device.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import map_leaves, tensors_in
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

NO_CPU_KERNEL = "it is a custom op with no kernel that is known to be the CPU's"
GIVEN_CPU_TENSORS = "it is a custom op that was given CPU tensors"

_TORCHS_OWN = ("aten", "prim", "prims", "profiler", "quantized", "_quantized", "c10d", "_c10d_functional")
_KERNEL = re.compile(r"^(?:Quantized|Mkldnn)?(CPU|CUDA|HIP|PrivateUse1): registered at (.*?):\d+", re.MULTILINE)
_NATIVE_SOURCES = (".cpp", ".cc", ".cxx", ".cu", ".hip", ".h")


def has_cpu_kernel(op: OpOverload) -> bool:
    """Whether `op` may be given CPU tensors: it is torch's own, or has a kernel that was written for the CPU.

    A kernel for every device is not one. Nor is one function that is registered for both the CPU and a GPU, as AITER's
    are. Of Python kernels, only `torch.library.custom_op` lets us tell whether they are the same function.
    """
    if op.namespace in _TORCHS_OWN:
        return True
    sources = dict(_KERNEL.findall(torch_private.describe_kernels(op.name())))
    if "CPU" not in sources:
        return False
    if len(sources) == 1 or sources["CPU"].endswith(_NATIVE_SOURCES):
        return True
    wrappers = getattr(torch_private.custom_ops.get(op.name()), "_backend_fns", {})
    functions = {device: _users_function(wrapper) for device, wrapper in wrappers.items()}
    return "cpu" in functions and functions.pop("cpu") not in functions.values()


def _users_function(wrapper: Any) -> Any:
    """None if torch wraps it in some other way, which makes all kernels count as one."""
    inner = inspect.unwrap(wrapper)
    return inspect.getclosurevars(inner).nonlocals.get("fn") if inspect.isfunction(inner) else None


class Detour(PlainDispatchMode):
    """Runs the ops that have no CPU kernel on the device, and brings their results and writes back."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.is_needed = True
        self._take_cpu_tensors: set[str] = set()
        self._has_met_any = False

    def learn(self, unchecked: list[tuple[str, str]], is_complete: bool) -> None:
        on_device = {op for op, reason in unchecked if reason == NO_CPU_KERNEL}
        self._take_cpu_tensors = {op for op, reason in unchecked if reason == GIVEN_CPU_TENSORS} - on_device
        # Most models have no such op, and some can't run under a dispatch mode.
        self.is_needed = bool(on_device) or (self._has_met_any and not is_complete)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_cpu_kernel(func) or func.name() in self._take_cpu_tensors or self._device.type == "cpu":
            return func(*args, **(kwargs or {}))
        self._has_met_any = True
        moved = {id(x): x.to(self._device) for x in tensors_in([args, kwargs])}

        def there(value: Any) -> Any:
            return self._device if isinstance(value, torch.device) else moved.get(id(value), value)

        result = func(*map_leaves(there, args), **map_leaves(there, kwargs or {}))
        schema = func._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | (kwargs or {})
        written = tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])
        originals = {id(moved[id(x)]): x.copy_(moved[id(x)]) for x in written}

        def back(value: Any) -> Any:
            return originals.get(id(value), value.cpu()) if isinstance(value, torch.Tensor) else value

        return map_leaves(back, result)


_detour: ContextVar[Detour | None] = ContextVar("detour", default=None)


@contextmanager
def custom_ops_on(device: torch.device) -> Iterator[None]:
    """Within this block, `detour()` sends them to `device`."""
    token = _detour.set(Detour(device))
    try:
        yield
    finally:
        _detour.reset(token)


def learn_from_device(unchecked: list[tuple[str, str]], is_complete: bool) -> None:
    """Tells the detour which ops, and why, the check of each op left out of the model's run on the device."""
    if mode := _detour.get():
        mode.learn(unchecked, is_complete)


def detour() -> AbstractContextManager[object]:
    """Surrounds each run of a model's copy on the CPU."""
    mode = _detour.get()
    return mode if mode and mode.is_needed else nullcontext()


class OnlyCpuKernels(PlainDispatchMode):
    """A dispatch mode that raises before an op runs, unless it is known to have a CPU kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.refused = ""
        """The op's name, in case the code catches the exception."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not has_cpu_kernel(func):
            self.refused = func.name()
            raise NotImplementedError(f"{func.name()} has no kernel that is known to be the CPU's")
        return func(*args, **(kwargs or {}))
