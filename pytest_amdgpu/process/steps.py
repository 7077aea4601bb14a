"""How a task describes its work to the worker."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import PredictedFault
from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure, general_cause
from pytest_amdgpu.results.secrets import masked

_DETAIL_LIMIT = 2000

Announce = Callable[[str, str], None]
"""Names the family that is being planned, and any case that is tried on the CPU, which may kill the process."""


def unannounced(family: str, case: str) -> None:
    """Ignores an announcement of planning, where no parent is listening."""


@dataclass(frozen=True)
class Context:
    """What a task is given in the worker: the open backend, and ways to report progress."""

    backend: Backend
    alive: Callable[[], None] = lambda: None
    """Long steps call this as they make progress."""
    planning: Announce = unannounced


@dataclass(frozen=True)
class Step:
    """The unit that a crash or a hang is charged to. A task must plan the same steps every time."""

    run: Callable[[], Outcome]
    family: str = ""
    kind: str = ""
    prepare: Callable[[], str | None] = lambda: ""
    """Does the host's share of the work. Returns the step's label, or None if the step does not apply."""
    advisory: bool = False
    """It only gathers facts, so a death in it is no verdict."""
    conditions: Callable[[], list[str]] = list
    script: Callable[[], str] = str
    """A program that repeats the step, for when the process does not live to write one."""
    prepares_briefly: bool = False
    """If the host takes more than seconds, it is stuck."""


class Task(msgspec.Struct, frozen=True):
    """Work for the worker, as data. The parent makes it, so a subclass imports torch only within `plan`."""

    reuses_memory: ClassVar[bool] = False
    """Whether it makes and frees large tensors so often that the worker should keep their memory."""

    def plan(self, context: Context) -> Iterator[Step]:
        """Every job ends with a check of the device, so a task with no steps is just that check."""
        yield from ()


def raised(backend: Backend, error: BaseException) -> Outcome:
    """The outcome of a step in which the device raised."""
    text = encodable(backend.error_text(error))
    if isinstance(error, PredictedFault):
        return failure(Cause.PREDICTED, str(error), error.status, error.cause)
    kind = backend.classify(error)
    if kind == "unsupported":  # torch follows this with a table of every backend's kernels
        text = text.partition(" This could be because")[0]
    detail = masked(text)[:_DETAIL_LIMIT]
    if fault := gpu_faults.fault_in(text):
        return failure(fault, detail, "error")
    if kind == "out_of_memory":
        return failure(Cause.OUT_OF_MEMORY, detail, "error")
    if kind == "unsupported":
        return failure(Cause.UNSUPPORTED, detail, "unsupported", general_cause(text))
    return failure(Cause.RAISED, detail, "error", general_cause(text))
