"""Pinned memory, generators and `torch.accelerator`, which a backend that is written in Python can't register."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_pinned = WeakIdKeyDictionary()


def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    _pinned[copy := tensor if tensor in _pinned else tensor.clone()] = True
    return copy


def is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return tensor in _pinned


def generator_class(make: Callable[[Any], torch.Generator]) -> type:
    """In place of `torch.Generator`, which libraries also use in annotations and with `isinstance`."""
    real = type(torch.default_generator)

    class Maker(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return make(device)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    made: type = Maker("Generator", (real,), {"__module__": "torch"})
    return made


def install(module: Any) -> None:
    """`module` is the device's own, such as `torch.sim`. Its kernels draw from the CPU's generators."""
    usual = torch.Generator
    vars(torch)["Generator"] = generator_class(
        lambda device: usual("cpu" if str(device).partition(":")[0] == module.__name__ else device)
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
