"""Conditions on a call that are worked out only for the rules that ask: they read values, or hold a number."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from pytest_amdgpu.backends.sim.call import Call
from pytest_amdgpu.backends.sim.conditions import CONDITIONS
from pytest_amdgpu.base.torch_private import OpOverload, tree_map_only
from pytest_amdgpu.prediction import profile


def _is_changed(call: Call, name: str) -> bool:
    defaults = {a.name: a.default_value for a in call.op._schema.arguments if a.has_default_value()}
    if name not in call.named:
        return False
    value, default = call.named[name], defaults.get(name)
    if isinstance(value, list | tuple) and isinstance(default, list) and default:
        return any(item != default[0] for item in value)
    return isinstance(value, Tensor) or value != default


_BY_PATTERN: dict[str, Callable[..., bool]] = {
    profile.LONGER_THAN.format(r"(\d+)"): CONDITIONS["length"],
    profile.CHANGED.format(r"(\w+)"): _is_changed,
}


def holds(condition: str, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """False for a plain feature."""
    if not (test := _test_for(condition)):
        return False
    if profile.PLANTED_AS.get(condition) in ("nan", "inf", "tiny", "far", "ignored"):
        args = tree_map_only(Tensor, Tensor.cpu, list(args))
    return test(Call(op, list(args), kwargs, lambda *_: None))


@cache
def _test_for(condition: str) -> Callable[[Call], bool] | None:
    for pattern, test in _BY_PATTERN.items():
        if match := re.fullmatch(pattern, condition):
            return partial(_with_value, test, match[1])
    return CONDITIONS.get(profile.PLANTED_AS.get(condition, ""))


def _with_value(test: Callable[..., bool], value: str, call: Call) -> bool:
    return test(call, value)
