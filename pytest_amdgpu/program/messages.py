"""What goes to the child that runs a program, and what comes back."""

import sys
from typing import Literal

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.program.files.undo_log import FileChanges
from pytest_amdgpu.results.outcomes import Outcome

WRONG_OPS, OVERFLOW, FALLBACKS, LEAKS, MEMORY, SPEED, ENDING = SECTIONS = (
    *("wrong ops", "overflow", "fallbacks", "leaks", "memory", "speed", "ending"),
)
"""The families of a program's outcomes. Baselines hold them, so they never change."""
USUAL_STEPS = 100
REQUEST, SEEN = "request.json", "seen.json"

How = Literal["finished", "stopped", "interrupted", "refused", "needs cuda", "predicted", "raised", "died"]
"""`refused` is a stop before a change to a file whose original could not be kept."""
Culprit = Literal["device", "program"]


class Program(msgspec.Struct, frozen=True):
    target: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    steps: int | None = None
    """By default the usual number, and more while memory is growing."""

    @property
    def command(self) -> list[str]:
        return [sys.executable, *(["-m"] if self.is_module else []), self.target, *self.arguments]


class Request(msgspec.Struct, frozen=True):
    program: Program
    backend: str
    profile: str
    info: DeviceInfo
    maps_cuda: bool
    has_bfloat16: bool
    checks_ops: bool = True


class Ending(msgspec.Struct, frozen=True):
    how: How
    failure: Outcome | None = None
    culprit: Culprit | None = None
    """None without evidence."""


class Seen(msgspec.Struct):
    """All that is known so far. The child rewrites it as it goes, so that a death loses little."""

    used_device: bool = False
    steps: int = 0
    unit: str = "step"
    outcomes: list[Outcome] = []
    mapped_calls: dict[str, list[str]] = {}
    ending: Ending | None = None
    was_stopped: bool = False
    """By us, since it had run far enough."""
    ran_to_its_end: bool = False
    """A prediction does, past its blockers."""
    device: DeviceInfo | None = None
    """On ROCm and CUDA, what the program's own runtime says."""
    files: FileChanges = msgspec.field(default_factory=FileChanges)
    left_running: int = 0
