"""The worker's side of comparing a named model with the CPU."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace

from pytest_amdgpu.checks.model_parity import Parity, compare_with_cpu
from pytest_amdgpu.checks.parity import check_each_op
from pytest_amdgpu.checks.parity_wording import parity_outcome
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.metrics import RaisingOp, WrongOp
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.tasks.fp16 import CPU, check_inference
from pytest_amdgpu.suites.workloads.tasks.steps import watched
from pytest_amdgpu.suites.workloads.workload import Unavailable, Workload

_OTHER_SIZES, _OTHER_SIZES_IN_HALF = (1, 7), (1,)
"""Libraries choose other kernels for a single sample, and an odd size fills no tile."""


def plan_comparison(context: Context, workload: Workload, dtype: str, backward: bool) -> Iterator[Step]:
    """Compares the model's own batch, and if that passes, batches of the sizes that an epoch may end with."""
    not_checked: list[str] = []
    failures: list[Outcome] = []

    def compare(chosen: Workload) -> Outcome:
        if dtype != "float32":
            return check_inference(context, chosen, getattr(torch, dtype))
        model, each_op = chosen.model().train(backward), partial(check_each_op, alive=context.alive)
        parity = compare_with_cpu(model, chosen.batch()[0], context.backend.device, backward, each_op)
        if not parity.outputs_compared:
            not_checked.append("The model draws random numbers, so its ops were compared, but not its outputs.")
        return _stopped(context, parity.error, parity) if parity.error else parity_outcome(parity)

    def with_own_batch() -> Outcome:
        if (outcome := watched(context, partial(compare, workload)).run()).status != "pass":
            failures.append(outcome)
        return outcome.with_metrics({"not_checked": list(not_checked)})

    def with_batch_of(size: int) -> Outcome:
        assert workload.resized
        untried = f"A batch of {size} was not checked in {'training' if backward else 'inference'}"
        try:
            outcome = watched(context, partial(compare, workload.resized(size, backward))).run()
        except Unavailable as error:
            note = f"{untried}: the model can't take it on the CPU either ({error})."
        else:
            if outcome.code != Cause.OUT_OF_MEMORY.code or size < workload.batch_size:
                detail = f"With a batch of {size}: {outcome.detail}"
                return outcome if outcome.status == "pass" else replace(outcome, detail=detail)
            note = f"{untried}: it does not fit in the device's memory."
        not_checked.append(note)
        return Outcome(status=None, notes=[note], metrics={"not_checked": list(not_checked)})

    yield Step(with_own_batch)
    for size in _OTHER_SIZES if dtype == "float32" else _OTHER_SIZES_IN_HALF:
        if size != workload.batch_size:
            yield Step(partial(with_batch_of, size), kind=f"batch of {size}", prepare=lambda: None if failures else "")


def _stopped(context: Context, error: Exception, parity: Parity) -> Outcome:
    """The outcome of a model that raised. The check of each op went on past it, and so knows every op that does."""
    raising = []
    for found in parity.ops.raising_ops:
        alone = raised(context.backend, found.error)
        place = WrongOp(op=found.op, module=found.module, phase=found.phase)
        line = alone.detail.strip().partition("\n")[0]
        raising.append(RaisingOp(**place, status=alone.status or "", cause=alone.cause, error=line))
    wrong = [WrongOp(op=found.op, module=found.module, phase=found.phase) for found in parity.ops.wrong_ops]
    return raised(context.backend, error).with_metrics({"raising_ops": raising, "wrong_ops": wrong})


def unless_the_cpu_fails_too(context: Context, workload: Workload, dtype: str, step: Step) -> Step:
    """Wraps a step in half precision, so that a model which works only in float32 is not held against the device."""

    def run() -> Outcome:
        try:
            outcome = step.run()
        except Exception as error:
            outcome = raised(context.backend, error)
        if outcome.code != Cause.RAISED.code:
            return outcome
        try:
            runner = Runner(workload, CPU, getattr(torch, dtype))
            runner.infer(runner.place(workload.batch()))
        except Exception as error:
            if "not implemented for" not in (line := str(error).partition("\n")[0]):  # a gap in the CPU's kernels
                why = f"The model does not run in {dtype} on the CPU either ({line:.200})."
                return Outcome(status="not_applicable", detail=why, metrics={"not_checked": [why]})
        return outcome

    return dataclasses.replace(step, run=run)
