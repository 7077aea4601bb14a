"""Makes storages on the simulated device, which deepcopy and torch.load need.

A backend written in Python has no allocator, and torch follows the null pointer. So each method that would ask the
allocator, or take the device's memory for the host's, is replaced. Other devices' storages get torch's own.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import UntypedStorage

from pytest_amdgpu.backends.sim import memory


def install(device: torch.device) -> None:
    """Replaces the constructor and the methods of torch's storages for the simulated device."""
    _replace_constructor(device)
    replacements: dict[str, Callable[..., Any]] = {
        "new": lambda storage: UntypedStorage(device=device),
        "resizable": memory.is_resizable,
        "resize_": memory.resize,
        "_share_fd_cpu_": _refuse_to_share,
        "_share_filename_cpu_": _refuse_to_share,
    }
    for name, replacement in replacements.items():
        replace_method(UntypedStorage, name, device.type, replacement)
    replace_method(torch.Tensor, "to", device.type, partial(_copy_at_once, torch.Tensor.to))
    # Lazy parameters know the methods that they allow by their identity.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(torch.Tensor.to)


def _copy_at_once(to: Callable[..., torch.Tensor], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """For a non-blocking copy to the CPU, torch would ask the device's allocator for pinned memory."""
    kwargs.pop("non_blocking", None)
    return to(tensor, *args, **kwargs)


def replace_method(owner: type, name: str, device_type: str, replacement: Callable[..., Any]) -> None:
    """Overrides a method of one of torch's classes, only for the instances that are on the device."""
    original = getattr(owner, name)

    @wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (replacement if self.device.type == device_type else original)(self, *args, **kwargs)

    setattr(owner, name, method)


def _replace_constructor(simulated: torch.device) -> None:
    original: Callable[..., UntypedStorage] = UntypedStorage.__new__

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> UntypedStorage:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != simulated.type:
            return original(cls, *args, **kwargs)
        return memory.on_device(original(cls, *args, **kwargs | {"device": "cpu"}), simulated)

    UntypedStorage.__new__ = staticmethod(construct)  # type: ignore[assignment, method-assign]


def _refuse_to_share(storage: UntypedStorage) -> None:
    raise RuntimeError("A tensor on the simulated device can't be shared with another process. Send its .cpu().")
