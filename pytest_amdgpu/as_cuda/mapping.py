"""The device that `cuda` stands for, and the calls in which it did.

Functions are replaced, and no torch function mode is used: a mode holds for one thread, slows every call, and turns
torch's fused layers off.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, wraps
from types import FrameType
from typing import Any
from unittest import mock

import torch

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.callers import is_installed, user_place

Function = Callable[..., Any]
DISGUISE = torch.device("cuda", 0)
"""What the user's code is told that its tensors are on."""


class NoEquivalent(NotImplementedError):
    """The code needs CUDA itself."""

    def __init__(self, what: str, way_round: str) -> None:
        super().__init__(f"{what} has no equivalent on this backend.")
        self.way_round = way_round


@dataclass(frozen=True)
class Card:
    backend: Backend
    """It is open."""
    info: DeviceInfo
    has_bfloat16: Callable[[], bool]


class Mapping(ExitStack):
    """Closing it puts torch back as it was."""

    def __init__(self, open_card: Callable[[], Card]) -> None:
        super().__init__()
        self._open_card = open_card
        self.on_use: Callable[[], None] = lambda: None
        self.device_type = ""
        """Empty until the device is open."""
        self.insiders = {"torch", "pytest_amdgpu"}
        """The packages that get the truth, since they choose kernels by it."""
        self._calls: dict[tuple[object, ...], tuple[str, str]] = {}

    @cached_property
    def card(self) -> Card:
        """Opened on first need: importing a test only asks whether there is a GPU."""
        card = self._open_card()
        self.device_type = card.backend.device.type
        self.insiders.update(module.partition(".")[0] for module in card.backend.modules)
        return card

    @property
    def device(self) -> torch.device:
        return self.card.backend.device

    def is_insider(self, frame: FrameType) -> bool:
        return _package(frame) in self.insiders

    def translate(self, device: Any, call: str = '"cuda" as a device') -> Any:
        """Anything that does not name a CUDA device comes back as it is."""
        if device is DISGUISE:  # taken from a tensor, so the code would work without us
            return self.device
        if not names_cuda(device):
            return device
        if index := device if isinstance(device, int) else torch.device(device).index:
            raise NoEquivalent(f"A second card, cuda:{index},", "Run it on one card. --amd-device chooses which.")
        self.note(call)
        self.on_use()
        return self.device

    def note(self, call: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and (self.is_insider(frame) or _package(frame) in ("contextlib", "threading")):
            frame = frame.f_back
        if frame and (place := (call, frame.f_code, frame.f_lasti)) not in self._calls:
            self._calls[place] = call, _where(frame)

    def calls(self) -> dict[str, list[str]]:
        """Each with its places."""
        found: dict[str, dict[str, None]] = {}
        for call, where in list(self._calls.values()):
            found.setdefault(call, {})[where] = None
        return {call: list(places) for call, places in found.items()}

    def forget_calls(self) -> None:
        self._calls.clear()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """`make` is given the original. What this torch lacks is left out, and a class stays a class."""
        if not (original := getattr(owner, name, None)) or isinstance(original, type):
            return
        wrapper = wraps(original)(make(original))
        if not isinstance(owner, type):  # so that pickle and TorchScript know it for what it replaces
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
            if op := torch_private.find_script_builtin(original):
                torch_private.register_script_builtin(wrapper, op)
        self.set(owner, name, wrapper)

    def answer(self, owner: Any, name: str, replacement: Function, insiders_too: bool = False) -> None:
        """Replaces a function of a module, for the user's code and its libraries."""
        call = f"{owner.__name__}.{name}()"

        def make(original: Function) -> Function:
            def answer(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_dynamo_compiling():
                    if not insiders_too and self.is_insider(sys._getframe(1)):
                        return original(*args, **kwargs)
                    self.note(call)
                return replacement(*args, **kwargs)

            return answer

        self.wrap(owner, name, make)


def names_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _where(caller: FrameType) -> str:
    """A library's own calls are not the user's to change, so they go by its name."""
    return f"inside {_package(caller)}" if is_installed(caller.f_code.co_filename) else user_place()
