"""What the workload suites' tasks share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from pytest_amdgpu.checks.fallback import Fallbacks, watch_fallbacks
from pytest_amdgpu.checks.precision import without_tf32
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.worker.steps import Context, Step, raised
from pytest_amdgpu.workloads.definitions import Unavailable, workload

Task = Callable[..., Iterator[Step]]


def on_workload(plan: Task) -> Task:
    """Gives a task its workload in place of the name, and passes the workload's notes on to the cell."""

    @wraps(plan)
    def task(context: Context, name: str, small: bool, data: str | None, **parameters: Any) -> Iterator[Step]:
        try:
            chosen = workload(name, small, data)
        except Unavailable as error:
            yield Step(partial(Outcome, status="not_applicable", detail=str(error)))
            return
        yield Step(partial(Outcome, status=None, notes=chosen.notes), advisory=True)
        yield from plan(context, chosen, small=small, **parameters)

    return task


def watched(context: Context, run: Callable[[], Outcome], kind: str = "") -> Step:
    """A step whose numbers are judged: TF32 is off, and its placement is recorded."""

    def step() -> Outcome:
        found = Fallbacks()
        try:
            with ExitStack() as stack:
                stack.enter_context(without_tf32())
                stack.enter_context(watch_fallbacks(context.backend, found))
                outcome = run()
            outcome.placement = "device" if outcome.status in ("pass", "mismatch") else "unknown"
        except Exception as error:
            outcome = raised(context.backend, error)
        found.add_to(outcome)
        return outcome

    return Step(step, kind=kind)
