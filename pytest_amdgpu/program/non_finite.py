"""Watches a program for overflow in float16, and for a loss that is NaN or infinite."""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.overflow import overflowing_peak
from pytest_amdgpu.checks.streams import is_capturing
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure

_MOST_TENSORS, _MOST_ELEMENTS = 4, 2**18
"""How much of each of a model's outputs is read."""
_MOST_BAD_LOSSES = 5
"""In a row, under a GradScaler, which skips such a step."""
_MOST_SKIPS = 40
"""In a row. By then the scale has fallen from 65,536 to below float16's smallest number."""


class NonFinite:
    """Collects a running program's overflows and bad losses, and judges whether they matter."""

    def __init__(self) -> None:
        self.has_float16 = False
        self._overflow = self._first_nan = self._bad_output = self._bad_loss = ""
        self._overflow_shows = self._has_scaler = False
        self._losses = self._bad_losses = self._bad_in_a_row = self._most_in_a_row = self._skips = 0

    def after_call(self, op: OpOverload, given: list[Any], results: list[Tensor], module: str) -> None:
        halves = [x for x in results if x.dtype == torch.float16 and _is_readable(x)]
        if not halves or op.is_view or "empty" in op._opname:
            return
        self.has_float16 = True
        if torch_private.current_autograd_node():  # in backward, GradScaler overflows on purpose
            return
        name = f"{op.name()}{f' in {module}' if module else ''}"
        made = [x for x in halves if not any(x is y for y in given)]
        if not self._overflow and (peak := overflowing_peak(op, given, made)):
            self._overflow = f"{name} overflows float16, from inputs of up to {peak:,.0f}, at {user_place()}"
        if not self._first_nan and len(made) < len(halves) and any(x.cpu().isnan().any() for x in halves):
            self._first_nan = f"The first NaN that was seen in a float16 tensor came from {name}, at {user_place()}."

    def after_model(self, name: str, inputs: object, output: object) -> bool:
        """Returns whether the output shows an overflow whose op is still unknown."""
        if not self.has_float16 or self._overflow_shows or not (bad := _with_nan_or_infinity(output)):
            return False
        self._overflow_shows = bool(self._overflow)
        is_half = any(x.dtype == torch.float16 for x in bad)
        if is_half and not self._bad_output and not _with_nan_or_infinity(inputs):
            self._bad_output = f"{name} turns finite inputs into NaN or infinity in float16, at {user_place()}."
        return not self._overflow

    def after_backward(self, roots: object) -> bool:
        """Returns whether the loss has just stopped being finite."""
        losses = [x for x in tensors_in(roots) if x.numel() == 1 and x.is_floating_point() and _is_readable(x)]
        if not losses:
            return False
        self._losses += 1
        value = sum(float(x.detach().cpu()) for x in losses)
        self._bad_in_a_row = 0 if math.isfinite(value) else self._bad_in_a_row + 1
        if self._bad_in_a_row:
            self._bad_losses += 1
            self._most_in_a_row = max(self._most_in_a_row, self._bad_in_a_row)
            what = "NaN" if math.isnan(value) else "infinite"
            self._bad_loss = self._bad_loss or f"It is {what} in backward pass {self._losses:,}, at {user_place()}"
        return self._bad_in_a_row == 1

    def after_scaler_update(self) -> None:
        self._has_scaler = True
        self._skips += 1

    def after_step(self) -> None:
        self._skips = 0

    def outcomes(self) -> dict[str, list[Outcome]]:
        return {m.OVERFLOW: [self._overflow_outcome()], m.LOSS: [self._loss_outcome()] if self._losses else []}

    def _overflow_outcome(self) -> Outcome:
        advice = "Keep that part in float32."
        if self._overflow_shows:
            return failure(Cause.OVERFLOW, f"{self._overflow}, and so does the output. {advice}")
        if self._bad_output and not self._losses:  # in training, the loss tells whether it matters
            return failure(Cause.OVERFLOW, f"{self._bad_output} Run it in float32 or bfloat16.")
        if self._overflow:
            return Outcome(status="pass", detail=f"{self._overflow}. The model's output does not show it.")
        return Outcome(status="pass", detail="None.")

    def _loss_outcome(self) -> Outcome:
        passes = counted(self._losses, "backward pass").replace("passs", "passes")
        is_lasting = self._most_in_a_row >= min(_MOST_BAD_LOSSES, self._losses)
        if self._bad_losses and (is_lasting or not self._has_scaler):
            detail = f"{self._bad_loss}. It is not finite in {self._bad_losses:,} of {passes}. {self._first_nan}"
            return failure(Cause.NON_FINITE_LOSS, detail.strip())
        if self._skips > _MOST_SKIPS:
            detail = f"GradScaler has skipped the last {self._skips:,} steps, since the gradients are never finite."
            return failure(Cause.NON_FINITE_GRADIENTS, detail)
        if self._bad_losses:
            return Outcome(status="pass", detail=f"Not finite in {self._bad_losses:,} of {passes}, under GradScaler.")
        return Outcome(status="pass", detail=f"Finite in {passes}.")


def _is_readable(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_plain and not x.is_meta and not is_capturing(x.device)


def _with_nan_or_infinity(value: object) -> list[Tensor]:
    """Minus infinity is how masks are written."""
    tensors = [x.detach() for x in tensors_in(value) if x.is_floating_point() and _is_readable(x)][:_MOST_TENSORS]
    parts = ((x.view(-1)[:_MOST_ELEMENTS] if x.is_contiguous() else x).cpu() for x in tensors)
    return [x for x in parts if (x.isnan() | x.isposinf()).any()]
