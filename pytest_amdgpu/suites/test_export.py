"""TorchScript, ONNX Runtime, and the features that a backend may lack."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask
from pytest_amdgpu.suites.workloads.table import WORKLOADS

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload

_CAPABILITIES = ("torch.compile", "torch.distributed", "pinned_memory", "checkpoint")


class TorchScript(WorkloadTask, frozen=True):
    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import export

        return export.plan_torchscript(context, workload)


class Onnx(WorkloadTask, frozen=True):
    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import export

        return export.plan_onnx(context, workload)


class Capability(Task, frozen=True):
    name: str
    small: bool

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import capabilities

        return capabilities.plan(context, self.name, self.small)


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name in WORKLOADS:
        yield Recipe(f"{name}.torchscript", "float32", "inference", TorchScript(choices.workload(name)))
        yield Recipe(f"{name}.onnx", "float32", "inference", Onnx(choices.workload(name)))
    for name in _CAPABILITIES:
        yield Recipe(name, "float32", "forward", Capability(name, choices.small), spoils_worker=True)


def test_export(cell: PlannedCell) -> None:
    cell.report(cell.measure())
