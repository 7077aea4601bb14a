"""What goes to the processes of a program, and what comes back."""

from pathlib import Path
from typing import Literal

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.results.outcomes import Outcome

WRONG_OPS, COMPILED, ERRORS, OVERFLOW, LOSS, FALLBACKS, LEAKS, MEMORY, SPEED, ENDING = SECTIONS = (
    *("wrong ops", "compiled", "errors", "overflow", "loss", "fallbacks", "leaks", "memory", "speed", "ending"),
)
"""The families of a program's outcomes. Baselines hold them, so they never change."""
CALL, BACKWARD, UPDATE = UNITS = ("model call", "gradient step", "optimizer step")
"""What steps are counted in. The later ones outrank the earlier."""
TRAINING, EVALUATION = PHASES = ("training", "evaluation")
REQUEST = "request.json"
FAILURES = "failures"
RECORDED = "recorded"
"""Under `record` this folder exists, and each process lists its calls there."""

How = Literal["finished", "stopped", "interrupted", "refused", "needs cuda", "predicted", "raised", "died"]
"""`refused` is a stop before a change to a file whose original could not be kept."""
Culprit = Literal["device", "program", "tool"]


class Program(msgspec.Struct, frozen=True):
    """The user's program: the command that starts it, and how far to run it."""

    name: str
    """Its name in reports and baselines."""
    command: tuple[str, ...]
    script: str = ""
    """The file of the user's that it starts with, if there is one."""
    steps: int | None = None
    """By default, it runs until it ends or has made no new call for a while."""
    runs_again: bool = False
    """Then it leaves its folder as it found it, so that no result is written twice and no cache hides a failure."""
    fakes_values: bool = False
    """It is recorded without computing its large calls, so what it writes is worthless."""


class Request(msgspec.Struct, frozen=True):
    """Tells each of the program's processes which device to use and what to check."""

    program: Program
    backend: str
    profile: str
    info: DeviceInfo
    device: str
    has_bfloat16: bool
    workarounds: str = ""
    """Those to apply, as JSON."""
    collects_failures: bool = False
    """For `fix`: the program carries on past each failing call, which is saved in the folder FAILURES."""

    @property
    def maps_cuda(self) -> bool:
        return not self.device.startswith("cuda")

    @property
    def is_prediction(self) -> bool:
        return self.info.evidence == "predicted"

    @property
    def checks_values(self) -> bool:
        return not self.is_prediction and not self.info.computes_nothing


class Ending(msgspec.Struct, frozen=True):
    """How a program's run came to an end, and whose failure that was, if it failed."""

    how: How
    failure: Outcome | None = None
    culprit: Culprit | None = None
    """None without evidence."""


class Coverage(msgspec.Struct, frozen=True):
    """How much work was seen, and how much of it was checked. Those of several processes are added, field by field."""

    calls: int = 0
    """On the device, with repeats."""
    host_calls: int = 0
    distinct: int = 0
    checked: int = 0
    """The distinct calls that were compared with the CPU. Views compute nothing, so they are not among them."""
    similar: int = 0
    """The distinct calls that stand for others of similar sizes."""
    unchecked: list[tuple[str, str, int]] = []
    """Each op, with the reason and the number of distinct calls."""
    compiled_calls: int = 0
    compared_graphs: int = 0
    passes: int = 0
    """Models' calls, backward passes and optimizers' steps, wherever they ran."""
    news: int = 0
    """It rises with each new call, model or finding."""
    phases: list[str] = []
    models: list[str] = []
    host_models: list[str] = []
    """Those that ran on the CPU."""
    host_backwards: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(*(a + b for a, b in zip(*map(msgspec.structs.astuple, (self, other)), strict=True)))


class Seen(msgspec.Struct, frozen=True):
    """All that one process knows so far. It rewrites this as it goes, so that a death loses little."""

    pid: int
    is_first: bool
    """Whether no other Python process of the program has started it."""
    used_device: bool = False
    steps: int = 0
    unit: str = CALL
    coverage: Coverage = Coverage()
    outcomes: list[Outcome] = []
    fallbacks: list[tuple[str, str, int]] = []
    """Each op, with its line and its number of calls."""
    mapped_calls: dict[str, list[str]] = {}
    ending: Ending | None = None
    """A prediction has one from its first blocker on, though it carries on."""
    has_ended: bool = False
    memory_is_growing: bool = False
    is_distributed: bool = False
    device: DeviceInfo | None = None
    """On ROCm and CUDA, what the program's own runtime says."""


def seen_file(folder: Path, pid: int | str) -> Path:
    """Returns the file in which one process saves what it has seen."""
    return folder / f"seen-{pid}.json"


def stack_file(folder: Path, pid: int) -> Path:
    """Where a process leaves its stack as it crashes."""
    return folder / f"stack-{pid}.txt"
