"""What the parent asks of the worker."""

from collections.abc import Iterator

from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.process.steps import Context, Step, Task


class ReplayCalls(Task, frozen=True):
    """Makes and judges each call in a step of its own, so that a death or a hang is charged to that call."""

    calls: list[Call]
    seed: int = 0
    family: str = "calls"

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.checks.one_call import steps_for

        return steps_for(context, self.calls, self.seed, self.family)
