"""Counts the copies and waits that the checks ask of a device, since a real GPU's cost far more than `sim`'s."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from torch import nn

from benchmarks import in_process, train
from benchmarks.measuring import Bench
from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.checks.parity import check_each_op
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.ops.cell import OpCell


def _ops_cases(every: int) -> int:
    cells = (OpCell(name, "float32", backward) for name in list(catalogue())[::every] for backward in (False, True))
    return sum(outcome.status == "pass" for cell in cells for outcome in in_process.outcomes(cell))


def _checked_ops(step: Callable[[], None]) -> int:
    return check_each_op(nn.Identity(), step).checked


def _count(bench: Bench, unit: str, work: Callable[[], int]) -> None:
    """`work` returns how many units it has checked."""
    copies = 0

    def count_copy(op: Any, args: Any, kwargs: Any, run: kernels.Run) -> Any:
        nonlocal copies
        copies += op is kernels.aten.copy_.default
        return run(args, kwargs)

    with mock.patch.object(kernels, "hooks", [count_copy]), mock.patch.object(WorkQueue, "finish") as wait:
        units = work()
    bench.figure(f"copies for each {unit}", copies / units, f"in {units:,}")
    bench.figure(f"waits for the device for each {unit}", wait.call_count / units)


def transfers(bench: Bench) -> None:
    """Every copy to the host is a wait."""
    if bench.wants("ops"):
        _count(bench, "case of the ops suite", partial(_ops_cases, bench.every))
    if bench.wants("model"):
        step = train.make_step("resnet18", in_process.CONTEXT.backend.device)
        _count(bench, "checked op of a ResNet18 step", partial(_checked_ops, step))
