"""The tasks that only named models have."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.outcomes import Outcome, deciding_case
from pytest_amdgpu.suites.protocol import Choices
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload


class Load(WorkloadTask, frozen=True):
    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        yield Step(partial(Outcome, status="pass"))


class MatchCpu(WorkloadTask, frozen=True):
    """Compares a model with the CPU, at several batch sizes.

    Training in step with a twin, as for the curated workloads, would need a model with no dropout, and data to learn.
    """

    dtype: str
    backward: bool = False

    @property
    def trains(self) -> bool:
        return self.backward

    @property
    def weights_dtype(self) -> str:
        return self.dtype

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import named

        return named.plan_comparison(context, workload, self.dtype, self.backward)


def require_models(device: Device, choices: Choices) -> None:
    """Loads each model before any is tested, and raises SetupError if one fails.

    A typing mistake in the last name then does not wait for the other models' tests.
    """
    for model in choices.models:
        outcome = deciding_case(device.supervisor.run(Load(choices.workload(model.label)), confirm=False).outcomes)
        if outcome is None or outcome.status != "pass":
            raise SetupError(outcome.detail if outcome else f"{model.label} does not load.")
