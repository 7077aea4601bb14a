"""The parent's side of the throughput suite: pytest-benchmark, and the variants."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.process.supervisor import Supervisor
from pytest_amdgpu.process.worker import Worker
from pytest_amdgpu.results.document import Cell, CellKey
from pytest_amdgpu.results.outcomes import deciding_case
from pytest_amdgpu.results.speeds import compare_speeds
from pytest_amdgpu.suites.protocol import Choices, PlannedCell
from pytest_amdgpu.suites.workloads.recipes import WorkloadTask

if TYPE_CHECKING:
    from pytest_amdgpu.suites.workloads.workload import Workload

TORCH_VARIANTS = {"cudnn.benchmark": ("0", "1"), "matmul_precision": ("highest", "high", "medium")}
_NO_TIMING = (
    "Timing is disabled, as it is with --benchmark-disable, and under xdist with another --dist than load or with "
    "pytest-benchmark's own options. Leave those out, or use -n0."
)
_FRESH_WORKERS = 2


class WorkerClock:
    """pytest-benchmark's timer. It shows the times that the worker took, so the pipe's delay is not in them."""

    def __init__(self) -> None:
        self.now = 0.0

    def __call__(self) -> float:
        return self.now

    def __repr__(self) -> str:
        return "the worker's perf_counter"


CLOCK = WorkerClock()


class TimeRounds(WorkloadTask, frozen=True):
    training: bool
    flag: tuple[str, ...]

    def plan_on(self, context: Context, workload: "Workload") -> Iterator[Step]:
        from pytest_amdgpu.suites.workloads.tasks import throughput

        return throughput.plan_rounds(context, workload, self.training, self.choice.small, self.flag)


def benchmarked(planned: PlannedCell, benchmark: Any) -> Cell:
    """Measures a throughput cell through pytest-benchmark, and then under each variant."""
    key, device, choices = planned.key, planned.device(), planned.choices
    benchmark.skipped = True  # or it warns, besides, about a cell that gives no figures
    if device.detection.opened.info.evidence == "predicted":
        return key.cell("not_applicable", detail="A prediction has no throughput.")
    if benchmark.disabled and (planned.needs_pytest_benchmark or not planned.is_timed_alone):
        return key.cell("not_run", detail=_NO_TIMING)
    cell = planned.measure()
    rounds = cell.metrics.get("round_seconds")
    if not rounds:
        return cell
    benchmark.skipped = False
    remaining = iter(rounds)
    benchmark.pedantic(lambda: setattr(CLOCK, "now", CLOCK.now + next(remaining, 0.0)), rounds=len(rounds))
    benchmark.extra_info.update(cell.metrics, device=device.detection.opened.info.name)
    if choices.variants and key.dtype == "float32" and key.name in choices.workloads and cell.status == "pass":
        resets, variants = device.supervisor.resets, {}
        for name, value in choices.variants:
            if device.supervisor.resets == resets:
                variants[f"{name}={value}"] = _try(key, device, choices, name, value)
            else:
                variants[f"{name}={value}"] = {"speedup": None, "verdict": "not tried: another variant reset the GPU"}
        cell = msgspec.structs.replace(cell, metrics={**cell.metrics, "variants": variants})
    return cell


def _try(key: CellKey, device: Device, choices: Choices, name: str, value: str) -> dict[str, Any]:
    """Alternates fresh workers with and without the setting, since processes differ more than rounds do."""
    device.supervisor.worker.discard()
    is_flag = name in TORCH_VARIANTS
    times: dict[bool, list[float]] = {False: [], True: []}
    for changed in (False, True) * _FRESH_WORKERS:
        flag = (name, value) if changed and is_flag else ()
        variables = {name: value} if changed and not is_flag else {}
        task = TimeRounds(choices.workload(key.name), key.phase == "training", flag)
        supervisor = Supervisor(Worker(device.detection.request, device.supervisor.worker.timeout, variables=variables))
        try:
            outcome = deciding_case(supervisor.run(task).outcomes)
        finally:
            supervisor.worker.close()
        device.supervisor.resets += supervisor.resets
        if outcome is None or outcome.status != "pass":
            reason = outcome.detail.splitlines()[-1] if outcome and outcome.detail else "no result"
            return {"speedup": None, "verdict": f"fails: {reason}"}
        times[changed] += outcome.metrics["round_seconds"]
    speedup, verdict = compare_speeds(times[False], times[True])
    return {"speedup": speedup, "verdict": verdict}
