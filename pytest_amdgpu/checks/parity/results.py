"""What an op returns and writes, as tensors on the CPU, and how the CPU's take the place of a device's."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base import heap
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves, map_leaves
from pytest_amdgpu.checks.parity.pooling import replace_foreign_indices
from pytest_amdgpu.checks.parity.saved import run_on_cpu
from pytest_amdgpu.numerics.compare import Difference, compare_input, identical
from pytest_amdgpu.numerics.host_call import HostCall

Place = tuple[int | str, int]
"""A result's position or a written argument's name, and the position in that list of tensors."""
Results = dict[Place, Tensor]

RETURN_A_NUMBER = ("_local_scalar_dense", "equal")
# The schemas of most BatchNorm kernels don't declare these writes.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# Kernels write to these without declaring it.
_SCRATCH = ("reserve", "reserveSpace", "workspace", "dropout_state", "noise")


def host_copy(value: Any) -> Any:
    """Copies an argument or a result to the CPU, and replaces a device with the CPU."""
    if isinstance(value, list | tuple):
        return [host_copy(item) for item in value]
    if isinstance(value, Tensor):
        heap.note_copy(value.numel() * value.element_size())
        return value.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
    return torch.device("cpu") if isinstance(value, torch.device) else value


@cache
def written_by(op: OpOverload) -> tuple[str, ...]:
    """Names the arguments that an op changes in place, including BatchNorm's running statistics."""
    updates = "batch_norm" in op._opname and "backward" not in op._opname
    return tuple(
        argument.name
        for argument in op._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write) or (updates and argument.name in _RUNNING_STATISTICS)
    )


def as_list(returned: Any, op: OpOverload) -> list[Any]:
    """One entry for each result in the op's schema."""
    count = len(op._schema.returns)
    if op._opname in RETURN_A_NUMBER:
        return [torch.tensor(returned, dtype=torch.float64 if isinstance(returned, float) else None, device="cpu")]
    return list(returned) if count > 1 else [returned][:count]


def by_place(named: Iterable[tuple[int | str, Any]]) -> Results:
    """Keys each tensor among some named values by its name and its index within that value."""
    found: Results = {}
    for name, value in named:
        for index, part in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(part, Tensor):
                found[name, index] = part
    return found


def run_instead(real: HostCall) -> Any:
    """The op's results and writes, from the CPU."""
    call = HostCall(real.op, {name: host_copy(value) for name, value in real.arguments.items()})
    replace_foreign_indices(call)
    result = run_on_cpu(call)
    originals = {}
    for name in written_by(real.op):
        for target, written in zip(leaves(real.arguments.get(name)), leaves(call.arguments.get(name)), strict=True):
            if isinstance(target, Tensor):
                originals[id(written)] = target.copy_(written)
    devices = [x.device for x in leaves(real.arguments) if isinstance(x, Tensor) and not x.is_cpu]
    device = real.arguments.get("device") or next(iter(devices), "cpu")

    def place(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        return value.to(device) if isinstance(value, Tensor) else value

    return map_leaves(place, result)


def corrected(result: Any, call: HostCall) -> Any:
    """Replaces an op's first result with the CPU's.

    The others stay, since backends differ in what they save for backward.
    """
    again = HostCall(call.op, {name: host_copy(x) for name, x in call.arguments.items()}, call.remembered)
    first, right = next(leaves(result), None), next(leaves(run_on_cpu(again)), None)
    if not isinstance(first, Tensor) or not isinstance(right, Tensor):
        return result
    if (first.shape, first.dtype) == (right.shape, right.dtype):
        first.copy_(right)
        return result
    return map_leaves(lambda value: right.to(first.device) if value is first else value, result)


def changed_inputs(real: HostCall, before: HostCall) -> dict[Place, Difference]:
    """The arguments that the op has changed though it should only read them. `before` has copies from before it ran."""
    written = written_by(real.op)
    targets = list(by_place((name, real.arguments.get(name)) for name in written).values())
    inputs = by_place((name, x) for name, x in real.arguments.items() if name not in (*written, *_SCRATCH))
    earlier = by_place(before.arguments.items())
    on_device = any(not x.is_cpu for x in inputs.values())
    differences = {
        place: difference
        for place, x in inputs.items()
        if x is not earlier[place]  # one that was too large to copy has a checksum
        and not (on_device and x.is_cpu)  # a queued copy may be filling it
        and (difference := compare_input(x.cpu().resolve_conj().resolve_neg(), earlier[place])).is_wrong
        and not any(may_share_memory(x, target) for target in targets)
    }
    if differences:  # a schema may be silent about a write that the CPU's kernel makes too
        on_cpu = HostCall(real.op, {name: host_copy(value) for name, value in before.arguments.items()})
        with suppress(Exception):
            run_on_cpu(on_cpu)
        afterwards = by_place(on_cpu.arguments.items())
        return {place: each for place, each in differences.items() if identical(afterwards[place], earlier[place])}
    return {}


def put_back(real: HostCall, before: HostCall, places: Iterable[Place]) -> None:
    """Restores the earlier values of the arguments that a call has written to."""
    inputs, earlier = by_place(real.arguments.items()), by_place(before.arguments.items())
    for place in places:
        with suppress(RuntimeError):  # an expanded tensor can't be written
            inputs[place].copy_(earlier[place])


def may_share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether writing to one tensor could change the other."""
    try:
        return first.untyped_storage() is second.untyped_storage()
    except RuntimeError:  # some backends' tensors show no storage
        return True
