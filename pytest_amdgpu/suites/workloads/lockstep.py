"""Trains a model on a device in step with a float32 twin on the CPU.

Two free runs drift apart even on correct devices. The twin therefore takes the device's gradients once they have been
compared, so every step starts from equal weights and each stage is judged on its own.
"""

import copy
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_amdgpu.numerics.distance import distance, in_words, norm, relative_error
from pytest_amdgpu.numerics.limits import (
    BUFFER_SCALE,
    GRADIENT_LIMITS,
    NEGLIGIBLE_GRADIENT_SHARE,
    OUTPUT_LIMITS,
    TWIN_MARGIN,
    TWIN_UPDATE_LIMIT,
    WEIGHT_ROUNDING,
)
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.suites.workloads.batches import Batch
from pytest_amdgpu.suites.workloads.runner import Runner


class Divergence(Exception):
    def __init__(self, cause: Cause, detail: str, name: str = "") -> None:
        super().__init__(detail)
        self.cause = cause
        self.module = name.rpartition(".")[0]


@dataclass
class Twins:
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
            self.losses[-1], self.cpu_losses[-1], rel_tol=TWIN_MARGIN * self._limit, abs_tol=self._limit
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
        error = relative_error(self.device.infer(self.device.place(batch)), expected)
        if error > self._limit and error > TWIN_MARGIN * relative_error(self._jittered().infer(batch), expected):
            raise Divergence(Cause.WRONG_EVAL_OUTPUT, f"After training, the output in eval mode {in_words(error)}.")
        return error

    @property
    def _limit(self) -> float:
        return OUTPUT_LIMITS[self.dtype]

    def _at_this_step(self, cause: Cause, what: str, name: str = "") -> Divergence:
        return Divergence(cause, f"At step {len(self.losses)}, {what}.", name)

    def _compare_gradients(self, gradients: dict[str, Tensor | None], batch: Batch) -> None:
        expected = {name: p.grad for name, p in self.cpu.model.named_parameters() if p.grad is not None}
        self._largest_gradient = max(self._largest_gradient, math.hypot(*map(norm, expected.values())))
        negligible = NEGLIGIBLE_GRADIENT_SHARE[self.dtype] * self._largest_gradient
        noise: dict[str, float] = {}
        for name, wanted in reversed(expected.items()):  # backward's order, so that the first to go wrong is named
            found = gradients[name]
            if found is None or (not found.any() and norm(wanted) > negligible):
                raise self._at_this_step(Cause.DROPPED_GRADIENT, f"{name} gets no gradient", name)
            apart = distance(found, wanted)
            if apart > GRADIENT_LIMITS[self.dtype] * norm(wanted) + negligible:
                noise = noise or self._gradient_noise(batch, expected)
                if apart > TWIN_MARGIN * noise[name]:
                    words = in_words(relative_error(found, wanted))
                    raise self._at_this_step(Cause.WRONG_GRADIENT, f"the gradient of {name} {words}", name)
            self.max_gradient_error = max(self.max_gradient_error, apart / (norm(wanted) + negligible))

    def _jittered(self) -> Runner:
        """The twin, with its weights off by a rounding error."""
        jittered = copy.copy(self.cpu)
        jittered.model = copy.deepcopy(self.cpu.model)
        generator = torch.Generator().manual_seed(0)
        for parameter in jittered.model.parameters():
            parameter.data *= 1 + torch.finfo(self.dtype).eps * torch.randn(parameter.shape, generator=generator)
        return jittered

    def _gradient_noise(self, batch: Batch, expected: dict[str, Tensor]) -> dict[str, float]:
        jittered = self._jittered()
        jittered.backward(jittered.forward(batch))
        moved = {name: p.grad for name, p in jittered.model.named_parameters() if p.grad is not None}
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
            change = distance(wanted, before[name])
            if (apart := distance(found, wanted)) > TWIN_UPDATE_LIMIT * change + WEIGHT_ROUNDING * norm(wanted):
                words = in_words(apart / change if change else math.inf)
                raise self._at_this_step(Cause.WRONG_OPTIMIZER_STEP, f"the update of {name} {words}", name)
            wanted.copy_(found)

    def _compare_buffers(self) -> None:
        twins = dict(self.cpu.model.named_buffers())
        for name, buffer in self.device.model.named_buffers():
            wanted = twins[name]
            if distance(buffer, wanted) > self._limit * (norm(wanted) + BUFFER_SCALE * math.sqrt(wanted.numel())):
                words = in_words(relative_error(buffer, wanted))
                raise self._at_this_step(Cause.WRONG_BUFFER, f"the buffer {name} {words}", name)
