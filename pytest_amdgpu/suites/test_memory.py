"""Whether memory grows from step to step, with fixed and with changing shapes."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.document import Phase
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload


class Growth(WorkloadTask, frozen=True):
    training: bool

    @property
    def trains(self) -> bool:
        return self.training

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import memory

        workload = workload if self.training else replace(workload, optimizer=None)
        # A named model may be large, and growth is given more steps as soon as it shows.
        return memory.plan_growth(context, workload, self.choice.small or bool(self.choice.named))


class LargestBatch(WorkloadTask, frozen=True):
    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import memory

        return memory.plan_largest_batch(context, workload)


def recipes(choices: Choices) -> Iterator[Recipe]:
    phases: dict[str, Phase] = {
        name: "training" if trained else "inference" for name, trained in choices.workloads.items()
    }
    for name, phase in phases.items():
        yield Recipe(name, "float32", phase, Growth(choices.workload(name), phase == "training"))
        if choices.models:
            yield Recipe(name, "float32", "inference", Growth(choices.workload(name), training=False))
    for name, phase in phases.items() if choices.max_batch and not choices.models else ():
        yield Recipe(f"{name}.max_batch", "float32", phase, LargestBatch(choices.workload(name)), spoils_worker=True)


def test_memory(cell: PlannedCell) -> None:
    device = cell.device()
    # Each new batch size starts a search of MIOpen's, whose naive kernel runs long enough to reset a Radeon.
    may_reset = isinstance(cell.recipe.task, LargestBatch) and device.detection.opened.info.is_rocm_radeon
    with device.supervisor.worker.with_variables({"MIOPEN_FIND_MODE": "FAST"}) if may_reset else nullcontext():
        measured = cell.measure()
    cell.report(measured)
