"""The named policies that `compare` is given, and the reason for each tolerance.

Errors are L2 distances, relative to the reference. The ops suite derives a tolerance for each element of each small
case instead, in suites/ops/tolerance.py.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import Policy, as_real, norm

# Measured on five pretrained models: no healthy op exceeded 1e-6 in float32 or 2.5e-3 in float16, and no op with a
# bug of 1% was below 4.7e-3. One rounding to bfloat16 costs 1.7e-3, and its tolerance is two whole ulps, so 3% shows.
OP_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
ELEMENT_MARGIN = 8
"""One element may be this many times as far off as the whole. Noise that is evenly spread stays within six."""


def denormal_step(dtype: torch.dtype) -> float:
    """The distance between two denormals: what rounding costs a value that is too small for a relative tolerance."""
    return float(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)


def one_op(result: Tensor, coarsest_input: torch.dtype | None = None) -> Policy:
    """Returns the tolerances for one op of a running model, against the same call in higher precision."""
    dtype = result.dtype.to_real()
    if dtype not in OP_TOLERANCES:
        return Policy(result.dtype)
    tolerance, step = max(OP_TOLERANCES[dtype], OP_TOLERANCES[coarsest_input or dtype]), denormal_step(dtype)
    return Policy(
        result.dtype,
        norm=tolerance,
        norm_slack=step * math.sqrt(result.numel()),
        element=ELEMENT_MARGIN * tolerance,
        scale="nearby",
        element_slack=ELEMENT_MARGIN * step,
        flushes=True,
    )


def one_op_in_place(policy: Policy, expected: Tensor, before: Tensor) -> Policy:
    """An optimizer's step is far smaller than the weight, so the tolerance applies to the step, plus four ulps."""
    if not (policy.norm and policy.dtype and (size := norm(expected))):
        return policy
    on_the_step = policy.norm * norm(expected - before) / size + 4 * torch.finfo(policy.dtype).eps
    return replace(policy, norm=min(policy.norm, on_the_step))


LAYER_ELEMENT_MARGIN = 3
"""A layer's inputs are our own, and well scaled. This is six ulps in bfloat16, where healthy kernels reach three."""
BACKWARD_SLACK = 2
"""Gradients start from rounded results, and libraries add their partial sums atomically, in half precision."""
ATTENTION_SLACK = 2
"""Its kernels round the probabilities between the two products, and unfused ones the scores too."""


def for_layer(tolerance: float, scale: Tensor | float, size: float) -> Policy:
    """Returns the tolerances for a layer at a real model's size.

    `scale` is that of an element's terms, and `size` the norm to judge on.
    """
    return Policy(norm=0.0, norm_slack=tolerance * size, element=LAYER_ELEMENT_MARGIN * tolerance, scale=scale)


def for_block(usual: Tensor, exact: Tensor, tolerance: float) -> Policy:
    """Returns the tolerances for a few ops together.

    They are one op's, plus four times the error of `usual`, the CPU's result in that dtype.

    Scripts carry this function's source.
    """
    if not usual.is_floating_point() or not usual.numel():
        return Policy(usual.dtype)
    noise = as_real(usual - exact).nan_to_num(0, 0, 0)
    slack = tolerance * norm(exact) / math.sqrt(exact.numel()) + 4 * float(noise.abs().max())
    return Policy(usual.dtype, norm=tolerance, norm_slack=4 * norm(noise), element=tolerance, element_slack=slack)


# A coarse gate: whole healthy models reach 4.9e-3 in float16, while bugs start at 2.9e-4.
OUTPUT_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}
# One ReLU that changes sign moves a healthy float32 gradient by up to 1%, so finer bugs are for the check of each op.
GRADIENT_TOLERANCES = {torch.float32: 0.05, torch.float16: 0.15, torch.bfloat16: 0.4}
FLIPS_IN_HALF = 0.1
"""The share of an integer output that may differ, since in half precision a near tie may fall either way."""


def whole_model(tolerance: float, dtype: torch.dtype | None = None, slack: float = 0.0) -> Policy:
    """Returns the tolerances for an output, a gradient or a buffer of a model. `slack` is an L2 distance.

    A model amplifies rounding unevenly, so an element is judged on the scale of the largest.
    """
    element = ELEMENT_MARGIN * tolerance
    return Policy(dtype, norm=tolerance, norm_slack=slack, element=element, scale="largest", element_slack=slack)


def against_float32(half: torch.dtype, dtype: torch.dtype) -> Policy:
    """Returns the tolerances for an output of a model in `half`, against the same model in float32.

    A sharp softmax lets rounding move a few of its elements a long way.
    """
    policy = whole_model(OUTPUT_TOLERANCES[half], dtype)
    return replace(policy, element=max(policy.element, 0.25))


def plausible(dtype: torch.dtype) -> Policy:
    """Returns tolerances that only keep garbage from being timed.

    They are loose enough for half precision and TF32, which stays as it was set.
    """
    return whole_model(0.1, dtype)


def twin_update(change: Tensor) -> Policy:
    """Returns the tolerances for a float32 weight after a step from equal gradients.

    They are 1% of the step, and the weight's own rounding.
    """
    largest = float(change.abs().max()) if change.numel() else 0.0
    return replace(whole_model(1e-6), norm_slack=0.01 * norm(change), element_slack=ELEMENT_MARGIN * 0.01 * largest)


OPTIMIZER = whole_model(1e-3)
"""For an optimizer alone. Its rate is chosen so that the updates stand out from the rounding of the weights."""
MUON = whole_model(0.1)
"""Muon orthogonalises in bfloat16."""
DDP_TOLERANCE = OP_TOLERANCES[torch.float32]
"""For a small, smooth model on one kind of GPU, where only the order of sums differs. On CPUs it is below 1e-6."""
