"""Compares one call's results with a reference in higher precision."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.parity.accumulation import in_own_dtype
from pytest_amdgpu.checks.parity.meaning import meaning_of
from pytest_amdgpu.checks.parity.repeated_indices import settled
from pytest_amdgpu.checks.parity.results import Place, Results, as_list, by_place, written_by
from pytest_amdgpu.checks.parity.saved import run_on_cpu
from pytest_amdgpu.numerics.distance import distance, norm
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked
from pytest_amdgpu.numerics.limits import (
    CANCELLATION_MARGIN,
    DRIFT_MARGIN,
    LEAST_INNER_ROUNDING,
    OP_LIMITS,
    UPDATE_ULPS,
)
from pytest_amdgpu.numerics.references import reference_for
from pytest_amdgpu.numerics.references.attention import BIAS_NAMES

_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_LAWFUL_RUNS = 8
# Of the ops with a reference, the CPU can run these without trusting what the device saved.
_ALSO_THE_CPUS = re.compile(r"^_?(native_\w+|batch)_norm|for_cpu")


@dataclass(frozen=True)
class Mismatch:
    place: Place
    dtype: torch.dtype
    error: float


def precision_of(arguments: dict[str, Any]) -> torch.dtype:
    """The coarsest of the inputs' dtypes."""
    dtypes = {x.dtype for x in tensors_in(arguments) if x.dtype in OP_LIMITS}
    return max(dtypes, key=OP_LIMITS.__getitem__, default=torch.float32)


class Judgement:
    """Raises Unchecked if there is no reference, and Violation for a result that no tolerance could excuse."""

    def __init__(self, call: HostCall, returned: list[Any], written: Results, updated: Results) -> None:
        """`updated` has the earlier values of the results that were changed in place."""
        self._call, self._updated = call, updated
        self._reference = reference_for(call.op)
        self._generator = torch.Generator().manual_seed(0)
        self._actual = by_place(enumerate(meaning_of(call, returned))) | written
        self._returned = returned
        self._width, self._wide, self._expected = self._in_highest_precision()
        self.gap = self._wide.gap
        self.is_a_race = False
        """Whether different values were written to one place."""
        first = 0, 0
        both = first in self._actual and first in self._expected
        if both and (result := settled(call, self._actual[first], self._expected[first])) is not None:
            self._actual[first], self.is_a_race = result, True

    def mismatch(self) -> Mismatch | None:
        for place, expected in self._expected.items():
            actual = self._actual.get(place)
            if actual is None and isinstance(place[0], int) and expected.numel() and self._is_owed(place):
                return Mismatch(place, self._call["precision"], math.inf)
            if actual is not None and (error := self._error(place, actual)) is not None:
                if self._reference and not self._has_finite_inputs():
                    raise Unchecked("its inputs are not finite")
                return Mismatch(place, actual.dtype, error)
        return None

    def _is_owed(self, place: Place) -> bool:
        """A gradient may be missing if it is zero, or belongs to a weight that the layer lacks."""
        return place == (0, 0) and bool(self._expected[place].any())

    def _has_finite_inputs(self) -> bool:
        """What infinities become depends on the algorithm. Saved values don't count, so that garbage is caught."""
        names = ("input", "self", "query", "key", "value", "weight", "hx", "cx", "input_gates", "hidden_gates")
        given = [self._call.first(name) for name in names]
        given += [value for name, value in self._call.arguments.items() if name.startswith("grad")]
        biases = tensors_in(self._call.first(*BIAS_NAMES))
        return all(x.isfinite().all() for x in tensors_in(given)) and not any(x.isnan().any() for x in biases)

    def _error(self, place: Place, actual: Tensor) -> float | None:
        """None for a result that a healthy kernel could give."""
        dtype = actual.real.dtype if actual.is_complex() else actual.dtype
        limit = OP_LIMITS.get(dtype, 0.0)
        if limit and self._reference:
            limit = max(limit, OP_LIMITS[self._call["precision"]])
        actual = _real(actual)
        expected = self._aligned(place, self._expected[place], actual)
        apart, size = distance(actual, expected), norm(expected.double().masked_fill(self._undefined(place), 0))
        allowed = limit * size
        if limit and (before := self._updated.get(place)) is not None and _real(before).shape == expected.shape:
            # An optimizer's step is far smaller than the weight, so the limit applies to the step.
            step = norm(expected - _real(before))
            allowed = min(allowed, limit * step + UPDATE_ULPS * torch.finfo(dtype).eps * size)
        if limit:
            allowed += _underflow(dtype) * math.sqrt(actual.numel())
        if apart <= allowed or self._is_lawful(place, actual, expected, allowed):
            return None
        return apart / size if size else math.inf

    def _undefined(self, place: Place) -> Tensor:
        return next((mask for at, mask in self._wide.undefined.items() if at == place[0]), torch.tensor(False))

    def _aligned(self, place: Place, value: Tensor, actual: Tensor) -> Tensor:
        value = _real(value)
        if self._reference and value.numel() == actual.numel() and value.squeeze().shape == actual.squeeze().shape:
            value = value.reshape(actual.shape)  # the libraries add and drop axes of length one in their states
        if value.shape != actual.shape or not self._undefined(place).any():
            return value
        return torch.where(self._undefined(place), actual.nan_to_num(0, 0, 0).to(value.dtype), value)

    def _is_lawful(self, place: Place, actual: Tensor, expected: Tensor, allowed: float) -> bool:
        """Where terms cancel, a healthy kernel is beyond the limit. Then it is held to what rounding can do."""
        centres, radius, drift = [expected], 0.0, 0.0
        if place in self._own:
            centres.append(self._aligned(place, self._own[place], actual))
            if not self._reference:
                radius = _finite_or_zero(distance(centres[1].to(actual.dtype), expected))
        if not actual.is_floating_point():
            return min(distance(actual, centre) for centre in centres) == 0 or distance(actual, expected) <= radius
        apart, centre = min(((distance(actual, centre), centre) for centre in centres), key=lambda pair: pair[0])
        if apart <= allowed or distance(actual, expected) <= CANCELLATION_MARGIN * radius:
            return True
        for run in self._lawful_runs():
            if place not in run:
                continue
            other = self._aligned(place, run[place], actual)
            if math.isinf(apart) and distance(actual, other) <= allowed:  # both overflow inside
                return True
            radius = max(radius, _finite_or_zero(distance(other, expected)))
            drift = max(drift, _along(other, expected))
            # Rounding points every way. An error along the result itself is systematic, however small beside the noise.
            measurable = self._reference is not None and radius < norm(expected) / 4
            systematic = measurable and _along(actual, centre) > allowed + DRIFT_MARGIN * drift
            if apart <= CANCELLATION_MARGIN * radius and not systematic:
                return True
        return False

    def _in_highest_precision(self) -> tuple[torch.dtype | None, HostCall, Results]:
        """Some of the CPU's kernels insist on float32 for a scale or a counter, or on their own dtypes."""
        given = torch_private.tree_leaves([self._call.arguments, self._returned])
        dtypes = {x.dtype if isinstance(x, Tensor) else x for x in given if isinstance(x, Tensor | torch.dtype)}
        widths: list[torch.dtype | None] = [torch.float32, None]
        if dtypes & {*_COMPLEX, *_COMPLEX.values()}:
            widths.insert(0, torch.float64)
        refusals = []
        for width in widths[:1] if self._reference else widths:
            call = self._changed(partial(_widened, width))
            try:
                return width, call, self._run(call)
            except _REFUSALS as refusal:
                refusals.append(refusal)
        if isinstance(refusals[0], NotImplementedError):
            raise Unchecked("the CPU has no such kernel, and there is no other reference")
        raise Unchecked(f"the reference refused it: {str(refusals[0]).strip().partition(chr(10))[0]:.120}")

    def _changed(self, change: Callable[[Any], Any]) -> HostCall:
        arguments, remembered = torch_private.tree_map(change, (self._call.arguments, self._call.remembered))
        if self._call.first("half_to_float"):
            arguments["half_to_float"] = arguments["self"].dtype == self._call["self"].dtype
        remembered["precision"] = self._call["precision"]
        return HostCall(self._call.op, arguments, remembered)

    def _run(self, call: HostCall, on_cpus_kernel: bool = False) -> Results:
        if self._reference and not on_cpus_kernel:
            returned = list(self._reference(call))
        else:
            returned = as_list(run_on_cpu(call), call.op)
        written = by_place((name, call.arguments.get(name)) for name in written_by(call.op))
        results = by_place(enumerate(meaning_of(call, returned))) | written
        return {place: result.detach() for place, result in results.items()}

    @cached_property
    def _own(self) -> Results:
        """What the CPU's kernel gives in the call's own dtypes."""
        if self._reference and not _ALSO_THE_CPUS.search(self._call.op._opname):
            return {}
        with contextlib.suppress(*_REFUSALS):
            return self._run(self._changed(partial(_widened, None)), on_cpus_kernel=True)
        return {}

    def _lawful_runs(self) -> Iterator[Results]:
        """Results with the noise of float32 partial sums, and of the roundings inside a fused or accumulating op."""
        terms = max((x.numel() for x in tensors_in(self._call.arguments)), default=1)
        amplitude = torch.finfo(torch.float32).eps * math.sqrt(min(terms, 4096))

        def jittered(value: Any) -> Any:
            value = _widened(self._width, value)
            if isinstance(value, Tensor) and (value.dtype in _COMPLEX or value.is_complex()):
                return value * (1 + amplitude * torch.randn(value.shape, generator=self._generator, dtype=value.dtype))
            return value

        for _ in range(_LAWFUL_RUNS if self._reference else _LAWFUL_RUNS // 2):
            with contextlib.suppress(*_REFUSALS):
                first = self._expected.get((0, 0))
                if first is not None and (total := in_own_dtype(self._call, first, self._generator)) is not None:
                    yield {(0, 0): total}
            with contextlib.suppress(*_REFUSALS):
                yield self._run(replace(self._changed(jittered), rounded=self._rounded))

    def _rounded(self, exact: Tensor, in_accumulator: bool = False) -> Tensor:
        """Rounds a value and its gradient, a little differently each time."""
        precision = self._call["precision"]
        if in_accumulator:
            precision = torch.promote_types(precision, torch.float32)

        def round_once(x: Tensor) -> Tensor:
            amplitude = max(torch.finfo(precision).eps / 2, min(LEAST_INNER_ROUNDING, OP_LIMITS[precision]))
            noise = torch.rand(x.shape, generator=self._generator, dtype=x.dtype) * 2 - 1
            return (x * (1 + amplitude * noise)).to(precision).to(x.dtype)

        result = exact - exact.detach() + round_once(exact.detach())
        if result.requires_grad:
            result.register_hook(round_once)
        return result


def _widened(width: torch.dtype | None, value: Any) -> Any:
    """A copy, with every floating-point dtype replaced by one. So half inputs go with float32 parameters."""
    if isinstance(value, Tensor):
        return value.to(_widened(width, value.dtype), copy=True)
    if width is None or not isinstance(value, torch.dtype):
        return value
    return _COMPLEX[width] if value.is_complex else width if value in OP_LIMITS else value


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in OP_LIMITS else tensor


def _underflow(dtype: torch.dtype) -> float:
    """Denormals may be flushed."""
    return float(torch.finfo(dtype).tiny)


def _finite_or_zero(value: float) -> float:
    return value if math.isfinite(value) else 0.0


def _along(found: Tensor, expected: Tensor) -> float:
    """The length of the part of the error that only rescales the expected result."""
    size = norm(expected)
    if found.shape != expected.shape or not size:
        return 0.0
    return abs(float(((found.double() - expected) * expected).nan_to_num(0, 0, 0).sum())) / size
