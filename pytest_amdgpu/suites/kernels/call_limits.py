"""Applies this suite's limits on memory and arithmetic to recorded calls, which can't shrink as its layers do."""

from collections.abc import Sequence

from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.calls.cost import cost_of
from pytest_amdgpu.suites.kernels import budgets
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.suite import measured_setting

_COPIES_ON_THE_DEVICE = 2
_SHARES_OF_MEMORY = 3
"""A layer may use a quarter of the device's memory. A call that can't shrink may use three."""


def screen(device: Device, calls: Sequence[Call], depth: str) -> list[str] | Outcome:
    """Why each call must not run, or "". If measuring the GPU's speed has reset it, the outcome of that."""
    setting, reset = budgets.setting_for(device.detection.opened.info), None
    if not setting.on_host and any(cost_of(call).flops for call in calls):
        setting, reset = measured_setting(device, "float32")
    return reset or [why_unsafe(call, setting, depth) for call in calls]


def why_unsafe(call: Call, setting: Setting, depth: str) -> str:
    """Empty for a call that fits in memory and can't reset the GPU."""
    cost = cost_of(call)
    width = max((int(spec.dtype[-2:]) // 8 for spec in call.specs if spec.dtype[-2:].isdecimal()), default=4)
    if cost.elements > budgets.most_host_elements(setting):
        return "It is too large to be checked in this machine's main memory."
    if cost.elements * width * _COPIES_ON_THE_DEVICE > _SHARES_OF_MEMORY * setting.memory_bytes:
        return "It is too large for this device's memory."
    if setting.on_host:
        return ""
    may_be_naive = setting.naive_kernel == "searched" or (setting.naive_kernel == "fallback" and depth != "full")
    if may_be_naive and "convolution" in call.name and cost.flops > budgets.safe_for_the_naive_kernel(setting):
        return (
            "MIOpen's slowest kernel could reset the GPU at this size. "
            "To run it all the same, set MIOPEN_FIND_MODE=FAST and add --amd-depth=full."
        )
    if cost.flops > budgets.safe_for_one_call(setting):
        return "It could run for so long that the driver resets the GPU."
    return ""
