"""Half precision in ops and models, and training in step with a CPU twin."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.suites.named_models import MatchCpu
from pytest_amdgpu.suites.protocol import Choices, PlannedCell, Recipe
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask
from pytest_amdgpu.suites.workloads.table import WORKLOADS

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload

HALF_PROBES = (
    *(f"accumulate.{op}" for op in ("sum", "mean", "matmul", "bmm", "linear", "conv2d", "avg_pool", "softmax")),
    *(f"overflow.{op}" for op in ("mean", "vector_norm", "std", "to_infinity")),
    *("large_logits.softmax", "large_logits.log_softmax"),
    *("masked.attention", "masked.causal_softmax", "masked.inpainting"),
    *("norm.layer_norm", "norm.group_norm", "norm.batch_norm", "image.decode", "denormals", "autocast"),
)
_HALVES = ("float16", "bfloat16")


class Probe(Task, frozen=True):
    name: str
    dtype: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import fp16

        return fp16.plan_probe(context, self.name, self.dtype)


class Infer(WorkloadTask, frozen=True):
    dtype: str
    autocast: bool

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import fp16

        return fp16.plan_inference(context, workload, self.dtype, self.autocast)


class Train(WorkloadTask, frozen=True):
    dtype: str

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import fp16

        return fp16.plan_training(context, workload, self.dtype, self.choice.small)


def recipes(choices: Choices) -> Iterator[Recipe]:
    return _of_named_models(choices) if choices.models else _curated(choices)


def _of_named_models(choices: Choices) -> Iterator[Recipe]:
    for name in choices.workloads:
        choice = choices.workload(name)
        yield Recipe(name, "float32", "inference", MatchCpu(choice, "float32"))
        yield Recipe(name, "float32", "training", MatchCpu(choice, "float32", backward=True))
        for dtype in _HALVES:
            yield Recipe(name, dtype, "inference", MatchCpu(choice, dtype))


def _curated(choices: Choices) -> Iterator[Recipe]:
    for dtype in _HALVES:
        for name in (*HALF_PROBES, "grad_scaler") if dtype == "float16" else HALF_PROBES:
            yield Recipe(name, dtype, "forward", Probe(name, dtype))
    for name, row in WORKLOADS.items():
        choice = choices.workload(name)
        if row.is_trained:
            yield Recipe(name, "float32", "training", Train(choice, "float32"))
        for dtype in _HALVES:
            yield Recipe(name, dtype, "inference", Infer(choice, dtype, autocast=False))
            if row.is_trained:
                yield Recipe(f"{name}.autocast", dtype, "training", Train(choice, dtype))
            else:
                yield Recipe(f"{name}.autocast", dtype, "inference", Infer(choice, dtype, autocast=True))


def test_fp16(cell: PlannedCell) -> None:
    cell.report(cell.measure())
