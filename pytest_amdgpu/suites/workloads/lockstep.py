"""Trains a model on a device in step with a float32 twin on the CPU.

Two free runs drift apart even on correct devices. The twin therefore takes the device's gradients once they have been
compared, so every step starts from equal weights and each stage is judged on its own.
"""

import copy
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import compare, distance, norm
from pytest_amdgpu.numerics.policies import GRADIENT_TOLERANCES, OUTPUT_TOLERANCES, twin_update, whole_model
from pytest_amdgpu.numerics.rounding import jittered
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.runner import Runner

_MARGIN = 4
"""Times what rounding the weights does to a gradient or an output; and times the output's tolerance, for the loss."""
_NEGLIGIBLE_GRADIENT_SHARE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""Some gradients are zero but for rounding: that of a bias before a norm, and all of them once the batch is learnt.

These are shares of the largest whole gradient so far.
"""
_BUFFER_SCALE = 0.1
"""A running mean is near zero, so each element is judged on this scale too, which is that of the activations."""


class Divergence(Exception):
    """Raised where training on the device first departs from the CPU's."""

    def __init__(self, cause: Cause, detail: str, name: str = "") -> None:
        super().__init__(detail)
        self.cause = cause
        self.module = name.rpartition(".")[0]


@dataclass
class Twins:
    """A model on the device and its copy on the CPU, which are compared at each stage of each step."""

    device: Runner
    cpu: Runner
    dtype: torch.dtype
    losses: list[float] = field(default_factory=list)
    cpu_losses: list[float] = field(default_factory=list)
    max_gradient_error: float = 0.0
    updates: int = 0
    _largest_gradient: float = 0.0

    def step(self, batch: Batch) -> None:
        """Raises Divergence at the first stage that goes wrong."""
        for runner, losses in ((self.cpu, self.cpu_losses), (self.device, self.losses)):
            loss = runner.forward(runner.place(batch))
            losses.append(loss.item())
            runner.backward(loss)
        if not math.isclose(
            self.losses[-1], self.cpu_losses[-1], rel_tol=_MARGIN * self._tolerance, abs_tol=self._tolerance
        ):
            raise self._at_this_step(
                Cause.WRONG_LOSS, f"the loss is {self.losses[-1]:.6g}, not {self.cpu_losses[-1]:.6g}"
            )
        scaler = self.device.scaler
        if scaler and self.device.optimizer:
            scaler.unscale_(self.device.optimizer)
        gradients = {
            name: p.grad if p.grad is None else p.grad.cpu() for name, p in self.device.model.named_parameters()
        }
        if scaler and not all(grad is None or grad.isfinite().all() for grad in gradients.values()):
            self.device.update()  # the scaler skips this step and lowers its scale, as it should
            return
        self._compare_gradients(gradients, batch)
        self._compare_update(gradients)
        self._compare_buffers()

    def compare_evaluation(self, batch: Batch) -> float:
        """A falling loss proves too little: wrong running statistics show only in eval mode."""
        expected = self.cpu.infer(batch)
        found = self.device.infer(self.device.place(batch))
        difference = compare(found, expected, whole_model(self._tolerance, found.dtype))
        if difference.is_wrong and not _is_noise(found, expected, distance(self._jittered().infer(batch), expected)):
            raise Divergence(Cause.WRONG_EVAL_OUTPUT, f"After training, the output in eval mode {difference.words}.")
        return difference.error

    @property
    def _tolerance(self) -> float:
        return OUTPUT_TOLERANCES[self.dtype]

    def _at_this_step(self, cause: Cause, what: str, name: str = "") -> Divergence:
        return Divergence(cause, f"At step {len(self.losses)}, {what}.", name)

    def _compare_gradients(self, gradients: dict[str, Tensor | None], batch: Batch) -> None:
        expected = {name: p.grad for name, p in self.cpu.model.named_parameters() if p.grad is not None}
        self._largest_gradient = max(self._largest_gradient, math.hypot(*map(norm, expected.values())))
        negligible = _NEGLIGIBLE_GRADIENT_SHARE[self.dtype] * self._largest_gradient
        noise: dict[str, float] = {}
        for name, wanted in reversed(expected.items()):  # backward's order, so that the first to go wrong is named
            found = gradients[name]
            if found is None or (not found.any() and norm(wanted) > negligible):
                raise self._at_this_step(Cause.DROPPED_GRADIENT, f"{name} gets no gradient", name)
            difference = compare(found, wanted, whole_model(GRADIENT_TOLERANCES[self.dtype], slack=negligible))
            if difference.is_wrong:
                noise = noise or self._gradient_noise(batch, expected)
                if not _is_noise(found, wanted, noise[name]):
                    raise self._at_this_step(Cause.WRONG_GRADIENT, f"the gradient of {name} {difference.words}", name)
            error = distance(found, wanted) / (norm(wanted) + negligible)
            self.max_gradient_error = max(self.max_gradient_error, error)

    def _jittered(self) -> Runner:
        """The twin, with its weights off by a rounding error."""
        twin = copy.copy(self.cpu)
        twin.model = copy.deepcopy(self.cpu.model)
        generator = torch.Generator().manual_seed(0)
        for parameter in twin.model.parameters():
            parameter.data = jittered(parameter.data, 1.3 * torch.finfo(self.dtype).eps, generator)  # an RMS of one ulp
        return twin

    def _gradient_noise(self, batch: Batch, expected: dict[str, Tensor]) -> dict[str, float]:
        twin = self._jittered()
        twin.backward(twin.forward(batch))
        moved = {name: p.grad for name, p in twin.model.named_parameters() if p.grad is not None}
        return {name: distance(moved[name], grad) for name, grad in expected.items()}

    def _compare_update(self, gradients: dict[str, Tensor | None]) -> None:
        twins = dict(self.cpu.model.named_parameters())
        before = {name: parameter.detach().clone() for name, parameter in twins.items()}
        for name, parameter in twins.items():
            parameter.grad = None if (grad := gradients[name]) is None else grad.clone()
        self.cpu.update()
        self.device.update()
        self.updates += 1
        for name, parameter in self.device.model.named_parameters():
            found, wanted = parameter.detach().cpu(), twins[name].detach()
            if compare(found, wanted, twin_update(change := wanted - before[name])).is_wrong:
                words = compare(found - before[name], change, whole_model(0.0)).words
                raise self._at_this_step(Cause.WRONG_OPTIMIZER_STEP, f"the update of {name} {words}", name)
            wanted.copy_(found)

    def _compare_buffers(self) -> None:
        twins = dict(self.cpu.model.named_buffers())
        for name, buffer in self.device.model.named_buffers():
            slack = self._tolerance * _BUFFER_SCALE * math.sqrt(buffer.numel())
            if (difference := compare(buffer, twins[name], whole_model(self._tolerance, slack=slack))).is_wrong:
                raise self._at_this_step(Cause.WRONG_BUFFER, f"the buffer {name} {difference.words}", name)


def _is_noise(found: Tensor, expected: Tensor, noise: float) -> bool:
    return not compare(found, expected, whole_model(0.0, found.dtype, _MARGIN * noise)).is_wrong
