"""What the tasks that run a workload share."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.named.names import NamedModel

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload


class WorkloadChoice(msgspec.Struct, frozen=True):
    """Tells a worker which workload to build, and at which size."""

    name: str
    small: bool
    data_folder: str | None = None
    named: NamedModel | None = None


class WorkloadTask(Task, frozen=True):
    """The base of the tasks that build a workload in the worker, and then plan steps on it."""

    choice: WorkloadChoice

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.named.defining import named_workload
        from pytest_amdgpu.suites.workloads.workload import Unavailable, workload

        try:
            if self.choice.named:
                chosen = named_workload(self.choice.named, context.alive)
            else:
                chosen = workload(self.choice.name, self.choice.small, self.choice.data_folder)
        except Unavailable as error:
            yield Step(partial(Outcome, status="not_applicable", detail=str(error)))
            return
        about: Metrics = {"about_the_model": chosen.notes} if self.choice.named else {}
        yield Step(partial(Outcome, status=None, notes=chosen.notes, metrics=about), advisory=True)
        if self.trains and not chosen.optimizer:
            yield Step(
                partial(Outcome, status="not_applicable", detail="This model can't be trained from its inputs alone.")
            )
        elif self.choice.named and self.weights_dtype != "float32":
            from pytest_amdgpu.suites.workloads.tasks.named import unless_the_cpu_fails_too

            for step in self.plan_on(context, chosen):
                yield unless_the_cpu_fails_too(context, chosen, self.weights_dtype, step)
        else:
            yield from self.plan_on(context, chosen)

    @property
    def trains(self) -> bool:
        return False

    @property
    def weights_dtype(self) -> str:
        """The dtype that the model is converted to. Under autocast it stays in float32."""
        return "float32"

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        raise NotImplementedError
