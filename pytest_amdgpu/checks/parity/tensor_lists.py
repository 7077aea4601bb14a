"""Checks an optimizer's call a group of tensors at a time, so that the host holds little more than what it writes."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.parity.results import host_copy, may_share_memory, written_by
from pytest_amdgpu.numerics.host_call import HostCall

_ON_EACH_TENSOR = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_ELEMENTS_IN_A_GROUP = 2**18
_MOST_COPIED_BYTES = 128 << 20


class LargeInputs:
    """The lists that such a call only reads, where they are too large to copy beforehand.

    A checksum shows whether the call has changed them. If not, each group is copied when its turn comes.
    """

    def __init__(self, real: HostCall) -> None:
        self._lists = _large_lists(real) if _is_on_each_tensor(real) else {}
        self._checksums = {name: list(map(_checksum, tensors)) for name, tensors in self._lists.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._lists

    def first_change(self) -> tuple[str, int] | None:
        """The argument, and the position in it, of a tensor whose values are not what they were."""
        for name, tensors in self._lists.items():
            for number, (tensor, before) in enumerate(zip(tensors, self._checksums[name], strict=True)):
                if _checksum(tensor) != before:
                    return name, number
        return None


def _is_on_each_tensor(call: HostCall) -> bool:
    tensors = call.arguments.get("self")
    is_such_an_op = call.op.namespace == "aten" and call.op._opname.startswith(_ON_EACH_TENSOR)
    return is_such_an_op and isinstance(tensors, list | tuple) and bool(tensors)


def _large_lists(real: HostCall) -> dict[str, list[Tensor]]:
    written = written_by(real.op)
    lists = {name: tensors_in(x) for name, x in real.arguments.items() if isinstance(x, list | tuple)}
    targets = tensors_in([real.arguments.get(name) for name in written])
    return {
        name: tensors
        for name, tensors in lists.items()
        if name not in written
        and sum(x.nbytes for x in tensors) > _MOST_COPIED_BYTES
        and not any(may_share_memory(x, target) for x in tensors for target in targets)
    }


def _checksum(tensor: Tensor) -> int:
    values = host_copy(tensor).contiguous().as_strided([tensor.numel()], [1])
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def in_groups(real: HostCall, before: HostCall, returned: list[Any]) -> Iterator[tuple[HostCall, HostCall, list[Any]]]:
    """Yields the three for one group of the op's tensors at a time. Any other op is a single group."""
    if not _is_on_each_tensor(real):
        yield real, before, returned
        return

    def cut(call: HostCall, group: slice) -> HostCall:
        return HostCall(call.op, {name: _part(value, group) for name, value in call.arguments.items()})

    tensors = real.arguments["self"]
    uncopied = [name for name, value in before.arguments.items() if value is real.arguments[name]]
    start = elements = 0
    for end, tensor in enumerate(tensors, 1):
        elements += tensor.numel()
        if elements >= _ELEMENTS_IN_A_GROUP or end == len(tensors):
            group, start, elements = slice(start, end), end, 0
            on_host = cut(before, group)
            on_host.arguments.update({name: host_copy(on_host.arguments[name]) for name in uncopied})
            yield cut(real, group), on_host, [_part(result, group) for result in returned]


def _part(value: Any, group: slice) -> Any:
    """One overload takes its list of scalars as a tensor."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.numel() > 1)
    return value[group] if is_list else value
