"""Pinned memory, generators and `torch.accelerator`, which a backend that is written in Python can't register."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_pinned = WeakIdKeyDictionary()


def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    """Stands in for `Tensor.pin_memory`, with an ordinary copy that counts as pinned."""
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


def mark_pinned(tensor: Tensor) -> Tensor:
    """Remembers a tensor's storage as pinned, and returns the tensor."""
    if tensor.layout == torch.strided:
        _pinned[tensor.untyped_storage()] = True
    return tensor


def is_pinned(tensor: Tensor, device: Any = None) -> bool:
    """Stands in for `Tensor.is_pinned`."""
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.untyped_storage() in _pinned


def class_made_by(real: type, make: Callable[..., Any], *others: type) -> type:
    """Makes a stand-in for a class of torch's, which libraries also use in annotations and with `isinstance`.

    Calling it calls `make`, which returns an instance of the real class or of one of the `others`.
    """
    usual: Any = type(real)

    class Maker(usual):  # type: ignore[misc]
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, kind: type) -> bool:
            # Not `issubclass`: where the real class is abstract, as in torch 2.4, that asks each subclass, and so this.
            return not {*kind.__mro__}.isdisjoint((real, *others) if cls is made else (cls,))

    made: type = Maker(real.__name__, (real,), {"__module__": real.__module__.removesuffix("._C")})
    return made


def install(module: Any) -> None:
    """Makes `torch.Generator` and `torch.accelerator` work with the simulated device.

    `module` is the device's own, such as `torch.sim`. Its kernels draw from the CPU's generators.
    """
    usual = torch.Generator
    vars(torch)["Generator"] = class_made_by(
        type(torch.default_generator),
        lambda device="cpu": usual("cpu" if str(device).partition(":")[0] == module.__name__ else device),
    )
    vars(torch.accelerator).update(
        {name: function for name, function in _memory_functions(module).items() if hasattr(torch.accelerator, name)}
    )
    if "pin_memory" not in vars(Tensor):  # else `cuda` is being mapped
        Tensor.pin_memory, Tensor.is_pinned = pin_memory, is_pinned  # type: ignore[method-assign, assignment]


def _memory_functions(module: Any) -> dict[str, Any]:
    def statistics(device: Any = None) -> dict[str, int]:
        sizes = {"current": module.memory_allocated(), "peak": module.max_memory_allocated()}
        return {f"{kind}_bytes.all.{when}": size for kind in ("allocated", "reserved") for when, size in sizes.items()}

    def free_and_total(device: Any = None) -> tuple[int, int]:
        return (memory := psutil.virtual_memory()).available, memory.total

    same = ("synchronize", "empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated")
    return {
        **{name: getattr(module, name) for name in (*same, "reset_peak_memory_stats")},
        "max_memory_reserved": module.max_memory_allocated,
        "reset_accumulated_memory_stats": lambda device=None: None,
        "empty_host_cache": lambda: None,
        "memory_stats": statistics,
        "get_memory_info": free_and_total,
    }
