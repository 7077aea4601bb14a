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
    """As `amd.assert_matches_cpu`. Training in step with a twin needs a model with no dropout, and data to learn."""

    backward: bool

    @property
    def trains(self) -> bool:
        return self.backward

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.checks.model_parity import compare_with_cpu
        from pytest_amdgpu.checks.parity import check_each_op
        from pytest_amdgpu.checks.parity_wording import parity_outcome
        from pytest_amdgpu.suites.workloads.tasks.steps import watched

        def run() -> Outcome:
            model, each_op = workload.model().train(self.backward), partial(check_each_op, alive=context.alive)
            device = context.backend.device
            return parity_outcome(compare_with_cpu(model, workload.batch()[0], device, self.backward, each_op))

        yield watched(context, run)


def require_models(device: Device, choices: Choices) -> None:
    """Raises SetupError unless each loads, so that a typing mistake in the last does not wait for the others."""
    for model in choices.models:
        outcome = deciding_case(device.supervisor.run(Load(choices.workload(model.label)), confirm=False).outcomes)
        if outcome is None or outcome.status != "pass":
            raise SetupError(outcome.detail if outcome else f"{model.label} does not load.")
