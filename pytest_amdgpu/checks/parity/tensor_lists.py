"""Splits an optimizer's call into groups of tensors, so that no reference in float64 holds a whole model."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pytest_amdgpu.numerics.host_call import HostCall

_ON_EACH_TENSOR = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_ELEMENTS_IN_A_GROUP = 2**18


def in_groups(real: HostCall, before: HostCall, returned: list[Any]) -> Iterator[tuple[HostCall, HostCall, list[Any]]]:
    """Yields the three for one group of the op's tensors at a time. Any other op is a single group."""
    tensors = real.arguments.get("self")
    is_on_each = real.op.namespace == "aten" and real.op._opname.startswith(_ON_EACH_TENSOR)
    if not (is_on_each and isinstance(tensors, list | tuple) and tensors):
        yield real, before, returned
        return

    def cut(call: HostCall, group: slice) -> HostCall:
        return HostCall(call.op, {name: _part(value, group) for name, value in call.arguments.items()})

    start = elements = 0
    for end, tensor in enumerate(tensors, 1):
        elements += tensor.numel()
        if elements >= _ELEMENTS_IN_A_GROUP or end == len(tensors):
            group, start, elements = slice(start, end), end, 0
            yield cut(real, group), cut(before, group), [_part(result, group) for result in returned]


def _part(value: Any, group: slice) -> Any:
    """One overload takes its list of scalars as a tensor."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.numel() > 1)
    return value[group] if is_list else value
