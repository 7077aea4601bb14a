"""How a task describes its work to the worker."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import PredictedFault
from pytest_amdgpu.matrix.outcomes import Outcome, general_cause

_DETAIL_LIMIT = 2000


@dataclass(frozen=True)
class Context:
    backend: Backend
    alive: Callable[[], None] = lambda: None
    """Long steps call this as they make progress."""
    planning: Callable[[str], None] = lambda family: None
    """Names the family that is being planned, in case trying its cases on the CPU kills the process."""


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


def raised(backend: Backend, error: BaseException) -> Outcome:
    """The outcome of a step in which the device raised."""
    text = backend.error_text(error)
    if isinstance(error, PredictedFault):
        return Outcome(status=error.status, cause=error.cause, detail=str(error))
    kind = backend.classify(error)
    if kind == "unsupported":  # torch follows this with a table of every backend's kernels
        text = text.partition(" This could be because")[0]
    return Outcome(
        status="unsupported" if kind == "unsupported" else "error",
        cause="Out of memory" if kind == "out_of_memory" else general_cause(text),
        detail=text[:_DETAIL_LIMIT].encode(errors="replace").decode(),
    )
