"""Finds the reference and the tolerance for each value of one case, and has the judge compare them."""

import contextlib
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial, reduce
from typing import Any

import torch

from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.numerics.compare import Difference, Policy, as_real, compare, within
from pytest_amdgpu.numerics.rounding import RoundEveryOp, jittered, shortened
from pytest_amdgpu.suites.ops import tolerance, traits
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.cpu_bugs import Decomposed
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, Jitter, Observation, observe

_STRAGGLERS = 100
"""One wrong element in this many, or fewer, may be chance."""
_LARGEST_TO_REDRAW = 2**14
_LARGEST_TO_DECOMPOSE = 2**11
"""Some decompositions, such as cumsum's, take the square of their input in memory."""


class Reference:
    """The expected values of one case, against which a device's are judged.

    Most results equal the CPU's in the same dtype, so the float64 runs are made only when needed.
    """

    def __init__(self, entry: Entry, case: Case, native: Observation) -> None:
        self.entry, self.case, self.native = entry, case, native
        self.max_abs_error = self.max_rel_error = 0.0
        self._draws: list[dict[str, torch.Tensor]] = []
        self._scan_errors: dict[tuple[object, ...], torch.Tensor] = {}
        self._normwise = entry.listing.category in ("linalg", "fft") or traits.hides_its_steps(entry.name)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(0)

    @cached_property
    def _input_dtype(self) -> torch.dtype | None:
        return tolerance.coarsest(x.base.dtype for x in self.case.operands)

    def dtype_for(self, name: str) -> torch.dtype | None:
        """The dtype whose precision applies. Invariants are computed in float64 from coarser results."""
        own = self.native.values[name].dtype
        if not (own.is_floating_point or own.is_complex):
            return None
        if self.case.backward:
            return tolerance.coarsest([own, *self.native.dtypes, self._input_dtype or own])
        return tolerance.coarsest([own, *(self.native.dtypes if self.entry.invariants.outputs else ())])

    def difference(self, name: str, actual: torch.Tensor) -> Difference:
        dtype = self.dtype_for(name)
        native, actual = as_real(self.native.values[name]), as_real(actual)
        is_exact = self.entry.listing.exact and not self.case.backward
        if traits.is_bit_exact(self.entry.name):
            difference = compare(actual, native)
        elif dtype is None:
            difference = self._integer_difference(name, native, actual, is_exact)
        elif is_exact:
            difference = compare(actual, native, tolerance.exact_policy(dtype))
        else:
            difference = self._float_difference(name, dtype, native, actual)
        self.max_abs_error = max(self.max_abs_error, difference.largest_error)
        if difference.largest:
            self.max_rel_error = max(self.max_rel_error, min(difference.largest_error / difference.largest, 1e300))
        return difference

    def _float_difference(
        self, name: str, dtype: torch.dtype, native: torch.Tensor, actual: torch.Tensor
    ) -> Difference:
        if native.element_size() == 1:  # float8 has few kernels
            native, actual = native.float(), actual.float()
        denormals = tolerance.denormal_allowance(actual, dtype, self.case.backward)
        policy = tolerance.near_cpu_policy(dtype, denormals)
        difference = compare(actual, native, policy)
        if not difference.wrong:
            return difference
        native, actual = native.double(), actual.double()
        wrong = ~within(actual, native, policy.element * native.abs() + denormals)
        return self._judge(name, dtype, native, actual, wrong, denormals)

    def is_near_cpu(self, name: str, other: torch.Tensor) -> bool:
        """Loosely, since it only tells a sound reference from garbage."""
        native, other = as_real(self.native.values[name]).double(), as_real(other).double()
        share = 0.05 if self.dtype_for(name) in (torch.float16, torch.bfloat16) else 1e-3
        return bool(within(other, native, share * native.abs().nan_to_num(0, 0, 0).max()).all())

    def is_outvoted(self, name: str, actual: torch.Tensor) -> bool:
        """Whether torch's decomposition of the op is far from the CPU's kernel, and gives what the device gave."""
        other = self._run_wide(None, Decomposed()).get(name) if self.case.size <= _LARGEST_TO_DECOMPOSE else None
        if other is None or other.shape != actual.shape or self.is_near_cpu(name, other):
            return False
        other, actual, dtype = as_real(other).double(), as_real(actual).double(), self.dtype_for(name)
        allowed = 0.0
        if dtype:
            largest = float(other.abs().nan_to_num(0, 0, 0).max())
            allowed = tolerance.PRECISIONS[dtype].relative * largest + torch.finfo(dtype).tiny
        return bool(within(actual, other, allowed).all())

    def _judge(
        self,
        name: str,
        dtype: torch.dtype,
        native: torch.Tensor,
        actual: torch.Tensor,
        wrong: torch.Tensor,
        denormals: float,
    ) -> Difference:
        """Widens the tolerance of the `wrong` elements by what rounding does, until they pass or it is clear."""
        reference = _matching(self._wide.get(name), native)
        largest = torch.finfo(dtype).max
        terms = self._terms(native)
        name_of_op = self.entry.name
        atomic = (
            traits.gradient_adds_atomically(name_of_op) if self.case.backward else traits.adds_atomically(name_of_op)
        )
        summation = tolerance.summation_error(dtype, terms, atomic)
        base = tolerance.base_allowance(
            reference,
            (native - reference).abs().nan_to_num(0, 0, 0),
            dtype,
            scale=self._elementwise_scale(native) if terms == 1 and not self._normwise else None,
            summation=summation,
            normwise=self._normwise,
            gradient=self.case.backward,
            denormals=denormals,
        )
        base = base + self._hidden_steps(reference, dtype)
        # Where the CPU's own kernel overflows or loses a NaN, there is no one right answer.
        representable = torch.where(reference.abs() > largest, reference * torch.inf, reference)
        wrong = wrong & ((native.isfinite() & representable.isfinite()) | within(native, representable, 0))
        allowed, moved = base, torch.zeros_like(base)
        draws = self._jittered_runs(name, native, dtype)
        for number in itertools.count():
            overflows = (actual == reference * torch.inf) & (reference.abs() + allowed > largest)
            wrong &= ~(within(actual, reference, allowed) | overflows)
            hopeless = number >= 6 and int(wrong.sum()) > max(8, wrong.numel() // 4)
            stragglers = int(wrong.sum()) * _STRAGGLERS <= wrong.numel() <= _LARGEST_TO_REDRAW
            enough = number >= 2 * tolerance.INPUT_DRAWS and not stragglers
            if not wrong.any() or hopeless or enough or (draw := next(draws, None)) is None:
                break
            if number % 2:  # where rounding alone decides between a number, inf and NaN, any of them is right
                wrong &= (draw.isfinite() == reference.isfinite()) & (draw.isnan() == reference.isnan())
            moved = torch.maximum(moved, (draw - reference).abs().nan_to_num(0, 0, 0))
            if number % 2:
                wrong &= ~tolerance.has_no_digits(moved, reference)
            allowed = base + tolerance.sensitivity_allowance(moved, dtype, summation)
        return compare(actual, reference, Policy(element_slack=allowed.nan_to_num(0, 0, 0), excused=~wrong))

    def _hidden_steps(self, reference: torch.Tensor, dtype: torch.dtype) -> float:
        if dtype == torch.float64:
            return 0.0
        if self.case.backward and "scaled_dot_product" in self.entry.name:
            return tolerance.attention_cancellation(*(operand.value for operand in self.case.args[:3]))
        if self.entry.listing.category == "recurrent" and "Cell" not in self.entry.name:
            return tolerance.RECURRENT_SHARE * float(reference.abs().nan_to_num(0, 0, 0).max())
        return 0.0

    def _integer_difference(self, name: str, native: torch.Tensor, actual: torch.Tensor, exact: bool) -> Difference:
        if native.shape != actual.shape:
            return compare(actual, native)
        wrong = native != actual
        allowed = torch.zeros(native.shape, dtype=torch.float64)
        if traits.truncates_to_integer(self.entry.name):
            allowed = tolerance.truncation_allowance(native.double())
            wrong &= ~within(actual.double(), native.double(), allowed) & (native.double().abs() < 2**62)
        elif self._input_dtype and not exact:
            # A count or a choice that was made by comparing rounded numbers may go either way near a boundary.
            wrong &= actual.double() != _matching(self._wide.get(name), native.double())
            draws = self._jittered_runs(name, native.double(), self._input_dtype)
            for draw in itertools.islice(draws, 2 * tolerance.INPUT_DRAWS):
                wrong &= actual.double() != draw
        return compare(actual, native, Policy(element_slack=allowed, excused=~wrong))

    @cached_property
    def _wide(self) -> dict[str, torch.Tensor]:
        return self._run_wide(None)

    def _jittered_runs(self, name: str, like: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        dtype = tolerance.coarsest([dtype, self._input_dtype or dtype]) or dtype
        jitter = partial(jittered, size=tolerance.jitter_size(dtype, self._normwise), generator=self._generator)
        for number in range(2 * tolerance.MOST_DRAWS):
            if number == len(self._draws) and number % 2 == 0:
                self._draws.append(self._run_wide(jitter))
            elif number == len(self._draws):
                rounding = RoundEveryOp(dtype, jitter, self._generator, self._scan_errors)
                self._draws.append(self._run_wide(partial(shortened, dtype=dtype), rounding))
            yield _matching(self._draws[number].get(name), _matching(self._wide.get(name), like))

    def _run_wide(
        self, jitter: Jitter | None, within: AbstractContextManager[Any] | None = None
    ) -> dict[str, torch.Tensor]:
        torch.set_default_dtype(torch.float64)  # for ops that make floats from integers
        try:
            with contextlib.suppress(Exception):  # jitter can leave an op's domain
                changed = self.native.changed
                return observe(
                    self.entry,
                    self.case,
                    CPU,
                    wide=True,
                    jitter=jitter,
                    within=within,
                    changed=changed,
                    values_only=True,
                ).values
        finally:
            torch.set_default_dtype(torch.float32)
        return {}

    def _terms(self, result: torch.Tensor) -> int:
        """An upper bound on the number of terms that one element of a result adds up."""
        largest = max((operand.value.numel() for operand in self.case.operands), default=1)
        if self.entry.listing.category != "elementwise":
            return max(largest, 2)
        return 1 if not self.case.backward or result.numel() >= largest else largest

    def _elementwise_scale(self, result: torch.Tensor) -> torch.Tensor | float:
        # Forward terms are no larger than small inputs. Gradient formulas multiply a saturated term by the input.
        low, high = (1, 1e4) if self.case.backward else (0, 1)
        inputs = [x.value for x in self.case.operands if x not in leaves(self.case.kwargs.get("out"))]
        with contextlib.suppress(RuntimeError, TypeError):
            sizes = [x.double().abs().nan_to_num(1).clamp(low, high) for x in inputs]
            return reduce(torch.maximum, sizes).expand(result.shape)
        return 1.0


def _matching(wide: torch.Tensor | None, native: torch.Tensor) -> torch.Tensor:
    """The float64 result, or the CPU's own where float64 has none of that shape."""
    return as_real(wide).double() if wide is not None and as_real(wide).shape == native.shape else native
