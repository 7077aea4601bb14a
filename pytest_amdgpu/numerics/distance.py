"""How far a result is from its reference, as one number."""

import math
from dataclasses import dataclass

import torch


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


def output_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """For anything that a model returns. For integers it is the share of elements that differ."""
    if found.shape != wanted.shape:
        return math.inf
    found, wanted = found.detach().cpu().to_dense(), wanted.to_dense()
    if wanted.is_complex():
        found, wanted = torch.view_as_real(found.resolve_conj()), torch.view_as_real(wanted.resolve_conj())
    if not wanted.is_floating_point():
        return float((found != wanted).sum()) / max(wanted.numel(), 1)
    # Masked logits, at the dtype's minimum, would drown every other value.
    masked = (found == torch.finfo(found.dtype).min) & (wanted == torch.finfo(wanted.dtype).min)
    return relative_error(found.masked_fill(masked, 0), wanted.masked_fill(masked, 0))


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    limit: float

    @property
    def is_wrong(self) -> bool:
        return self.error > self.limit

    def __str__(self) -> str:
        return f"{self.name} {in_words(self.error)}"


def compare_output(found: torch.Tensor, wanted: torch.Tensor, limit: float, name: str = "output") -> Comparison:
    return Comparison(name, output_error(found, wanted), limit)


def in_words(error: float) -> str:
    return f"is {100 * error:.3g}% off" if math.isfinite(error) else "has the wrong shape, or a wrong NaN or infinity"
