"""The memory suite: growth from step to step, and the largest batch that fits."""

import gc
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import cast

import psutil
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.callers import line_within
from pytest_amdgpu.checks.leaks import measure_growth
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.workload import Workload

_SHRINKS = {"fixed shapes": (0,), "changing shapes": (0, 3, 1, 2)}
# Past 4 GiB in one tensor DirectML's sizes wrap round, and hidden layers are many times larger than the input.
_LARGEST_INPUT_BYTES = 256 << 20


def plan_growth(context: Context, workload: Workload, small: bool) -> Iterator[Step]:
    """Yields the steps that look for a leak, with fixed shapes and, where they can change, varying ones."""
    import torch._dynamo  # noqa: F401 (optimizers import it, and it should be frozen with the rest)

    gc.freeze()  # each sample walks every object that is not
    for kind in ["fixed shapes"] if workload.has_fixed_shapes else _SHRINKS:
        yield Step(partial(_growth, context, workload, small, kind), kind=kind)


def _growth(context: Context, workload: Workload, small: bool, kind: str) -> Outcome:
    backend = context.backend
    gc.collect()
    backend.reset_peak_memory()
    runner = Runner(workload, backend.device)
    batches = itertools.cycle([workload.batch(shrink=shrink) for shrink in _SHRINKS[kind]])

    def step() -> None:
        context.alive()
        (runner.train if runner.optimizer else runner.infer)(runner.place(next(batches)))

    warmup, steps = (4, 16) if small else (20, 80)
    locate = partial(line_within, Path(__file__).parents[1])
    growth = measure_growth(backend, step, warmup, steps, len(_SHRINKS[kind]), locate)
    outcome = growth.outcome()
    samples = {"steps": growth.steps, "bytes": growth.bytes, "growth_per_step": growth.growth_per_step}
    outcome = outcome.with_metrics(cast(Metrics, {kind: samples}))
    notes = [f"With {kind}, {note}" for note in outcome.notes]
    if growth.bytes["device"] is None:
        notes.append("Device memory is not measurable: the backend has no working counter.")
    if kind == "fixed shapes":
        peak = backend.peak_memory() or max(growth.bytes["device"] or [0]) or None
        outcome = outcome.with_metrics({"peak_bytes": peak, "emptied_bytes": _emptied(backend)})
    return replace(outcome, detail=f"With {kind}: {outcome.detail}" if growth.leaking else "", notes=notes)


def _emptied(backend: Backend) -> int | None:
    before = backend.memory_reserved()
    backend.empty_cache()
    after = backend.memory_reserved()
    return None if before is None or after is None else before - after


def plan_largest_batch(context: Context, workload: Workload) -> Iterator[Step]:
    """Yields the step that searches for the largest batch that fits in the device's memory."""
    yield Step(partial(_largest_batch, context, workload))


def _largest_batch(context: Context, workload: Workload) -> Outcome:
    """Doubles the batch until it does not fit, then bisects to within a sixteenth."""
    runner = Runner(workload, context.backend.device)
    sample_bytes = workload.batch(size=1)[0].nbytes
    fits, too_large, limit = 0, 0, ""
    at_start = _peak_host_bytes()
    while not too_large or too_large - fits > max(fits // 16, 1):
        context.alive()
        size = (fits + too_large) // 2 if too_large else max(2 * fits, 2)
        if not too_large and size * sample_bytes > _LARGEST_INPUT_BYTES:
            limit = "the largest input that is tried; more may fit"
            break
        if not too_large and 4 * (_peak_host_bytes() - at_start) > psutil.virtual_memory().available:
            limit = "host memory, which this device shares and which is not exhausted on purpose; more may fit"
            break
        try:
            (runner.train if runner.optimizer else runner.infer)(runner.place(workload.batch(size=size)))
            context.backend.synchronize()
            fits = size
        except Exception as error:
            kind = context.backend.classify(error)
            if kind == "out_of_memory":
                limit = "the device's memory"
            elif kind != "device_lost" and fits >= workload.batch_size:
                # Healthy GPUs refuse some huge tensors before memory runs out, as where indices have 32 bits.
                limit = f"an error at {size:,}: {raised(context.backend, error).cause}"
            else:
                raise
            too_large = size
        gc.collect()
        context.backend.empty_cache()
    detail = f"The largest batch that fits is {fits:,}, limited by {limit}."
    return Outcome(status="pass", detail=detail, metrics={"largest_batch": fits, "limited_by": limit})


def _peak_host_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
