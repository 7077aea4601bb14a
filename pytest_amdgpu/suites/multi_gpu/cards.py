"""Which cards there are, and how they can talk."""

import copy

import psutil
import torch

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo

_GLOO_ON_GPUS = ("all_reduce", "broadcast", "ddp")
"""Gloo reads other calls' GPU tensors as host memory, or refuses them, depending on its version."""


class Cards:
    def __init__(self, backend: Backend, chosen: int) -> None:
        self._backend = backend
        listed = copy.copy(backend).describe()
        own = next(card for card in listed if card.index == chosen)
        self.visible = [card for card in listed if (card.vendor, card.software) == (own.vendor, own.software)]
        # Nobody trains on a discrete card and the processor's graphics together.
        self.team = [card for card in self.visible if card.integrated == own.integrated]
        self._listed = listed

    def left_out(self, taken: list[DeviceInfo]) -> list[str]:
        others = (card for card in self._listed if card not in taken)
        return [f"Left out, as another kind of device than the chosen one: {label(card)}." for card in others]

    def open(self, card: DeviceInfo) -> torch.device:
        return self._backend.open(card.index)

    def on(self, card: DeviceInfo) -> Backend:
        """For a script. It does not open the card, since a death in that must be charged to a check."""
        backend = copy.copy(self._backend)
        backend.device = torch.device(backend.device.type, card.index)
        return backend


def label(card: DeviceInfo) -> str:
    return f"card {card.index} ({card.name})"


def library_for(backend: Backend, check: str) -> str:
    """Raises NotImplementedError if there is none."""
    if not torch.distributed.is_available():
        raise NotImplementedError("This torch is built without torch.distributed.")
    built = filter(torch.distributed.is_backend_available, backend.distributed_libraries())
    if not (library := next(built, "")):
        raise NotImplementedError("This torch has no library of collectives for this backend.")
    if library == "gloo" and backend.device.type != "cpu" and check not in _GLOO_ON_GPUS:
        raise NotImplementedError("This torch has only Gloo, which on GPUs does just all_reduce, broadcast and DDP.")
    return library


def loopback() -> str:
    """The name of that network interface."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(one.address == "127.0.0.1" for one in found)), "lo")
