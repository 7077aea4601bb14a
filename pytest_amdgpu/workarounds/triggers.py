"""Measures what sets a failure off, by changing one thing about the call at a time.

A condition is added only where the changed call was seen to pass. Without evidence, a rule stays broad.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from pytest_amdgpu.numerics.call import Argument, Call, Constant, Items, Scalar, TensorSpec
from pytest_amdgpu.numerics.portable import common_name
from pytest_amdgpu.workarounds.matching import defaults_of, main_dtype
from pytest_amdgpu.workarounds.rules import ArgumentTest, Shapes, When

Fails = Callable[[Call], bool | None]
"""Tries a call on the kernel. None means that nothing was learnt, as when the CPU refuses the call."""

_FLOATS = ("float32", "float16", "bfloat16")
_USUALLY_ZERO = ("padding", "output_padding")
_USUALLY_ONE = ("stride", "dilation", "groups")
_MOST_SIZES = 4
_MOST_ELEMENTS = 1 << 21


def dtype_of(call: Call) -> str:
    """Returns the dtype that a call mainly works in, from its tensors and its `dtype` argument."""
    asked = [value.name for name, value in call.kwargs if name == "dtype" and isinstance(value, Constant)]
    return main_dtype([*(spec.dtype for spec in call.specs), *asked])


def measure(call: Call, fails: Fails, device_dtypes: Callable[[str], bool]) -> When:
    """The trigger of a call that fails."""
    dtype = dtype_of(call)
    others = [other for other in _FLOATS if dtype in _FLOATS and other != dtype and device_dtypes(other)]
    when = When(dtypes=tuple(filter(None, [dtype, *(x for x in others if fails(in_dtype(call, x)))])))
    plain = call
    found: dict[str, Any] = {}
    for condition, simplify in _simplifications(call):
        if (changed := simplify(plain)) != plain and (verdict := fails(changed)) is not None:
            if verdict:
                plain = changed
            else:
                arguments = found.get("arguments", {}) | condition.get("arguments", {})
                found |= condition | {"arguments": arguments}
    if found:
        return replace(when, **found)
    if shapes := largest_working(plain, fails):
        return replace(when, larger_than=shapes)
    return replace(when, rank_above=_highest_working_rank(plain, fails))


def in_dtype(call: Call, dtype: str) -> Call:
    """Returns the same call with its main dtype replaced."""
    old = dtype_of(call)
    if ("dtype", Constant(old)) in call.kwargs:
        call = _with_argument(call, "dtype", Constant(dtype))
    return _with_specs(call, lambda spec: replace(spec, dtype=dtype) if spec.dtype == old else spec)


def _simplifications(call: Call) -> Iterator[tuple[dict[str, Any], Callable[[Call], Call]]]:
    """Each way to make the call plainer, with the condition that holds if it then passes."""

    def of_specs(change: Callable[[TensorSpec], TensorSpec]) -> Callable[[Call], Call]:
        return partial(_with_specs, change=change)

    yield {"layout": "offset"}, of_specs(lambda spec: replace(spec, offset=0))
    yield {"layout": "non_contiguous"}, of_specs(lambda spec: replace(_shaped(spec, spec.shape), offset=spec.offset))
    dtype = dtype_of(call)
    if others := tuple(dict.fromkeys(spec.dtype for spec in call.specs if spec.dtype != dtype)):
        yield {"mixed_with": others}, of_specs(lambda spec: replace(spec, dtype=dtype))
    if any(0 in spec.shape for spec in call.specs):
        yield {"empty": True}, of_specs(lambda spec: _shaped(spec, [size or 2 for size in spec.shape]))
    for name, value in call.named.items():
        if plainer := _plainer(call, name, value):
            yield {"arguments": {name: plainer[0]}}, partial(_with_argument, name=name, value=plainer[1])


def _plainer(call: Call, name: str, value: Argument) -> tuple[ArgumentTest, Argument] | None:
    def each(change: Callable[[int], int]) -> Argument:
        if isinstance(value, Items):
            return Items(tuple(change(x) if isinstance(x, int) else x for x in value.items))
        return change(value) if isinstance(value, int) else value

    default = defaults_of(call.op)[name]
    if isinstance(value, Scalar) and isinstance(value.value, bool):
        return "true" if value.value else "false", Scalar(repr(not value.value))
    if name in ("dim", "dims") and call.specs:
        return "negative", each(lambda axis: axis % max(len(call.specs[0].shape), 1))
    if name in _USUALLY_ZERO:
        return "nonzero", each(lambda _: 0)
    if name in _USUALLY_ONE:
        return "not_one", each(lambda _: 1)
    if isinstance(value, Scalar | int) and type(default) in (int, float):
        return "not_default", default if isinstance(default, int) else Scalar(repr(default))
    return None


def largest_working(call: Call, fails: Fails) -> Shapes:
    """Finds the largest shapes that work, by argument, if the failure begins at some size."""
    sizes = sorted({size for spec in call.specs for size in spec.shape if size > 3}, reverse=True)[:_MOST_SIZES]
    for size in sizes:
        # One that fails only at certain sizes, such as multiples of four, has no threshold.
        if any(fails(_resized(call, {size: small})) is not False for small in (2, 3)):
            continue
        if not all(fails(_resized(call, {size: size + more})) for more in (1, 2)):
            return {}
        works, failing = 3, size
        while failing - works > max(1, works // 16):
            middle = math.isqrt(works * failing) if failing > 4 * works else (works + failing) // 2
            works, failing = (middle, failing) if fails(_resized(call, {size: middle})) is False else (works, middle)
        return _shapes_of(_grown(call, size, works, fails))
    return {}


def _grown(call: Call, size: int, works: int, fails: Fails) -> Call:
    """The working call with its other axes as long as they may be, so that the rule leaves more calls alone."""
    others = {other for spec in call.specs for other in spec.shape if 1 < other < works and other != size}
    length = works
    while others and length > min(others):
        grown = _resized(call, {size: works, **{other: max(other, length) for other in others}})
        if max(math.prod(spec.shape) for spec in grown.specs) <= _MOST_ELEMENTS:
            return grown if fails(grown) is False else _resized(call, {size: works})
        length //= 2
    return _resized(call, {size: works})


def _shapes_of(call: Call) -> Shapes:
    operands = (each for each in call.operands if each.spec.shape and 0 not in each.spec.shape)
    return {name: each.spec.shape for each in operands if (name := common_name(each.name)).isidentifier()}


def _highest_working_rank(call: Call, fails: Fails) -> int | None:
    """A leading axis is first given the length 1 and then dropped, so that its size is not taken for the rank."""
    for rank in range(max((len(spec.shape) for spec in call.specs), default=0), 2, -1):
        shortened, dropped = (_with_specs(call, partial(_led_by, start, rank)) for start in ((1,), ()))
        if (shortened != call and not fails(shortened)) or (verdict := fails(dropped)) is None:
            return None
        if not verdict:
            return rank - 1
        call = dropped
    return None


# Changing a call


def _shaped(spec: TensorSpec, shape: Any) -> TensorSpec:
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return (
        spec
        if (tuple(shape), spec.is_contiguous) == (spec.shape, True)
        else replace(spec, shape=tuple(shape), strides=strides, offset=0)
    )


def _led_by(start: tuple[int, ...], rank: int, spec: TensorSpec) -> TensorSpec:
    return _shaped(spec, (*start, *spec.shape[1:])) if len(spec.shape) == rank else spec


def _resized(call: Call, sizes: dict[int, int]) -> Call:
    """Equal sizes change together, since they mostly have to agree."""
    return _with_specs(call, lambda spec: _shaped(spec, [sizes.get(size, size) for size in spec.shape]))


def _with_specs(call: Call, change: Callable[[TensorSpec], TensorSpec]) -> Call:
    def changed(argument: Argument) -> Argument:
        if isinstance(argument, Items):
            return Items(tuple(map(changed, argument.items)))
        return change(argument) if isinstance(argument, TensorSpec) else argument

    backward = call.backward
    if backward and backward.upstream:
        backward = replace(backward, upstream=change(backward.upstream))
    kwargs = tuple((name, changed(value)) for name, value in call.kwargs)
    return replace(call, args=tuple(map(changed, call.args)), kwargs=kwargs, backward=backward)


def _with_argument(call: Call, name: str, value: Argument) -> Call:
    named = call.named | {name: value}
    args = tuple(named.pop(each) for each in list(named)[: len(call.args)])
    return replace(call, args=args, kwargs=tuple(named.items()))
