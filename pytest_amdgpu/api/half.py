"""Whether a model survives half precision on the device."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pytest_amdgpu.api.each_op import check_each_op
from pytest_amdgpu.api.matching import output_error
from pytest_amdgpu.api.subject import CPU, HALVES, Subject, load
from pytest_amdgpu.checks import overflow
from pytest_amdgpu.checks.distance import OUTPUT_LIMITS, in_words
from pytest_amdgpu.matrix.outcomes import Outcome

HalfSource = nn.Module | Callable[[], nn.Module] | Callable[[nn.Module], nn.Module]


def check_half(model: nn.Module, batch: Any, device: torch.device, half: HalfSource | None) -> Outcome:
    twin = Subject(model, batch, CPU, torch.float32)
    reference_extents: overflow.Extents = {}
    with overflow.recording_extents(twin.model, reference_extents):
        expected = twin.run()
    subject = _in_half(model, batch, device, half)
    extents: overflow.Extents = {}
    with overflow.recording_extents(subject.model, extents):
        actual = subject.run()
    compared = [name for name, wanted in expected.items() if name in actual and wanted.is_floating_point()]
    error, worst = max(((output_error(actual[name], expected[name]), name) for name in compared), default=(0.0, ""))
    outcome = Outcome(status="pass", metrics={"max_output_error": error} if math.isfinite(error) else {})
    if twin.drew_random_numbers:
        outcome.notes.append("The model draws random numbers, so only overflow and single ops were checked.")
        outcome.metrics, error = {}, 0.0
    if overflowed := overflow.first_overflow(reference_extents, extents):
        finite = f" The output is finite, but {worst} {in_words(error)}." if 0 < error < math.inf else ""
        outcome.status, outcome.cause = "mismatch", "Overflow"
        outcome.detail = f"Overflow in half precision: {overflowed}.{finite} Keep this module in float32."
        outcome.metrics["first_wrong_module"] = overflowed.module
        return outcome
    check_each_op(subject, False, outcome)
    if outcome.status == "pass" and error > OUTPUT_LIMITS[subject.input_dtype or torch.float16]:
        outcome.status, outcome.cause = "mismatch", "Wrong output"
        outcome.detail = (
            f"In half precision {worst} {in_words(error)}, though no module overflows and every op is right. "
            "Keep the model's most sensitive modules in float32."
        )
    return outcome


def _in_half(model: nn.Module, batch: Any, device: torch.device, half: HalfSource | None) -> Subject:
    if half is None:
        return Subject(Subject(model, batch, CPU, torch.float16).model, batch, device, torch.float16)
    source: Any = half
    if callable(half) and not isinstance(half, nn.Module) and _needs_an_argument(half):
        source = source(Subject(model, batch, CPU).model)
    subject = Subject(load(source, "half"), batch, device)
    subject.input_dtype = next((dtype for dtype in HALVES if dtype in subject.dtypes), None)
    if subject.input_dtype is None:
        raise TypeError("half gave a model with no float16 or bfloat16 weights, so there is nothing to check.")
    return subject


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
