"""Decides whether a live call meets a rule's trigger. It runs for each call of a guarded op, so it does little."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.numerics.portable import common_name
from pytest_amdgpu.workarounds.rules import ArgumentTest, When

Named = dict[str, Any]
"""A call's arguments by their names in the op's schema."""

_FLOATS_BY_WIDTH = ("bfloat16", "float16", "float32", "float64")


def _each(value: Any) -> list[Any]:
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, int | float)]


_TESTS: dict[ArgumentTest, Callable[[Any, Any, Tensor], bool]] = {
    "true": lambda value, default, first: value is True,
    "false": lambda value, default, first: value is False,
    "none": lambda value, default, first: value is None,
    "negative": lambda value, default, first: any(x < 0 for x in _each(value)),
    "nonzero": lambda value, default, first: any(_each(value)),
    "not_one": lambda value, default, first: any(x != 1 for x in _each(value)),
    "not_default": lambda value, default, first: isinstance(value, Tensor) or value != default,
    "fractional": lambda value, default, first: any(x % 1 for x in _each(value)),
    "uneven": lambda value, default, first: any(
        size and length % size for length, size in zip(first.shape[::-1], _each(value)[::-1], strict=False)
    ),
}


def main_dtype(dtypes: Sequence[str]) -> str:
    """The dtype that a call is said to be in."""
    return next((name for name in _FLOATS_BY_WIDTH if name in dtypes), dtypes[0] if dtypes else "")


def operands_of(values: Iterable[Any]) -> list[Tensor]:
    """Lists the tensors among a call's arguments, including those in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


@cache
def defaults_of(op: OpOverload) -> Named:
    """Returns every argument of an op with its default, in the schema's order."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Named) -> Named:
    """Keys the arguments that a call was given by their names in the schema."""
    return dict(zip(defaults_of(op), args, strict=False)) | kwargs


def matches(when: When, op: OpOverload, args: Sequence[Any], kwargs: Named) -> bool:
    """All conditions but `raises`, which only the kernel can answer."""
    tensors = operands_of((*args, *kwargs.values()))
    if any(x.layout != torch.strided or x.is_nested for x in tensors):
        return False
    if when.dtypes or when.mixed_with:
        dtypes = [short_name(x.dtype) for x in tensors]
        asked = [short_name(kwargs["dtype"])] if kwargs.get("dtype") else []
        if when.dtypes and main_dtype(dtypes + asked) not in when.dtypes:
            return False
        dtypes += ["bool"] * any(value is True or value is False for value in args[:2])  # as in `x * True`
        if when.mixed_with and len({name in when.mixed_with for name in dtypes}) < 2:
            return False
    if when.layout == "non_contiguous" and all(x.is_contiguous() for x in tensors):
        return False
    if when.layout == "offset" and not any(x.storage_offset() for x in tensors):
        return False
    if when.empty and all(x.numel() for x in tensors):
        return False
    if when.rank_above is not None and all(x.dim() <= when.rank_above for x in tensors):
        return False
    return not (when.arguments or when.larger_than) or _arguments_match(when, op, by_name(op, args, kwargs), tensors)


def _arguments_match(when: When, op: OpOverload, named: Named, tensors: list[Tensor]) -> bool:
    defaults = defaults_of(op)
    for name, test in when.arguments.items():
        if name in defaults and not (
            tensors and _TESTS[test](named.get(name, defaults[name]), defaults[name], tensors[0])
        ):
            return False
    limited = [
        (x.shape, limit)
        for name, value in named.items()
        if (limit := when.larger_than.get(common_name(name)))
        for x in operands_of([value])
    ]
    # Nothing was measured about another rank, so such a call takes the route.
    return not limited or any(
        len(shape) != len(limit) or any(size > most for size, most in zip(shape, limit, strict=True))
        for shape, limit in limited
    )


@cache
def forms_of(op: OpOverload) -> dict[str, OpOverload]:
    """The op's `functional`, `in_place` and `out` forms, as far as it has them. Empty unless it is one of them."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not (a.is_out and a.name == "out")]

    space, name = getattr(torch.ops, op.namespace), op._opname.removesuffix("_")
    forms = {}
    for packet in filter(None, (getattr(space, each, None) for each in (name, f"{name}_"))):
        for other in (getattr(packet, overload) for overload in packet.overloads()):
            schema = other._schema
            if inputs(other) == inputs(op) and [str(result.type) for result in schema.returns] == ["Tensor"]:
                is_out = any(argument.is_out for argument in schema.arguments)
                forms["out" if is_out else "in_place" if schema.is_mutable else "functional"] = other
    return forms if op in forms.values() and "functional" in forms else {}
