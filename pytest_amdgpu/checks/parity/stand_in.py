"""Gives a model the CPU's result where the device's op is wrong or raises, so that the ops behind it are still seen."""

from typing import Any

from torch import Tensor

from pytest_amdgpu.base.trees import leaves, map_leaves
from pytest_amdgpu.checks.parity.results import host_copy, written_by
from pytest_amdgpu.numerics.custom_kernels import has_cpu_kernel as has_cpu_kernel
from pytest_amdgpu.numerics.host_call import HostCall


def run_instead(real: HostCall) -> Any:
    """The op's results and writes, from the CPU."""
    call = HostCall(real.op, {name: host_copy(value) for name, value in real.arguments.items()})
    result = call.run()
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
    """With the CPU's first result. The others stay, since backends differ in what they save for backward."""
    first = next(leaves(result), None)
    right = next(leaves(HostCall(call.op, {name: host_copy(x) for name, x in call.arguments.items()}).run()), None)
    if not isinstance(first, Tensor) or not isinstance(right, Tensor):
        return result
    if (first.shape, first.dtype) == (right.shape, right.dtype):
        first.copy_(right)
        return result
    return map_leaves(lambda value: right.to(first.device) if value is first else value, result)
