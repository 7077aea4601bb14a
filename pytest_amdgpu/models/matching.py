"""Compares a model on the device with the same model on the CPU."""

import contextlib
import math
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.checks.errors import OUTPUT_LIMITS, in_words, relative_error
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.models.each_op import check_each_op
from pytest_amdgpu.models.subject import CPU, HALVES, Leaves, Subject

# One ReLU that changes sign moves a healthy float32 model's gradients by 1%, so the check of each op is the fine one.
_GRADIENT_LIMIT = 0.05
_TIMES_THE_CPUS_ERROR = 3
# In half precision a near tie may fall either way.
_FLIPS_IN_HALF = 0.1


def compare_with_cpu(model: nn.Module, batch: Any, device: torch.device, backward: bool) -> Outcome:
    outcome = Outcome(status="pass")
    Subject(model, batch, device).run(backward)  # an exception counts only outside a dispatch mode
    check_each_op(Subject(model, batch, device), backward, outcome)
    wrong_output = _compare_outputs(model, batch, device, backward, outcome)
    if wrong_output:
        outcome.status, outcome.cause = "mismatch", outcome.cause or "Wrong output"
        outcome.detail = f"{outcome.detail}\n{wrong_output}".strip()
    return outcome


def _compare_outputs(model: nn.Module, batch: Any, device: torch.device, backward: bool, outcome: Outcome) -> str:
    twin = Subject(model, batch, CPU)
    expected = twin.run(backward)
    if twin.drew_random_numbers:
        twin = Subject(model, batch, CPU)
        model = twin.model.eval()
        expected = twin.run(backward := False)  # cuDNN's and MIOpen's RNNs have no backward in eval mode
        how = "were not compared" if twin.drew_random_numbers else "were compared in eval mode"
        outcome.notes.append(f"The model draws random numbers, so its outputs {how}.")
        if twin.drew_random_numbers:
            return ""
    actual = Subject(model, batch, device).run(backward)
    if different := [name for name in expected | actual if name not in expected or name not in actual]:
        return f"{different[0]} exists on only one of the CPU and the device."
    dtypes = twin.dtypes | {leaf.dtype for leaf in actual.values()}
    under_autocast = torch.is_autocast_enabled(device.type)
    if under_autocast:
        dtypes.add(torch.get_autocast_dtype(device.type))
    limit = max(OUTPUT_LIMITS.get(dtype, 0.0) for dtype in dtypes)
    in_half = not dtypes.isdisjoint(HALVES)
    wide: Leaves | None = None
    for name, wanted in expected.items():
        found = actual[name]
        if found.shape != wanted.shape or (found.dtype != wanted.dtype and not under_autocast):
            return f"{name} is {found.dtype}{list(found.shape)}, and on the CPU {wanted.dtype}{list(wanted.shape)}."
        exact = not (wanted.is_floating_point() or wanted.is_complex())
        allowed = _FLIPS_IN_HALF * in_half if exact else limit + _GRADIENT_LIMIT * (name == "the gradients")
        error = output_error(found, wanted)
        if not exact and name != "the gradients" and math.isfinite(error):
            outcome.metrics["max_output_error"] = max(error, outcome.metrics.get("max_output_error", 0.0))
        if error > allowed:
            wide = _in_higher_precision(model, batch, backward, in_half) if wide is None else wide
            if not _as_good_as_the_cpu(found, wanted, wide.get(name), allowed):
                how = f"differs in {error:.1%} of its elements" if exact else in_words(error)
                return f"Against the CPU, {name.replace('the gradients', 'the vector of all gradients')} {how}."
    return ""


def output_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    if found.shape != wanted.shape:
        return math.inf
    found, wanted = found.to_dense(), wanted.to_dense()
    if wanted.is_complex():
        found, wanted = torch.view_as_real(found.resolve_conj()), torch.view_as_real(wanted.resolve_conj())
    if not wanted.is_floating_point():
        return float((found != wanted).sum()) / max(wanted.numel(), 1)
    # Masked logits, at the dtype's minimum, would drown every other value.
    masked = (found == torch.finfo(found.dtype).min) & (wanted == torch.finfo(wanted.dtype).min)
    return relative_error(found.masked_fill(masked, 0), wanted.masked_fill(masked, 0))


def _in_higher_precision(model: nn.Module, batch: Any, backward: bool, in_half: bool) -> Leaves:
    with contextlib.suppress(RuntimeError, TypeError):  # some models have a dtype written into them
        return Subject(model, batch, CPU, torch.float32 if in_half else torch.float64).run(backward)
    return {}


def _as_good_as_the_cpu(found: torch.Tensor, wanted: torch.Tensor, wide: torch.Tensor | None, allowed: float) -> bool:
    """An output in which terms cancel is far off on the CPU too, and that is no fault of the device's."""
    if wide is None:
        return False
    own = output_error(wanted, wide)
    return output_error(found, wide) <= max(allowed, _TIMES_THE_CPUS_ERROR * own if math.isfinite(own) else 0.0)
