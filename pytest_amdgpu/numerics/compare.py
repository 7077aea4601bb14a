"""The one judge of tensors: every suite and check calls `compare`, with a policy from `policies.py`.

Scripts carry this module's source, so it imports nothing of ours. All of it runs on the CPU, since a broken device's
reductions would pass any check.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["wrong_dtype", "wrong_shape", "wrong_non_finite", "wrong_values", "changes_input"]
"""Each is also the code of a `Cause`."""

_WORTH_VECTORISING = 2**13
_AT_ONCE = 2**17
"""So many elements stay in the cache, and a float32 total still takes in the smallest of them."""


@dataclass(frozen=True)
class Policy:
    """How far a result may be from its reference. By default it has to be equal.

    Under every policy the dtype, the shape and the kind of each non-finite value have to be right.
    """

    dtype: torch.dtype | None = None
    """The dtype that the result must have, if the reference was computed in another."""
    norm: float | None = None
    """The tolerance on the L2 error, as a share of the reference's norm. None if that on elements implies it."""
    norm_slack: float = 0.0
    element: float = 0.0
    """The tolerance on one element, as a share of its own size or of `scale`, whichever is larger."""
    scale: Tensor | float | Literal["nearby", "largest"] = 0.0
    element_slack: Tensor | float = 0.0
    flips: float = 0.0
    """The share of an integer result's elements that may differ."""
    flushes: bool = False
    """Whether zero may stand for a denormal."""
    excused: Tensor | None = None
    """The elements that the caller has found to have no one right answer."""


EXACT = Policy()


@dataclass(frozen=True)
class Difference:
    """How a result compares with its reference. It has no `kind` if the result is within tolerance."""

    kind: Kind | None = None
    error: float = 0.0
    """Relative to the reference: in norm if the policy has one, or else by the largest values. For integers it is the
    share that differ. It is infinite for a wrong dtype, shape, NaN or infinity."""
    largest_error: float = 0.0
    largest: float = 0.0
    """The size of the reference's largest finite element."""
    words: str = ""
    """They follow the result's name in a sentence."""
    wrong: int = 0
    """The number of wrong elements. If there are any, the remaining fields describe the one that is furthest out."""
    total: int = 0
    index: tuple[int, ...] = ()
    expected: float = 0.0
    actual: float = 0.0
    allowed: float = 0.0

    @property
    def is_wrong(self) -> bool:
        return self.kind is not None


_SAME = Difference()


@dataclass(frozen=True)
class Sizes:
    """The sizes of a floating-point reference and of a result's errors. Those of a tensor's parts add up."""

    count: int = 0
    largest: float = 0.0
    largest_error: float = 0.0
    norm: float = 0.0
    error_norm: float = 0.0
    has_wrong_non_finite: bool = False

    def __add__(self, other: "Sizes") -> "Sizes":
        return Sizes(
            self.count + other.count,
            max(self.largest, other.largest),
            max(self.largest_error, other.largest_error),
            math.hypot(self.norm, other.norm),
            math.hypot(self.error_norm, other.error_norm),
            self.has_wrong_non_finite or other.has_wrong_non_finite,
        )

    def measured(self, policy: Policy) -> Difference:
        """The figures of a comparison, before any verdict."""
        apart, size = (self.largest_error, self.largest) if policy.norm is None else (self.error_norm, self.norm)
        return Difference(None, apart / size if size else math.inf if apart else 0.0, self.largest_error, self.largest)

    def exceed_norm(self, policy: Policy) -> bool:
        return policy.norm is not None and self.error_norm > policy.norm * self.norm + policy.norm_slack

    def are_within(self, policy: Policy) -> bool:
        """Whether the result passes without a look at any single element."""
        if self.has_wrong_non_finite or self.exceed_norm(policy):
            return False
        scale = policy.scale
        if isinstance(scale, str):
            scale = self.largest if scale == "largest" else self.norm / math.sqrt(self.count)
        return self.largest_error <= policy.element * _least(scale) + _least(policy.element_slack)


def compare(actual: Tensor, expected: Tensor, policy: Policy = EXACT) -> Difference:
    """Judges a tensor's dtype, shape and values against the expected one's, within the policy's tolerances."""
    form = compare_form(actual, policy.dtype or expected.dtype, expected.shape)
    if form.is_wrong or not expected.numel():
        return form
    actual, expected = as_real(actual.detach().cpu().to_dense()), as_real(expected.detach().cpu().to_dense())
    if actual.is_floating_point():
        return _compare_floats(actual, expected, policy)
    return _compare_integers(actual, expected, policy)


def compare_form(actual: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Difference:
    """Judges only a tensor's dtype and shape."""
    if actual.dtype != dtype:
        return Difference("wrong_dtype", math.inf, words=f"is {actual.dtype}, and should be {dtype}")
    if actual.shape != shape:
        return Difference("wrong_shape", math.inf, words=f"has the shape {list(actual.shape)}, not {list(shape)}")
    return _SAME


def compare_input(afterwards: Tensor, before: Tensor) -> Difference:
    """Judges a tensor that an op was only meant to read. No policy lets it change."""
    afterwards = afterwards.detach().cpu()
    if identical(afterwards, before):
        return _SAME
    difference = compare(afterwards, before)
    return replace(difference, kind="changes_input") if difference.is_wrong else difference


def _compare_integers(actual: Tensor, expected: Tensor, policy: Policy) -> Difference:
    differs = actual != expected
    if not differs.any():
        return _SAME
    errors = (actual.double() - expected.double()).abs_()
    measured = Difference(None, int(differs.sum()) / differs.numel(), float(errors.max()), _largest(expected.double()))
    wrong = differs if policy.excused is None else differs & ~policy.excused
    if int(wrong.sum()) <= policy.flips * wrong.numel():
        return measured
    return _with_worst_element(measured, actual, expected, wrong, errors, policy.element_slack)


def sizes_of(actual: Tensor, expected: Tensor, policy: Policy) -> Sizes:
    """Measures two float tensors of one shape a part at a time, which takes no memory to speak of."""
    total = Sizes()
    for found, wanted in zip(*(x.reshape(-1).split(_AT_ONCE) for x in (actual, expected)), strict=True):
        total += _sizes(*_errors(found, wanted, policy), policy) if wanted.numel() else Sizes()
    return total


def _sizes(
    errors: Tensor, wanted: Tensor, largest: float, largest_error: float, non_finite: Tensor | None, policy: Policy
) -> Sizes:
    needs_norms = policy.norm is not None or isinstance(policy.scale, str)
    size = _norm(wanted, largest) if needs_norms else 0.0
    apart = _norm(errors, largest_error) if needs_norms and largest_error else 0.0
    return Sizes(wanted.numel(), largest, largest_error, size, apart, non_finite is not None)


def _compare_floats(actual: Tensor, expected: Tensor, policy: Policy) -> Difference:
    is_large = actual.numel() > _AT_ONCE and actual.is_contiguous() and expected.is_contiguous()
    if is_large and policy.excused is None and (whole := sizes_of(actual, expected, policy)).are_within(policy):
        return whole.measured(policy)
    errors, wanted, largest, largest_error, non_finite = _errors(actual, expected, policy)
    whole = _sizes(errors, wanted, largest, largest_error, non_finite, policy)
    measured = whole.measured(policy)
    if non_finite is not None:
        return _with_worst_element(replace(measured, error=math.inf), actual, expected, non_finite, non_finite, 0.0)
    if whole.exceed_norm(policy):
        return replace(measured, kind="wrong_values", words=in_words(measured.error))
    if whole.are_within(policy):
        return measured
    scale = largest if policy.scale == "largest" else policy.scale
    sizes = nearby(wanted) if isinstance(scale, str) else wanted.abs().clamp_(min=scale)
    allowed = sizes.mul_(policy.element).add_(policy.element_slack)
    wrong = errors.abs_() > allowed
    if policy.excused is not None:
        wrong &= ~policy.excused
    return _with_worst_element(measured, actual, expected, wrong, errors, allowed) if wrong.any() else measured


def _errors(actual: Tensor, expected: Tensor, policy: Policy) -> tuple[Tensor, Tensor, float, float, Tensor | None]:
    """The errors and the reference, with zeros where they have no size; the largest of the reference and of the
    errors; and where a NaN or an infinity is wrong or missing, if anywhere."""
    limits = torch.finfo(actual.dtype)
    working = torch.float64 if actual.dtype == torch.float64 else torch.float32
    wanted = expected.to(working)
    errors = actual.to(working, copy=True).sub_(wanted)
    largest, largest_error, non_finite = _largest(wanted), _largest(errors), None
    if not (largest < 0.99 * limits.max and math.isfinite(largest_error)):
        found = actual.to(working)
        same = (found == wanted) | (found.isnan() & wanted.isnan())
        # A value that the dtype can't hold rounds to infinity, and one near its limit may.
        same |= (found == wanted * math.inf) & (wanted.abs() * (1 + policy.element) > limits.max)
        finite = found.isfinite() & wanted.isfinite()
        # Masked logits, at the dtype's minimum, would drown every other value.
        least = torch.finfo(expected.dtype).min if expected.is_floating_point() else limits.min
        masked = (found == limits.min) & ((expected == least) | (wanted.to(actual.dtype).to(working) == found))
        wrong = ~(finite | same | masked)
        if policy.excused is not None:
            wrong &= ~policy.excused
        non_finite = wrong if wrong.any() else None
        errors, wanted = (x.masked_fill(~finite | masked, 0).nan_to_num_() for x in (errors, wanted))
        largest, largest_error = _largest(wanted), _largest(errors)
    # Only a small result can owe much of its error to flushing, which spares the others these passes.
    if policy.flushes and largest_error and limits.tiny > limits.eps * largest / math.sqrt(wanted.numel()):
        errors.masked_fill_((actual == 0) & (wanted.abs() < limits.tiny * (1 + policy.element)), 0)
        largest_error = _largest(errors)
    return errors, wanted, largest, largest_error, non_finite


def _with_worst_element(
    measured: Difference, actual: Tensor, expected: Tensor, wrong: Tensor, errors: Tensor, allowed: Tensor | float
) -> Difference:
    allowed = torch.as_tensor(allowed, dtype=torch.float64).nan_to_num(0, 0, 0).expand(wrong.shape)
    excess = (errors[wrong].double() / (allowed[wrong] + 1e-300)).nan_to_num(1e308, 1e308)
    index = tuple(wrong.nonzero()[excess.argmax()].tolist())
    found, wanted, count = actual[index].item(), expected[index].item(), len(excess)
    shown = [f"{value:.9g}" if isinstance(value, float) else str(value) for value in (found, wanted)]
    values = f"at {list(index)} it is {shown[0]}, and should be {shown[1]}"
    return replace(
        measured,
        kind="wrong_values" if math.isfinite(found) and math.isfinite(wanted) else "wrong_non_finite",
        words=f"is wrong in {count:,} of {wrong.numel():,} elements: {values}",
        wrong=count,
        total=wrong.numel(),
        index=index,
        expected=wanted,
        actual=found,
        allowed=float(allowed[index]),
    )


def nearby(tensor: Tensor) -> Tensor:
    """Estimates, for each element, the size of the terms that it is made of, even if they cancel in it.

    That is the largest of its own size, the RMS of each line of the tensor that passes through it, and that of all.
    """
    sizes = tensor.abs()
    if not (largest := _largest(sizes)):
        return sizes
    squares = (sizes / largest).square_()
    for dims in (*range(tensor.dim()), None):
        sizes = torch.maximum(sizes, squares.mean(dims, keepdim=True).sqrt_().mul_(largest))
    return sizes


def within(actual: Tensor, expected: Tensor, allowed: Tensor | float) -> Tensor:
    """Which elements are that near to the reference, or are the same NaN or infinity."""
    error = (actual - expected).abs_()
    close = error <= allowed
    if not error.numel() or math.isfinite(error.amax()):  # so neither has a NaN or an infinity
        return close | (error == 0)
    return (close & expected.isfinite()) | (actual == expected) | (actual.isnan() & expected.isnan())


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on the CPU are equal, taking all NaNs for one value."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = as_real(first), as_real(second)
    if first.numel() >= _WORTH_VECTORISING and first.stride() == second.stride() and first.layout == torch.strided:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
        one, other = (x.detach().resolve_neg().view(bits).numpy(force=True) for x in (first, second))
        same_bits = (one == other).all()  # several times as fast as torch.equal
    else:
        same_bits = torch.equal(first, second)
    return bool(same_bits or ((first == second) | ((first != first) & (second != second))).all())


def norm(tensor: Tensor) -> float:
    """The L2 norm of the finite elements."""
    if not tensor.numel():
        return 0.0
    tensor = as_real(tensor.detach())
    tensor = tensor if tensor.dtype == torch.float64 else tensor.float()
    if not math.isfinite(largest := _largest(tensor)):
        return norm(tensor.nan_to_num(0, 0, 0))
    return _norm(tensor, largest)


def distance(actual: Tensor, expected: Tensor) -> float:
    """The L2 distance. It is infinite for another shape, or for a wrong NaN or infinity."""
    if actual.shape != expected.shape:
        return math.inf
    if not actual.numel():
        return 0.0
    actual, expected = as_real(actual.detach().cpu()), as_real(expected.detach())
    actual = actual if actual.is_floating_point() else actual.double()
    errors, _, _, largest_error, non_finite = _errors(actual, expected, EXACT)
    return _norm(errors, largest_error) if non_finite is None else math.inf


def in_words(error: float) -> str:
    """Words a relative error, to follow the name of what is wrong."""
    return f"is {100 * error:.3g}% off" if math.isfinite(error) else "is not zero, and should be"


def as_real(tensor: Tensor) -> Tensor:
    """Views a complex tensor as pairs of real numbers, and returns any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _largest(tensor: Tensor) -> float:
    """NaN if any element is."""
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))


def _least(bound: Tensor | float | str) -> float:
    return bound if isinstance(bound, float | int) else 0.0


def _norm(tensor: Tensor, largest: float) -> float:
    if largest and not 1e-12 < largest < 1e12:  # the squares would leave the dtype's range
        return largest * _norm(tensor.double() / largest, 1.0)
    if tensor.numel() <= _AT_ONCE:
        return float(torch.linalg.vector_norm(tensor))
    return math.hypot(*(float(torch.linalg.vector_norm(part)) for part in tensor.reshape(-1).split(_AT_ONCE)))
