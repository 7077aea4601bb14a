"""Runs ops cells on the simulated device in this process, where a fault can be changed without a restart."""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops import tasks
from pytest_amdgpu.suites.ops.cell import OpCell

_backend = Simulated()
_backend.device = _backend.open(0)
CONTEXT = Context(_backend)


def outcomes(cell: OpCell) -> Iterator[Outcome]:
    for index, step in enumerate(tasks.plan_cell(CONTEXT, cell)):
        if not step.advisory and step.prepare() is not None:
            yield replace(step.run(), index=index, family=step.family, kind=step.kind)


def reached(cell: OpCell) -> list[Outcome]:
    """Only what the cell's tracing steps give."""
    return [step.run() for step in tasks.plan_cell(CONTEXT, cell) if step.advisory and step.prepare() is not None]


def first_failure(cell: OpCell) -> Outcome | None:
    return next((outcome for outcome in outcomes(cell) if outcome.status in ("mismatch", "error")), None)
