"""The worker's side of the throughput suite."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, TensorDataset

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.timing import Timing, time_steps
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import plausible
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.workload import Workload

_ROUNDS, _ROUND_SECONDS = {True: 5, False: 9}, {True: 0.04, False: 0.3}
"""By whether the run is quick."""


class _Subject:
    """A workload that is ready to be timed."""

    def __init__(self, workload: Workload, backend: Backend, dtype: torch.dtype, training: bool) -> None:
        self.backend = backend
        self.runner = Runner(workload, backend.device, dtype, autocast=training and dtype != torch.float32)
        self.batch = self.runner.place(workload.batch())
        self.step = partial(self.runner.train if training else self.runner.infer, self.batch)

    def time(self, context: Context, small: bool, rounds: int | None = None) -> Timing:
        return time_steps(self.backend, self.step, rounds or _ROUNDS[small], _ROUND_SECONDS[small], context.alive)


def plan_workload(context: Context, workload: Workload, dtype: str, training: bool, small: bool) -> Iterator[Step]:
    """Yields the step that times a workload's inference or training."""

    def run() -> Outcome:
        subject = _Subject(workload, context.backend, getattr(torch, dtype), training)
        timing = subject.time(context, small)
        metrics = _figures(timing, workload.batch_size)
        if training:
            metrics["phase_seconds"] = _phase_seconds(subject)
        cpu = Cpu()
        cpu.device = cpu.open(0)
        # Each ratio's two sides are measured together, since a machine's speed drifts.
        rival, name = (cpu, "cpu_speedup") if dtype == "float32" else (context.backend, "float16_speedup")
        reference = _Subject(workload, rival, torch.float32, training)
        reference_seconds = reference.time(context, small, rounds=2).median
        metrics.update(cast(Metrics, {name: reference_seconds / timing.median}))
        metrics["reference_samples_per_second"] = workload.batch_size / reference_seconds
        outcome = Outcome(status="pass", metrics=metrics)
        fresh = Runner(workload, context.backend.device, getattr(torch, dtype))
        batch = workload.batch(size=2)
        expected = Runner(workload, cpu.device).infer(batch)
        found = fresh.infer(fresh.place(batch))
        if found.is_floating_point() and (difference := compare(found, expected, plausible(found.dtype))).is_wrong:
            detail = f"The model's output {difference.words}, so its speed means nothing."
            return outcome.failed(Cause.WRONG_OUTPUT, detail)
        if timing.unfinished_share:
            return outcome.failed(Cause.SYNCHRONIZE_RETURNS_EARLY, timing.early_return)
        return outcome

    yield Step(run)


def plan_rounds(
    context: Context, workload: Workload, training: bool, small: bool, flag: tuple[str, ...]
) -> Iterator[Step]:
    """Yields the step that times only the rounds, in a worker of their own, with one of torch's flags perhaps set."""

    def run() -> Outcome:
        match flag:
            case ["cudnn.benchmark", value]:
                torch.backends.cudnn.benchmark = value == "1"
            case ["matmul_precision", value]:
                torch.set_float32_matmul_precision(value)
        timing = _Subject(workload, context.backend, torch.float32, training).time(context, small)
        return Outcome(status="pass", metrics={"round_seconds": timing.step_seconds})

    yield Step(run)


def _figures(timing: Timing, batch_size: int) -> Metrics:
    fast, _, slow = statistics.quantiles(timing.step_seconds, method="inclusive")
    return {
        "samples_per_second": batch_size / timing.median,
        "quartiles": [batch_size / slow, batch_size / fast],
        "batch_size": batch_size,
        "step_seconds": timing.median,
        "first_step_seconds": timing.first_step_seconds,
        "round_seconds": timing.step_seconds,
    }


def _phase_seconds(subject: _Subject) -> dict[str, float]:
    """Waiting after each phase stops them from overlapping, so these add up to more than a step."""
    times: dict[str, list[float]] = {"forward": [], "backward": [], "optimizer": []}

    def timed(phase: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = work()
        subject.backend.synchronize()
        times[phase].append(time.perf_counter() - start)
        return result

    for _ in range(3):
        loss = timed("forward", partial(subject.runner.forward, subject.batch))
        timed("backward", partial(subject.runner.backward, loss))
        timed("optimizer", subject.runner.update)
    return {phase: statistics.median(seconds) for phase, seconds in times.items()}


def plan_loaders(context: Context, workload: Workload, small: bool) -> Iterator[Step]:
    """Yields the step that times a DataLoader with and without workers and pinned memory."""

    def run() -> Outcome:
        metrics: Metrics = {}
        notes, loaders = [], {}
        for workers, pinned in itertools.product((0, 2), (False, True)):
            label = f"{workers} workers, pinned" if pinned else f"{workers} workers"
            try:
                timing = _time_loader(context, workload, small, workers, pinned)
            except Exception as error:
                if not pinned:
                    raise
                notes.append(f"Pinned memory is not available: {raised(context.backend, error).cause}")
                continue
            loaders[label] = workload.batch_size / timing.median
            metrics = metrics or _figures(timing, workload.batch_size)
        return Outcome(status="pass", notes=notes, metrics=metrics | {"loaders": loaders})

    yield Step(run)


def _time_loader(context: Context, workload: Workload, small: bool, workers: int, pinned: bool) -> Timing:
    device = context.backend.device
    dataset = TensorDataset(*workload.batch(size=16 * workload.batch_size))
    # A DataLoader that can't pin only warns.
    if pinned and not dataset.tensors[1].pin_memory().is_pinned():
        raise NotImplementedError("pin_memory() does not pin")
    endless = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=1 << 40)
    batches = iter(DataLoader(dataset, workload.batch_size, sampler=endless, num_workers=workers, pin_memory=pinned))
    runner = Runner(workload, device)

    def step() -> torch.Tensor:
        inputs, labels = next(batches)
        return runner.train((inputs.to(device, non_blocking=pinned), labels.to(device, non_blocking=pinned)))

    return time_steps(context.backend, step, _ROUNDS[small], _ROUND_SECONDS[small], context.alive)
