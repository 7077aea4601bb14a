"""Samples a second in training and inference, through pytest-benchmark."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.document import Phase
from pytest_amdgpu.suites.benchmarking import CLOCK, benchmarked
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload

_PHASES: tuple[Phase, ...] = ("training", "inference")


class TimeWorkload(WorkloadTask, frozen=True):
    dtype: str
    training: bool

    @property
    def trains(self) -> bool:
        return self.training

    @property
    def weights_dtype(self) -> str:
        return "float32" if self.training else self.dtype

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import throughput

        return throughput.plan_workload(context, workload, self.dtype, self.training, self.choice.small)


class TimeLoaders(WorkloadTask, frozen=True):
    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import throughput

        return throughput.plan_loaders(context, workload, self.choice.small)


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name, is_trained in choices.workloads.items():
        for dtype in ("float32", "float16"):
            for phase in _PHASES if is_trained else _PHASES[1:]:
                yield Recipe(name, dtype, phase, TimeWorkload(choices.workload(name), dtype, phase == "training"))
    if not choices.models:
        yield Recipe("dataloader", "float32", "training", TimeLoaders(choices.workload("cifar_cnn")))


@pytest.mark.benchmark(timer=CLOCK, group="amdgpu: one step")
def test_throughput(cell: PlannedCell, benchmark: Any) -> None:
    cell.report(benchmarked(cell, benchmark))
