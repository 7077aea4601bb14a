"""How far a result is from its reference, as one number, and how far it may be."""

import math

import torch

# Measured on five pretrained models: no healthy op exceeded 1e-6 in float32 or 2.5e-3 in float16, and no op with a
# fault of 1% was below 4.7e-3. One rounding to bfloat16 costs 1.7e-3, and its limit is two whole ulps, so 3% shows.
OP_LIMITS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
# A coarse gate: whole healthy models reach 4.9e-3 in float16, while faults start at 2.9e-4.
OUTPUT_LIMITS = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double().nan_to_num(0, 0, 0)))


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 distance; infinite if the shapes differ, or where only one of the two is finite."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu(), expected.detach()
    finite = actual.isfinite()
    # A reference that the result's dtype can't hold rounds to infinity there, and one near the limit may.
    if not finite.all() or not expected.isfinite().all():
        limit = torch.finfo(actual.dtype).max * 0.99 if actual.is_floating_point() else math.inf
        if (~finite & (expected.abs() < limit)).any() or (finite & ~expected.isfinite()).any():
            return math.inf
    return norm(actual.double() - expected.double())


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    apart, size = distance(actual, expected), norm(expected)
    return apart / size if size else math.inf if apart else 0.0


def in_words(error: float) -> str:
    return f"is {100 * error:.3g}% off" if math.isfinite(error) else "has the wrong shape, or a wrong NaN or infinity"
