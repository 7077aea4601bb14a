"""What goes to the child that runs a program, and what comes back."""

from typing import Literal

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.matrix.outcomes import Outcome

WRONG_OPS, OVERFLOW, FALLBACKS, LEAKS, MEMORY, SPEED, ENDING = SECTIONS = (
    *("wrong ops", "overflow", "fallbacks", "leaks", "memory", "speed", "ending"),
)
"""The families of a program's outcomes. Baselines hold them, so they never change."""
USUAL_STEPS = 100


class Program(msgspec.Struct, frozen=True):
    target: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    steps: int | None = None
    """By default the usual number, and more while memory is growing."""


class Attempt(msgspec.Struct, frozen=True):
    program: Program
    backend: str
    profile: str
    info: DeviceInfo
    maps_cuda: bool
    has_bfloat16: bool
    checks_ops: bool = True
    carries_on: bool = False
    """For a prediction: blockers are noted and not raised."""


class Ending(msgspec.Struct, frozen=True):
    how: Literal["finished", "stopped", "needs cuda", "predicted", "raised", "died"]
    """The last two may be a bug of the program's own."""
    failure: Outcome | None = None
    signature: str = ""
    """Equal for one failure on two devices."""
    is_own_bug: bool = False


class Seen(msgspec.Struct):
    """All that is known so far. The child rewrites it as it goes, so that a death loses little."""

    used_device: bool = False
    steps: int = 0
    unit: str = "step"
    was_checking: bool = False
    outcomes: list[Outcome] = []
    mapped_calls: dict[str, list[str]] = {}
    ending: Ending | None = None
