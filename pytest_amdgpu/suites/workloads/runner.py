"""A workload on one device, in one precision, a phase at a time."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.trees import named_leaves
from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.workload import Workload

# The default of 65536 would spend the first few of a short run's steps on backing off.
_INITIAL_SCALE = 256.0


class Runner:
    """Holds a workload's model and optimizer, and runs its forward pass, backward pass and update."""

    def __init__(
        self, workload: Workload, device: torch.device, dtype: torch.dtype = torch.float32, autocast: bool = False
    ) -> None:
        """With `autocast` the weights stay in float32; without it they are converted, as by `.half()`."""
        self.workload, self.device = workload, device
        self._autocast_dtype = dtype if autocast else None
        self._weights_dtype = torch.float32 if autocast else dtype
        self.model = workload.converted(workload.model(), self._weights_dtype).to(device)
        self.optimizer = workload.optimizer(self.model.parameters()) if workload.optimizer else None
        scaled = autocast and dtype == torch.float16
        self.scaler = torch.GradScaler(device.type, _INITIAL_SCALE) if scaled else None

    def place(self, batch: Batch) -> Batch:
        inputs, targets = (x.to(self._weights_dtype) if x.is_floating_point() else x for x in batch)
        return inputs.to(self.device), targets.to(self.device)

    def precision(self) -> AbstractContextManager[Any]:
        if self._autocast_dtype is None:
            return contextlib.nullcontext()
        return strict_autocast(self.device, self._autocast_dtype)

    def forward(self, batch: Batch) -> Tensor:
        self.model.train()
        with self.precision():
            return self.workload.loss(self.model(batch[0]), batch[1])

    def backward(self, loss: Tensor) -> None:
        self.model.zero_grad()
        torch.autograd.backward(self.scaler.scale(loss) if self.scaler else loss)

    def update(self) -> None:
        assert self.optimizer
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def train(self, batch: Batch) -> Tensor:
        """One step. Returns a value that exists only once all of the step's work is done."""
        self.backward(self.forward(batch))
        self.update()
        assert self.optimizer
        last: Tensor = self.optimizer.param_groups[-1]["params"][-1]
        return last.detach()

    def infer(self, batch: Batch, mode: Callable[[], AbstractContextManager[Any]] = torch.no_grad) -> Tensor:
        """Runs inference, and returns the first output, of floating point if there is one."""
        return max(self.outputs(batch, mode).values(), key=Tensor.is_floating_point)

    def outputs(
        self, batch: Batch, mode: Callable[[], AbstractContextManager[Any]] = torch.no_grad
    ) -> dict[str, Tensor]:
        """Runs inference, and returns every output under the expression that reaches it."""
        self.model.eval()
        with mode(), self.precision():
            output = self.workload.infer(self.model, batch[0])
        return {name: leaf for name, leaf in named_leaves(output) if isinstance(leaf, Tensor)}


def strict_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Returns an autocast context, or raises NotImplementedError if the backend lacks autocast.

    torch only warns of that, and then runs in float32, which would pass for it.
    """
    try:
        context = torch.autocast(device.type, dtype)
        with context:
            enabled = torch.is_autocast_enabled(device.type)
    except (AssertionError, RuntimeError) as error:
        raise NotImplementedError(f"autocast is not supported on this backend: {error}") from error
    if not enabled:
        raise NotImplementedError(f"autocast to {dtype} is not supported on this backend")
    return context
