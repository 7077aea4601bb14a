"""The fp16 suite: half precision in single ops, in `.half()` models, and in training."""

import math
import statistics
from collections.abc import Iterator
from functools import partial

import torch

from pytest_amdgpu.checks.half_precision import ModelRun, check_half
from pytest_amdgpu.checks.parity import check_each_op, with_op_findings
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import one_op
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.workloads.lockstep import Divergence, Twins
from pytest_amdgpu.suites.workloads.runner import Runner, strict_autocast
from pytest_amdgpu.suites.workloads.tasks.half_probes import PROBES
from pytest_amdgpu.suites.workloads.tasks.steps import watched
from pytest_amdgpu.suites.workloads.workload import Workload

CPU = torch.device("cpu")
_BATCHES = 2


def plan_probe(context: Context, name: str, dtype: str) -> Iterator[Step]:
    """Yields the step that checks one property of half precision, such as denormals or autocast."""
    special = {"denormals": _denormals, "autocast": _autocast, "grad_scaler": _grad_scaler}
    run = special.get(name) or partial(_probe, name)
    yield watched(context, partial(run, context.backend.device, getattr(torch, dtype)))


def _probe(name: str, device: torch.device, dtype: torch.dtype) -> Outcome:
    probe = PROBES[name]
    inputs = probe.data(dtype)
    expected = probe.function(*(x.double() for x in inputs))
    actual = probe.function(*(x.to(device) for x in inputs)).cpu()
    policy = one_op(expected.to(dtype))
    difference = compare(actual, expected, policy)
    outcome = Outcome(status="pass", metrics={"error": difference.error})
    if not difference.is_wrong:
        return outcome
    flat = " It is constant." if actual.numel() > 1 and actual.min() == actual.max() else ""
    in_float32 = probe.function(*(x.float().to(device) for x in inputs)).cpu().to(dtype)
    half_only = not compare(in_float32, expected, policy).is_wrong or name == "overflow.to_infinity"
    cause = probe.cause if half_only else Cause.WRONG_IN_FLOAT32_TOO
    return outcome.failed(
        cause,
        f"{cause.value}: the {actual.dtype} result of {name} {difference.words}. "
        f"Its first value is {actual.flatten()[0]:.6g}, and should be {expected.flatten()[0]:.6g}.{flat}",
    )


def _denormals(device: torch.device, dtype: torch.dtype) -> Outcome:
    """MI200's matrix units flush them by design, so this is a property and never a failure."""
    small = torch.full((16, 16), torch.finfo(dtype).tiny / 4, dtype=dtype).to(device)
    identity = torch.eye(16, dtype=dtype).to(device)
    results = {"copy": small, "elementwise": small * (identity + 1), "matmul": small @ identity}
    flushes = {name: not result.cpu().view(torch.int16).any() for name, result in results.items()}
    where = ", ".join(name for name, flushed in flushes.items() if flushed)
    detail = f"Denormals become zero in: {where}." if where else "Denormals are kept."
    return Outcome(status="pass", detail=detail, metrics={"flushes": flushes})


def _autocast(device: torch.device, dtype: torch.dtype) -> Outcome:
    x = torch.ones(4, 4).to(device)
    with strict_autocast(device, dtype):
        product = x @ x
        loss = torch.nn.functional.mse_loss(product, x)
    if (product.dtype, loss.dtype) == (dtype, torch.float32) and loss.item() == 9:
        return Outcome(status="pass")
    found = f"matmul gives {product.dtype}, and mse_loss {loss.item():g} in {loss.dtype}"
    return failure(Cause.WRONG_AUTOCAST, f"Under autocast to {dtype}, {found}.")


def _grad_scaler(device: torch.device, dtype: torch.dtype) -> Outcome:
    weight = torch.nn.Parameter(torch.ones(3).to(device))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5), torch.GradScaler(device.type, 4.0)
    for gradient in (math.inf, 2.0):  # the first step has to be skipped, and halves the scale
        scaler.scale(weight.detach())
        weight.grad = torch.full((3,), gradient).to(device)
        scaler.step(optimizer)
        scaler.update()
    found = weight.detach().cpu().tolist(), scaler.get_scale()
    if found == ([0.5] * 3, 2.0):
        return Outcome(status="pass")
    detail = f"After an infinite gradient and a finite one, the weights and the scale are {found}, not 0.5 and 2."
    return failure(Cause.WRONG_GRAD_SCALER, detail)


def plan_inference(context: Context, workload: Workload, dtype: str, autocast: bool) -> Iterator[Step]:
    """Yields the step that compares a model's outputs in half precision with those in float32."""
    yield watched(context, partial(check_inference, context, workload, getattr(torch, dtype), autocast))


def check_inference(context: Context, workload: Workload, half: torch.dtype, autocast: bool = False) -> Outcome:
    """Compares every output in half precision on the device with float32 on the CPU."""
    runner, twin = Runner(workload, context.backend.device, half, autocast), Runner(workload, CPU)
    batch = workload.batch(size=min(workload.batch_size, 4) if workload.batch_size < 100 else None)
    on_device = ModelRun(runner.model, lambda: runner.outputs(runner.place(batch)))
    on_cpu = ModelRun(twin.model, lambda: twin.outputs(batch))
    found = check_half(on_device, on_cpu, half, partial(check_each_op, alive=context.alive))
    outcome, worst = found.outcome(), found.worst_output
    return outcome.with_metrics({"output_error": worst.difference.error}) if worst else outcome


def plan_training(context: Context, workload: Workload, dtype: str, small: bool) -> Iterator[Step]:
    """Yields the step that trains a model in this precision beside its float32 twin on the CPU."""
    precision = getattr(torch, dtype)

    def run() -> Outcome:
        make = partial(Runner, workload, context.backend.device, precision, autocast=precision != torch.float32)
        twins = Twins(make(), Runner(workload, CPU), precision)
        outcome = Outcome(status="pass")
        try:
            for number in range(8 if small else 16):
                context.alive()
                twins.step(workload.batch(number % _BATCHES))
            outcome = outcome.with_metrics({"output_error": twins.compare_evaluation(workload.batch(_BATCHES))})
            _check_learning(twins)
        except Divergence as divergence:
            outcome = outcome.failed(divergence.cause, str(divergence))
            if divergence.module:
                outcome = outcome.with_metrics({"first_wrong_module": divergence.module})
        outcome = outcome.with_metrics(
            {"loss": twins.losses, "cpu_loss": twins.cpu_losses, "max_gradient_error": twins.max_gradient_error}
        )
        fresh = make()
        batch = fresh.place(workload.batch(size=min(workload.batch_size, 8)))
        found = check_each_op(fresh.model, lambda: fresh.backward(fresh.forward(batch)), context.alive)
        return with_op_findings(outcome, found)

    yield watched(context, run)


def _check_learning(twins: Twins) -> None:
    if twins.updates < len(twins.losses) / 2:
        skipped = len(twins.losses) - twins.updates
        raise Divergence(Cause.NON_FINITE_GRADIENTS, f"GradScaler skipped {skipped} of {len(twins.losses)} steps.")
    first, last = statistics.mean(twins.losses[:_BATCHES]), statistics.mean(twins.losses[-_BATCHES:])
    if not last < first:
        raise Divergence(Cause.DOES_NOT_LEARN, f"The loss went from {first:.4g} to {last:.4g}.")
