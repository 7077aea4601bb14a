"""Judges one call of a running model: finds its reference, and works out what rounding can do to it if need be."""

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
from pytest_amdgpu.base.trees import leaves, tensors_in
from pytest_amdgpu.checks.parity.meaning import meaning_of, settled, specified
from pytest_amdgpu.checks.parity.noise import Noise
from pytest_amdgpu.checks.parity.pooling import with_cpus_ties
from pytest_amdgpu.checks.parity.results import Place, Results, as_list, by_place, host_copy, written_by
from pytest_amdgpu.checks.parity.saved import run_on_cpu
from pytest_amdgpu.numerics import policies
from pytest_amdgpu.numerics.compare import (
    Difference,
    Policy,
    as_real,
    compare,
    compare_form,
    distance,
    identical,
)
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked, Violation
from pytest_amdgpu.numerics.policies import OP_TOLERANCES
from pytest_amdgpu.numerics.references import reference_for
from pytest_amdgpu.numerics.references.attention import BIAS_NAMES
from pytest_amdgpu.numerics.rounding import flushed, in_own_dtype, inside_a_kernel, jittered

_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_RUNS = 8
# Of the ops with a reference, the CPU can run these without trusting what the device saved.
_ALSO_THE_CPUS = re.compile(r"^_?(native_\w+|batch)_norm|for_cpu")
# Whether an overflow comes out of these as NaN or as infinity depends on their padding and on the order of their terms.
_COMBINES_TERMS = re.compile(
    r"mm$|mv$|dot|conv|norm|^var|^std|avg_pool|upsample|grid_sampler|fft|linalg|lerp|dist|fused|backward|attention"
    r"|sum$|mean$|prod$|_add$|index_put|_reduce$"
)
_PLAIN = {
    *("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "_softmax", "_log_softmax", "cat"),
    *("native_layer_norm", "native_layer_norm_backward", "native_batch_norm", "native_batch_norm_backward"),
}
"""Like the pointwise ops, these have one right answer."""


@dataclass(frozen=True)
class Mismatch:
    place: Place
    dtype: torch.dtype
    difference: Difference


@dataclass(frozen=True)
class _Run:
    """What one run of the call gave."""

    returned: Results
    """Those results that the op specifies, as it returned them."""
    values: Results
    """What they mean, and the arguments that it wrote."""


def precision_of(arguments: dict[str, Any]) -> torch.dtype:
    """The coarsest of the inputs' dtypes."""
    dtypes = {x.dtype for x in tensors_in(arguments) if x.dtype in OP_TOLERANCES}
    return max(dtypes, key=OP_TOLERANCES.__getitem__, default=torch.float32)


class Judgement:
    """Compares the results of one call with its reference, which can be computed before they have arrived."""

    def __init__(self, call: HostCall, result_dtypes: set[torch.dtype]) -> None:
        self.call, self._result_dtypes = call, result_dtypes
        self._reference = reference_for(call.op)
        self.gap = ""
        """Why a part of the results was not checked."""
        self.chose_freely = False
        """Whether the op had several right answers, and may have given another than the CPU's."""

    def anticipate(self) -> None:
        """Computes the reference that `mismatch` will want first. Any failure is left for that to raise."""
        with contextlib.suppress(Exception):
            _ = self._usual or self._widest

    def mismatch(self, returned: list[Any], written: Results, updated: Results) -> Mismatch | None:
        """`updated` has the earlier values of the results that were changed in place.

        Raises Unchecked if there is no reference, and Violation for a result that no tolerance could excuse.
        """
        self._returned, self._written, self._updated = returned, written, updated
        if self._agrees_with_cpu():
            return None
        self._generator = torch.Generator().manual_seed(0)
        self._width, self._wide, self._expected = self._widest
        self.gap = self._wide.gap
        return self._first_mismatch()

    @cached_property
    def _usual(self) -> Results:
        """What the CPU's kernel gives for a plain op in float32. It is empty for any other call."""
        call, op = self.call, self.call.op
        is_plain = op._opname in _PLAIN or torch.Tag.pointwise in op.tags or op._opname.startswith("_foreach_")
        if not is_plain or self._result_dtypes != {torch.float32}:
            return {}
        # BatchNorm's backward runs its forward again, which updates the statistics.
        targets = list(call.arguments) if op._opname == "native_batch_norm_backward" else written_by(op)
        copies = {name: host_copy(call.arguments[name]) for name in targets if name in call.arguments}
        call = replace(call, arguments=call.arguments | copies)
        try:
            returned = as_list(run_on_cpu(call), op)
        except _REFUSALS:
            return {}
        results = by_place(enumerate(specified(call, returned)))
        written = by_place((name, copies.get(name)) for name in written_by(op))
        return results | {place: x for place, x in written.items() if not any(x is y for y in results.values())}

    def _agrees_with_cpu(self) -> bool:
        """The quick way for most calls: a result near the CPU's own passes anyway, and float64 is far slower."""
        if not self._usual:
            return False
        found = by_place(enumerate(specified(self.call, self._returned))) | self._written
        return found.keys() == self._usual.keys() and all(
            identical(found[place], x) or not compare(found[place], x, self._policy(place, x, policies.one_op(x))).kind
            for place, x in self._usual.items()
        )

    def _policy(self, place: Place, expected: Tensor, policy: Policy) -> Policy:
        if (before := self._updated.get(place)) is not None and _plain(before).shape == expected.shape:
            return policies.one_op_in_place(policy, expected, _plain(before))
        return policy

    def _first_mismatch(self) -> Mismatch | None:
        returned = by_place(enumerate(specified(self.call, self._returned)))
        for place, actual in returned.items():
            if (difference := self._form_difference(place, actual)).is_wrong:
                return Mismatch(place, self.call["precision"], difference)
        values = self._values(returned)
        for place, expected in self._expected.values.items():
            if place not in values:
                # A gradient may be missing if it is zero, or belongs to a weight that the layer lacks.
                if place == (0, 0) and expected.any():
                    missing = Difference("wrong_shape", math.inf, words="gives no result")
                    return Mismatch(place, self.call["precision"], missing)
            elif (difference := self._value_difference(place, values[place])).is_wrong:
                if self._reference and not self._has_finite_inputs():
                    raise Unchecked("its inputs are not finite")
                return Mismatch(place, values[place].dtype, difference)
        return None

    def _values(self, returned: Results) -> Results:
        try:
            values = by_place(enumerate(meaning_of(self.call, self._returned))) | self._written
        except (RuntimeError, IndexError):  # the shapes are right, and the CPU's own results were accepted
            raise Violation("gives an index that is out of range") from None
        first, expected = (0, 0), self._expected
        if first in values and first in expected.values:
            values[first] = with_cpus_ties(self.call, values[first], expected.values[first])
            if (result := settled(self.call, values[first], expected.values[first])) is not None:
                values[first], self.chose_freely = result, True
            elif self.call.op._opname == "mode":
                self.chose_freely = any(distance(x, expected.returned[place]) for place, x in returned.items())
        return values

    def _form_difference(self, place: Place, actual: Tensor) -> Difference:
        """Compares the dtype and the shape. The CPU runs the op in its own dtypes only if the inputs leave a doubt."""
        wide = self._expected.returned.get(place)
        if wide is None:
            return Difference()
        given = {x.dtype for x in tensors_in(self.call.arguments) if x.is_floating_point() or x.is_complex()}
        asked = self.call.first("dtype", "out_dtype")
        if self._reference:  # libraries differ in the dtypes of parameters' gradients, and in the axes of states
            if self.call.op._opname == "mkldnn_rnn_layer_backward":  # PyTorch's own, which autograd converts
                given.add(torch.float32)
            usual = place != (0, 0) or actual.dtype in {asked, *given}
            return compare_form(actual, actual.dtype if usual else asked or self.call["precision"], actual.shape)
        if wide.dtype.to_real() not in OP_TOLERANCES:
            usual = actual.dtype == wide.dtype
        else:
            usual = ({asked} if asked else given) == {actual.dtype} and actual.is_complex() == wide.is_complex()
        if usual and actual.shape == wide.shape:
            return Difference()
        if (own := self._own.returned.get(place)) is not None:
            return compare_form(actual, own.dtype, own.shape)
        return compare_form(actual, actual.dtype, wide.shape)

    def _value_difference(self, place: Place, actual: Tensor) -> Difference:
        is_float8, actual = actual.is_floating_point() and actual.dtype not in OP_TOLERANCES, _plain(actual)
        expected = self._aligned(place, self._expected.values[place], actual)
        if (undefined := self._undefined(place)) is not None and expected.shape == actual.shape:
            actual = actual.masked_fill(undefined & actual.isfinite(), 0)
        policy = policies.one_op(actual, self.call["precision"] if self._reference else None)
        if is_float8:  # the reference has rounded it too, so it has to be equal
            policy = Policy(actual.dtype)
        policy = self._policy(place, expected, policy)
        difference = compare(actual, expected, policy)
        if difference.kind == "wrong_non_finite" and self._may_mix_up_overflows(expected):
            overflows = ~actual.isfinite() & ~expected.to(actual.dtype).isfinite()
            actual = torch.where(overflows, expected.to(actual.dtype), actual)
            difference = compare(actual, expected, policy)
        if difference.kind in ("wrong_values", "wrong_non_finite") and self._is_rounding(
            place, actual, expected, policy
        ):
            return Difference()
        return difference

    def _may_mix_up_overflows(self, expected: Tensor) -> bool:
        """Whether NaN and infinity are equally right. They are not where a product only adds a mask of -inf."""
        name, arguments = self.call.op._opname.removesuffix("_"), self.call.arguments
        if not _COMBINES_TERMS.search(name) and not any(x.is_complex() for x in tensors_in(arguments)):
            return False
        terms = {key: value for key, value in arguments.items() if key != "self" or name not in ("addmm", "baddbmm")}
        return bool(expected.isfinite().all()) or not all(_plain(x).isfinite().all() for x in tensors_in(terms))

    def _has_finite_inputs(self) -> bool:
        """What infinities become depends on the algorithm. Saved values don't count, so that garbage is caught."""
        names = ("input", "self", "query", "key", "value", "weight", "hx", "cx", "input_gates", "hidden_gates")
        given = [self.call.first(name) for name in names]
        given += [value for name, value in self.call.arguments.items() if name.startswith("grad")]
        biases = tensors_in(self.call.first(*BIAS_NAMES))
        return all(x.isfinite().all() for x in tensors_in(given)) and not any(x.isnan().any() for x in biases)

    def _undefined(self, place: Place) -> Tensor | None:
        return next((mask for at, mask in self._wide.undefined.items() if at == place[0] and mask.any()), None)

    def _aligned(self, place: Place, value: Tensor, actual: Tensor) -> Tensor:
        value = _plain(value)
        if self._reference and value.numel() == actual.numel() and value.squeeze().shape == actual.squeeze().shape:
            value = value.reshape(actual.shape)  # the libraries add and drop axes of length one in their states
        undefined = self._undefined(place)
        return value if undefined is None else value.masked_fill(undefined, 0)

    def _is_rounding(self, place: Place, actual: Tensor, expected: Tensor, policy: Policy) -> bool:
        """Where terms cancel, a healthy kernel is beyond the tolerance. Then it is held to what rounding can do."""

        def results(runs: Iterator[Results]) -> Iterator[Tensor]:
            aligned = (self._aligned(place, run[place], actual) for run in runs if place in run)
            return (result for result in aligned if result.shape == actual.shape)

        own = next(results(iter([self._own.values])), None)
        if own is not None and identical(actual, own):
            return True
        if not actual.is_floating_point():
            return own is not None and not self._reference and 0 < distance(actual, expected) <= distance(own, expected)
        noise = Noise(actual, expected, policy)
        if own is not None and noise.explains_with_cpus(own, widens=not self._reference):
            return True
        return (
            any(noise.explains_with(other, is_fused=bool(self._reference)) for other in results(self._noisy_runs()))
            or any(map(noise.explains_with_flushed, results(self._flushing_runs())))
            or (noise.explains_the_norm and any(map(noise.explains_elements_with, results(self._ulp_runs()))))
        )

    @cached_property
    def _widest(self) -> tuple[torch.dtype | None, HostCall, _Run]:
        """Some of the CPU's kernels insist on float32 for a scale or a counter, or on their own dtypes."""
        given = [*leaves(self.call.arguments), *self._result_dtypes]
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
        arguments, remembered = torch_private.tree_map(change, (self.call.arguments, self.call.remembered))
        if self.call.first("half_to_float"):
            arguments["half_to_float"] = arguments["self"].dtype == self.call["self"].dtype
        remembered["precision"] = self.call["precision"]
        return HostCall(self.call.op, arguments, remembered)

    def _run(self, call: HostCall, on_cpus_kernel: bool = False) -> _Run:
        if self._reference and not on_cpus_kernel:
            returned = list(self._reference(call))
        else:
            returned = as_list(run_on_cpu(call), call.op)
        written = by_place((name, call.arguments.get(name)) for name in written_by(call.op))
        values = by_place(enumerate(meaning_of(call, returned))) | written
        return _Run(by_place(enumerate(specified(call, returned))), {at: x.detach() for at, x in values.items()})

    @cached_property
    def _own(self) -> _Run:
        """What the CPU's kernel gives in the call's own dtypes."""
        if not self._reference or _ALSO_THE_CPUS.search(self.call.op._opname):
            with contextlib.suppress(*_REFUSALS):
                return self._run(self._changed(partial(_widened, None)), on_cpus_kernel=True)
        return _Run({}, {})

    def _run_on(self, change: Callable[[Tensor], Tensor], rounded: Callable[..., Tensor]) -> Results:
        """The reference, on changed inputs. A change may take them out of the op's domain."""

        def changed(value: Any) -> Any:
            value = _widened(self._width, value)
            is_wide = isinstance(value, Tensor) and value.dtype.to_real() in _COMPLEX
            return change(value) if is_wide else value

        with contextlib.suppress(*_REFUSALS):
            return self._run(replace(self._changed(changed), rounded=rounded)).values
        return {}

    def _jittered_runs(self, size: float, count: int) -> Iterator[Results]:
        """In pairs that move each input both ways, so that one of them crosses any step that is near, as in `floor`."""
        rounded = partial(inside_a_kernel, self.call["precision"], self._generator)
        for number in range(count):
            generator = torch.Generator().manual_seed(number // 2)
            yield self._run_on(partial(jittered, size=size * (-1) ** number, generator=generator), rounded)

    def _noisy_runs(self) -> Iterator[Results]:
        """Results with the noise of float32 partial sums, and of the roundings inside a fused or accumulating op."""
        terms = max((x.numel() for x in tensors_in(self.call.arguments)), default=1)
        size = 1.3 * torch.finfo(torch.float32).eps * math.sqrt(min(terms, 4096))  # its RMS is an ulp for each term
        first = self._expected.values.get((0, 0))
        for run in self._jittered_runs(size, _RUNS):
            with contextlib.suppress(*_REFUSALS):
                if first is not None and (total := in_own_dtype(self.call, first, self._generator)) is not None:
                    yield {(0, 0): total}
            yield run

    def _flushing_runs(self) -> Iterator[Results]:
        """What a GPU gives that takes denormals for zero, as MI200's matrix units do: in its inputs, or inside too."""
        flush = partial(flushed, dtype=self.call["precision"])
        for flushes_inside in (False, True) if self._reference else (False,):
            rounded = partial(inside_a_kernel, self.call["precision"], self._generator, flushes=flushes_inside)
            yield self._run_on(flush, rounded)

    def _ulp_runs(self) -> Iterator[Results]:
        """With inputs that are off by one rounding. A kernel may round a term before it cancels in some element."""
        return self._jittered_runs(torch.finfo(self.call["precision"]).eps / 2, _RUNS // 2)


def _widened(width: torch.dtype | None, value: Any) -> Any:
    """A copy, with every floating-point dtype replaced by one. So half inputs go with float32 parameters."""
    if isinstance(value, Tensor):
        return value.to(_widened(width, value.dtype), copy=True)
    if width is None or not isinstance(value, torch.dtype):
        return value
    return _COMPLEX[width] if value.is_complex else width if value in OP_TOLERANCES else value


def _plain(tensor: Tensor) -> Tensor:
    """Real, and not in float8, which has few kernels."""
    tensor = as_real(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in OP_TOLERANCES else tensor
