"""The worker's side of the `limits` family. Scripts carry the source of `run_periodic` and `first_wrong_rows`."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil
import torch
from msgspec.structs import replace
from torch import Tensor

from pytest_amdgpu.numerics import compare as judge
from pytest_amdgpu.numerics import scripts
from pytest_amdgpu.numerics.compare import compare, identical
from pytest_amdgpu.numerics.policies import OP_TOLERANCES, for_block
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.ops.limit_cases import FAMILY, LIMITS, Extent, LimitCell

_PERIOD = 61
"""Odd, so that an index which wraps round at a power of two lands on another row."""
_MOST_ORDINARY_ELEMENTS = 2**25
_COPIES = {False: 3, True: 6}
"""How many tensors of a case's size are held at once, without and with a backward pass."""
_TRIAL_SHARE, _MOST_SECONDS = 64, 0.5
"""A case is first timed on a share of its rows, since Windows resets a GPU whose kernel runs for 2 s."""

Op = Callable[[Tensor, Callable[..., Tensor]], Tensor]


def run_periodic(
    op: Op, row: tuple[int, ...], rows: int, dtype: torch.dtype, device: Any, backward: bool, wide: bool = False
) -> tuple[Tensor, float]:
    """The result, or the input's gradient, for rows that repeat every 61; and the seconds that the device took."""
    generator = torch.Generator().manual_seed(0)

    def made(*shape: int, count: int = 0) -> Tensor:
        size = int(torch.Size(shape).numel())
        # Neighbours differ by far more than rounding, so maxima don't tie and variances aren't zero.
        steps = torch.randint(251, (1,), generator=generator) + 97 * torch.arange(size).reshape(shape)
        values = (steps % 251 / 64 - 2).to(dtype)
        values = values.double() if wide else values
        return (values.repeat(-(-count // 61), *[1] * (len(shape) - 1))[:count] if count else values).to(device)

    x = made(61, *row, count=rows).requires_grad_(backward)
    began = time.perf_counter()
    result = op(x, made)
    float(result.detach()[(-1,) * result.dim()])  # waits for the device
    seconds = time.perf_counter() - began
    if backward:
        upstream = made(61, *result.shape[1:], count=rows)
        began = time.perf_counter()
        (result,) = torch.autograd.grad(result, x, upstream)
        float(result[(-1,) * result.dim()])
        seconds = max(seconds, time.perf_counter() - began)
    return result.detach().cpu(), seconds


def first_wrong_rows(found: Tensor, rows: int, usual: Tensor, exact: Tensor, tolerance: float) -> str:
    """Where `found` is not the CPU's period over and over, or "" if it is."""
    if (found.dtype, found.shape) != (usual.dtype, (rows, *usual.shape[1:])):
        return f"the result is {found.dtype} {list(found.shape)}"
    repeats = max(2**20 // usual.numel(), 1)
    usual, exact = (x.repeat(repeats, *[1] * (x.dim() - 1)) for x in (usual, exact))
    right = usual
    for start in range(0, rows, len(usual)):
        part = found[start : start + len(usual)]
        if not identical(part, right[: len(part)]):  # most parts repeat the last one exactly, which is quick to see
            policy = for_block(usual[: len(part)], exact[: len(part)], tolerance)
            if (difference := compare(part, exact[: len(part)], policy)).is_wrong:
                return f"in the {len(part):,} rows from row {start:,} on, the result {difference.words}"
            right = part
    return ""


def plan_limits(context: Context, cell: LimitCell) -> Iterator[Step]:
    """Yields a step for each of the large sizes at which an op is tried."""
    stopped: list[str] = []
    for extent in cell.extents:
        case = _Case(context, cell, extent)
        yield Step(partial(case.run, stopped), FAMILY, extent.kind, case.label, script=case.script)


class _Case:
    def __init__(self, context: Context, cell: LimitCell, extent: Extent) -> None:
        self._context, self._cell, self._extent = context, cell, extent
        self._source = f"lambda x, w: {LIMITS[cell.name].expression}"
        self._dtype: torch.dtype = getattr(torch, cell.dtype)
        self._tolerance = OP_TOLERANCES[self._dtype]

    def label(self) -> str:
        shape = [self._extent.rows, *self._extent.row]
        return f"{LIMITS[self._cell.name].expression} with x of {self._cell.dtype}{shape}"

    def run(self, stopped: list[str]) -> Outcome:
        """`stopped` says why larger cases are not to be run, and is added to."""
        try:
            with without_tf32():
                outcome = self._not_run(stopped[0]) if stopped else self._judge()
        except Exception as error:
            outcome = raised(self._context.backend, error)
        finally:
            self._context.backend.empty_cache()
        if outcome.code == Cause.OUT_OF_MEMORY.code:
            outcome = self._not_run("the device ran out of memory")
        if outcome.status not in (None, "pass"):
            stopped.append("a smaller case failed")
            return replace(outcome, script=self.script(), size=self._extent.elements, length=self._extent.rows)
        return outcome

    def _judge(self) -> Outcome:
        if lacking := self._why_no_room():
            return self._not_run(lacking)
        backend, rows = self._context.backend, self._extent.rows
        try:
            usual, exact = (self._run(_PERIOD, "cpu", wide)[0] for wide in (False, True))
        except (RuntimeError, AttributeError):  # an older torch lacks the op, or its half-precision kernel
            return self._not_run("the CPU has no reference for it")
        if not self._cell.is_on_the_host:
            few = rows // _TRIAL_SHARE
            seconds = min(self._run(few, backend.device)[1] for _ in range(2))  # the first call may compile a kernel
            if seconds * _TRIAL_SHARE > _MOST_SECONDS:
                return self._not_run("it would keep the GPU busy for long enough to risk a reset")
        found = self._run(rows, backend.device)[0]
        self._context.alive()
        if wrong := first_wrong_rows(found, rows, usual, exact, self._tolerance):
            return failure(Cause.WRONG_VALUES, f"With {rows:,} rows that repeat every {_PERIOD}, {wrong}.")
        return Outcome(status="pass")

    def _run(self, rows: int, device: Any, wide: bool = False) -> tuple[Tensor, float]:
        op = eval(self._source, {"torch": torch, "F": torch.nn.functional})  # one of our own table's
        self._context.alive()
        return run_periodic(op, self._extent.row, rows, self._dtype, device, self._cell.backward, wide)

    def _why_no_room(self) -> str:
        cell, extent = self._cell, self._extent
        if extent.elements <= _MOST_ORDINARY_ELEMENTS:
            return ""
        if cell.why_no_gigabytes:
            return cell.why_no_gigabytes
        size = extent.elements * self._dtype.itemsize
        on_device, host = size * _COPIES[cell.backward], psutil.virtual_memory().available
        free = host if cell.is_on_the_host else self._context.backend.memory_free()
        if free is None:
            return "the backend does not say how much memory is free"
        for what, needed, left in (("the device", on_device, free), ("the host", 2 * size, host)):
            if needed > 0.8 * left / cell.sharers:
                return f"it needs {needed / 2**30:.0f} GiB, and {what} has too little free"
        return ""

    def _not_run(self, why: str) -> Outcome:
        return Outcome(status=None, notes=[f"The case with {self._extent.kind} was not run: {why}."])

    def script(self) -> str:
        row, rows, backward = self._extent.row, self._extent.rows, self._cell.backward
        check = [
            f"op, row, dtype = {self._source}, {row}, {self._dtype}",
            f'usual, exact = (run_periodic(op, row, 61, dtype, "cpu", {backward}, wide)[0] for wide in (False, True))',
            f"found = run_periodic(op, row, {rows}, dtype, device, {backward})[0]",
            f"wrong = first_wrong_rows(found, {rows}, usual, exact, {self._tolerance})",
            "assert not wrong, wrong",
        ]
        parts = [judge, for_block, run_periodic, first_wrong_rows]
        return scripts.on_device(self.label(), self._context.backend, parts, check)
