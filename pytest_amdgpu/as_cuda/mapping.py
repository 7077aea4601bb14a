"""The device that `cuda` stands for, and the calls in which it did.

Functions are replaced, and no torch function mode is used: a mode holds for one thread, slows every call, and turns
torch's fused layers off.
"""

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from types import FrameType
from typing import Any
from unittest import mock

import torch

from pytest_amdgpu.as_cuda.insiders import Insiders, package_of
from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.checks.callers import is_installed, user_place
from pytest_amdgpu.report.mapped_calls import IN_LIBRARY

Function = Callable[..., Any]
DISGUISE = torch.device("cuda", 0)
"""What the user's code is told that its tensors are on."""
ACCELERATOR = torch.device("cuda")
"""What it gets when it asks for the current accelerator."""
BY_NAME = '"cuda" as a device'

_DEVICE_PARAMETERS = ("device", "device_index", "peer_device")
_PASSING_CALLS_ON = ("contextlib", "threading", "typing_extensions", "warnings", "_py_warnings", "functools", "")
"""The last stands for generated code, which is in no module."""


class NoEquivalent(NotImplementedError):
    """The code needs CUDA itself."""

    def __init__(self, what: str, workaround: str = "") -> None:
        super().__init__(f"{what} has no equivalent on this backend.")
        self.what, self.workaround = what, workaround


@dataclass(frozen=True)
class Card:
    """The GPU that `cuda` is mapped to, with its backend."""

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
        self.obeys_visibility = False
        """Whether code that empties CUDA_VISIBLE_DEVICES, to stay on the CPU, is shown no GPU."""
        self.device_type = ""
        """Empty until the device is open."""
        self.disguised: set[torch.device] = set()
        """The real devices that are shown as `cuda`. The CPU never is, since its tensors can't be told apart."""
        self._insiders = Insiders()
        self.is_insider = self._insiders.include
        self._calls: dict[tuple[str, int, int], tuple[str, str]] = {}

    @cached_property
    def card(self) -> Card:
        """Opened on first need: importing a test only asks whether there is a GPU."""
        card = self._open_card()
        device = card.backend.device
        self.device_type = device.type
        self._insiders.admit(card.backend)
        if device.type != "cpu":
            self.disguised.update({device, torch.device(device.type), torch.device(device.type, device.index or 0)})
        return card

    @property
    def device(self) -> torch.device:
        return self.card.backend.device

    @property
    def is_hidden(self) -> bool:
        """Whether the code has hidden every GPU from itself."""
        return self.obeys_visibility and os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")

    def translate(self, device: Any, call: str = BY_NAME) -> Any:
        """The real device in place of a CUDA device. Anything else comes back as it is."""
        if device is DISGUISE and call is BY_NAME:  # as good as always taken from a tensor
            self.on_use()
            return self.device
        if not names_cuda(device):
            return device
        self.require_first(device)
        if call is not BY_NAME or not (device is ACCELERATOR or isinstance(device, int)):
            self.note(call)
        self.on_use()
        return self.device

    def require_first(self, device: Any) -> None:
        """Checks an argument that selects a GPU. As in `torch.cuda`, None and a negative index select none."""
        if isinstance(device, str | torch.device):
            device = torch.device(device)
            if device.type != "cuda":
                if device.type != self.device.type:
                    raise ValueError(f"Expected a cuda device, but got: {device}")
                return
            device = device.index
        if isinstance(device, int) and device > 0:
            require_one_rank(int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
            self.block(
                NoEquivalent(f"A second card, cuda:{device},", "Run it on one card. --amd-device chooses which.")
            )

    def block(self, error: NoEquivalent) -> None:
        """Raises the error, unless this is a prediction that notes it and carries on."""
        self.card.backend.block(error, error.what.rstrip(","), error.workaround)

    def note(self, call: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and (self.is_insider(frame) or package_of(frame) in _PASSING_CALLS_ON):
            frame = frame.f_back
        if frame and (place := (call, id(frame.f_code), frame.f_lasti)) not in self._calls:
            self._calls[place] = call, _where(frame, call)

    def calls(self) -> dict[str, list[str]]:
        """Each with its places."""
        found: dict[str, dict[str, None]] = {}
        for call, where in list(self._calls.values()):
            if where:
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
        """Replaces a function of a module, for the user's code and its libraries.

        Calls are bound to the real function's signature, and a device among the arguments is checked. `replacement`
        gets the first of the other arguments, as many as it takes.
        """

        def make(original: Function) -> Function:
            call = f"{owner.__name__}.{name}()" if owner.__name__.startswith("torch.cuda") or "gpu" in name else ""
            signature, wanted = _signature(original), len(_signature(replacement).parameters)
            needs_arguments = any(part.default is part.empty for part in signature.parameters.values())

            def answer(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_dynamo_compiling():
                    if not insiders_too and self.is_insider(sys._getframe(1)):
                        return original(*args, **kwargs)
                    if call:
                        self.note(call)
                elif not wanted:
                    return replacement()
                if not (args or kwargs or wanted or needs_arguments):
                    return replacement()
                (bound := signature.bind(*args, **kwargs)).apply_defaults()
                for parameter in _DEVICE_PARAMETERS:
                    self.require_first(bound.arguments.pop(parameter, None))
                return replacement(*list(bound.arguments.values())[:wanted])

            torch_private.never_compile(answer)  # compiled code asks for its stream through here
            return answer

        self.wrap(owner, name, make)


def names_cuda(device: Any) -> bool:
    """Whether a device argument means a CUDA device, as a bare index does too."""
    if isinstance(device, str):
        return device.startswith("cuda")
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def require_one_rank(ranks: int) -> None:
    """Raises ToolLimit for a program with several ranks, which would each need a device."""
    if ranks > 1:
        raise ToolLimit(
            f"The program runs {ranks} ranks, but `cuda` is mapped to one device, and each rank needs its own.",
            "Start one rank, as with `torchrun --nproc_per_node=1`.",
        )


def _signature(function: Function) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # the few that are written in C++ take no arguments
        return inspect.Signature()


def _where(caller: FrameType, call: str) -> str:
    """A library's own calls are not the user's to change, so they go by its name. Empty if it is not worth listing."""
    if is_installed(file := caller.f_code.co_filename):
        return f"{IN_LIBRARY}{package_of(caller)}"
    # Portable code gets the name from us, as in `autocast(x.device.type)`.
    return user_place() if '"cuda"' not in call or _spells_cuda(file) else ""


@cache
def _spells_cuda(file: str) -> bool:
    with suppress(SyntaxError):
        if source := "".join(linecache.getlines(file)):
            constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
            return any(isinstance(value, str) and value.startswith("cuda") for value in constants)
    return True
