"""One layer's operands, on the host and on the device, and its calls."""

import time
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.suites.kernels import calls
from pytest_amdgpu.suites.kernels.judging import DIRT, Flaw, changed_inputs, flaws_of, result_forms
from pytest_amdgpu.suites.kernels.references import Reference, references
from pytest_amdgpu.suites.kernels.shapes import Operand
from pytest_amdgpu.suites.kernels.sizing import Work


class Trial:
    """Runs one layer at one size on the device, and keeps its results to be judged."""

    def __init__(self, context: Context, work: Work) -> None:
        self.context, self.work = context, work
        self.dtype: torch.dtype = getattr(torch, work.dtype)
        self.operands = [self._make(seed, operand) for seed, operand in enumerate(work.shape.operands())]
        self.upstream = self._make(calls.UPSTREAM_SEED, work.shape.upstream()) if work.backward else None
        device = context.backend.device
        self.on_device = [operand.to(device, copy=True) for operand in self.operands]
        self.upstream_on_device = None if self.upstream is None else self.upstream.to(device, copy=True)
        self.runs: list[list[Tensor]] = []
        self.seconds: list[float] = []
        """Of each call so far. The first includes the library's search for a kernel."""

    def _make(self, seed: int, operand: Operand) -> Tensor:
        self.context.alive()
        return calls.make_tensor(seed, self.dtype, **calls.recipe_of(operand))

    def call(self) -> list[Tensor]:
        return calls.evaluate(calls.function_of(self.work.shape), self.on_device, self.upstream_on_device)

    def timed_call(self) -> list[Tensor]:
        backend = self.context.backend
        backend.synchronize()
        self.context.alive()
        start = time.perf_counter()
        results = self.call()
        backend.synchronize()
        for result in results:  # only a value on the host proves an end
            result[(slice(-1, None),) * result.dim()].cpu()
        self.seconds.append(time.perf_counter() - start)
        self.context.alive()
        return results

    def run_on_dirt(self) -> None:
        backend = self.context.backend
        backend.empty_cache()  # or a free block may hold the last run's right answer
        forms = [*result_forms(self.work).values(), *([self.work.shape.output()] if self.work.backward else [])]
        calls.dirty(forms, self.dtype, backend.device, DIRT[len(self.runs)])
        self.runs.append([result.cpu() for result in self.timed_call()])

    @cached_property
    def _references(self) -> list[Reference]:
        return references(self.work.shape, self.operands, self.upstream)

    def flaws(self, runs: Sequence[Sequence[Tensor]] = ()) -> list[Flaw]:
        """Judges its own runs, or those given. A changed input comes first, since it spoils the later runs."""
        if runs:  # made under a workaround, which may have converted the operands
            return flaws_of(self.work, runs, self._references)
        changed = changed_inputs(self.work, self.on_device, self.operands)
        return changed or flaws_of(self.work, self.runs, self._references)
