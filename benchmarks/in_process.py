"""Runs ops cells on the simulated device in this process, where a fault can be changed without a restart."""

from collections.abc import Iterator, Sequence

from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.ops import tasks
from pytest_amdgpu.ops.depth import FAMILIES
from pytest_amdgpu.ops.suite import PARTNERS
from pytest_amdgpu.worker.steps import Context

_backend = Simulated()
_backend.device = _backend.open(0)
CONTEXT = Context(_backend)


def parameters(name: str, dtype: str, backward: bool, families: Sequence[str] = FAMILIES) -> dict[str, object]:
    return {
        "name": name,
        "dtype": dtype,
        "backward": backward,
        "depth": "standard",
        "families": families,
        "partners": PARTNERS,
    }


def outcomes(cell: dict[str, object]) -> Iterator[Outcome]:
    for index, step in enumerate(tasks.plan_cell(CONTEXT, **cell)):
        if not step.advisory and step.prepare() is not None:
            outcome = step.run()
            outcome.index, outcome.family, outcome.kind = index, step.family, step.kind
            yield outcome


def first_failure(cell: dict[str, object]) -> Outcome | None:
    return next((outcome for outcome in outcomes(cell) if outcome.status in ("mismatch", "error")), None)
