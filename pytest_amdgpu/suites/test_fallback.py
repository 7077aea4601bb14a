"""Which aten ops of each workload and optimizer run on the CPU, by phase."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.document import Phase
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload

_PHASES: tuple[Phase, ...] = ("forward", "backward", "optimizer", "inference")
_WITH_FOREACH = ("foreach", "for_loop")
_WITH_FUSED = (*_WITH_FOREACH, "fused")
OPTIMIZERS: dict[str, tuple[str, ...]] = {
    "ASGD": _WITH_FOREACH,
    "Adadelta": _WITH_FOREACH,
    "Adafactor": _WITH_FOREACH,
    "Adagrad": _WITH_FUSED,
    "Adam": _WITH_FUSED,
    "AdamW": _WITH_FUSED,
    "Adamax": _WITH_FOREACH,
    "LBFGS": (),
    "Muon": (),
    "NAdam": _WITH_FOREACH,
    "RAdam": _WITH_FOREACH,
    "RMSprop": _WITH_FOREACH,
    "Rprop": _WITH_FOREACH,
    "SGD": _WITH_FUSED,
    "SparseAdam": (),
}
"""Each with the paths that it has beside its default one."""


class WatchPhase(WorkloadTask, frozen=True):
    phase: Phase

    @property
    def trains(self) -> bool:
        return self.phase != "inference"

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import fallback

        return fallback.plan_workload(context, workload, self.phase)


class WatchOptimizer(Task, frozen=True):
    name: str
    path: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import fallback

        return fallback.plan_optimizer(context, self.name, self.path)


def recipes(choices: Choices) -> Iterator[Recipe]:
    for name, is_trained in choices.workloads.items():
        for phase in _PHASES if is_trained else _PHASES[-1:]:
            yield Recipe(name, "float32", phase, WatchPhase(choices.workload(name), phase))
    for name, paths in () if choices.models else OPTIMIZERS.items():
        for path in ("", *paths):
            yield Recipe(f"optim.{name}.{path}".rstrip("."), "float32", "optimizer", WatchOptimizer(name, path))


def test_fallback(cell: PlannedCell) -> None:
    cell.report(cell.measure())
