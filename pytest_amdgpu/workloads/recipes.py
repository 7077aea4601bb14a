"""What the tasks that run a workload share."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.worker.steps import Context, Step, Task

if TYPE_CHECKING:
    from pytest_amdgpu.workloads.workload import Workload


class WorkloadChoice(msgspec.Struct, frozen=True):
    name: str
    small: bool
    data_folder: str | None = None


class WorkloadTask(Task, frozen=True):
    choice: WorkloadChoice

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.workloads.workload import Unavailable, workload

        try:
            chosen = workload(self.choice.name, self.choice.small, self.choice.data_folder)
        except Unavailable as error:
            yield Step(partial(Outcome, status="not_applicable", detail=str(error)))
            return
        yield Step(partial(Outcome, status=None, notes=chosen.notes), advisory=True)
        yield from self.plan_on(context, chosen)

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        raise NotImplementedError
