"""How much a device is asked to do, and whether its times can be judged."""

import math
import os

import psutil
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.layers import Layer
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.shapes import Convolution
from pytest_amdgpu.suites.kernels.sizing import Budget

_UNKNOWN_MEMORY = 4 << 30
_HOST_BYTES = 40
"""For each element: operands, two runs, and the check's float32 copies."""
_EFFORT = {"quick": 1 / 4, "standard": 1, "full": 8}
# Fixed on a processor, so that a busy machine tries the same shapes as an idle one.
_ON_HOST = Budget(flops=3e9, activations=1.5e6, parameters=7e7, first_flops=2e8)
_GPU_ELEMENTS = 3e8
_REPORTED_FLOPS, _REPORTED_ACTIVATIONS = 21, 8
_CALL_SECONDS, _FIRST_CALL_SECONDS = 0.2, 0.01
"""On a GPU, at its float32 rate. Windows resets a GPU whose kernel runs for 2 s."""
_NAIVE_SLOWNESS, _MOST_NAIVE_FLOPS, _NAIVE_SECONDS = 1000, 2e10, 0.5
"""MIOpen's naive convolution has been seen to do 25 to 35 GFLOP/s on a fast Radeon (ROCm/rocm-libraries#3509)."""
_WITHOUT_SEARCH = ("2", "FAST")
"""Values of MIOPEN_FIND_MODE."""


def setting_for(info: DeviceInfo, is_alone: bool = False) -> Setting:
    """Works out a device's memory and whether it can be timed. Its speed is yet to be measured."""
    memory = info.memory_bytes or (psutil.virtual_memory().total if info.software else _UNKNOWN_MEMORY)
    no_verdict = ""
    sharers = 1 if is_alone else int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    if "PYTEST_XDIST_WORKER" in os.environ and not is_alone:
        no_verdict = "xdist's workers share the machine. Run this suite with -n0 for one"
    elif info.software and info.evidence != "simulated":
        no_verdict = "a processor has no fast kernels for some dtypes"
    setting = Setting(memory / 4 / sharers, info.software, no_verdict=no_verdict, sharers=sharers)
    if not info.is_rocm_radeon:
        return setting
    is_enforced = "MIOPEN_FIND_ENFORCE" in info.settings
    searches = is_enforced or info.settings.get("MIOPEN_FIND_MODE", "").upper() not in _WITHOUT_SEARCH
    return replace(setting, naive_kernel="searched" if searches else "fallback")


def budget_for(layer: Layer, backward: bool, depth: str, setting: Setting) -> Budget:
    """Returns the most work that one call of a layer may take, on this device and at this depth."""
    effort = _EFFORT[depth]
    if setting.on_host or setting.speed is None:
        flops, activations, parameters = _ON_HOST.flops, _ON_HOST.activations, _ON_HOST.parameters
        first = _ON_HOST.first_flops
        if backward:  # the weight's gradient is as large as the weight, and is fetched and checked twice
            parameters /= 4
        elif layer.reported and depth != "quick":
            flops, activations = flops * _REPORTED_FLOPS, activations * _REPORTED_ACTIVATIONS
        flops *= effort
    else:
        rate = _coarse_rate(setting.speed)
        flops, first = rate * _CALL_SECONDS * min(effort, 2), rate * _FIRST_CALL_SECONDS
        activations = parameters = _GPU_ELEMENTS
    most = most_host_elements(setting)
    budget = Budget(flops, min(activations * effort, most), min(parameters * effort, most), setting.memory_bytes, first)
    if setting.naive_kernel == "harmless" or not isinstance(layer.shape, Convolution):
        return budget
    safe = safe_for_the_naive_kernel(setting)
    # A search can't be timed apart from its compilation, so smaller calls can't show how far it is safe to go.
    searched = safe if setting.naive_kernel == "searched" else math.inf
    return replace(budget, first_flops=min(first, safe), searched_flops=searched)


def most_host_elements(setting: Setting) -> float:
    """The size of the largest call that can be checked in half of the main memory."""
    return float(psutil.virtual_memory().total / 2 / _HOST_BYTES / setting.sharers)


def safe_for_one_call(setting: Setting) -> float:
    """The arithmetic that a GPU's usual kernels finish well before the watchdog resets it."""
    return _coarse_rate(setting.speed) * _CALL_SECONDS * 2 if setting.speed else _ON_HOST.flops


def _coarse_rate(speed: Speed) -> float:
    """The float32 rate, rounded down in coarse steps, so that the shapes seldom change from run to run."""
    return float(4.0 ** math.floor(math.log(speed.float32_flops, 4)))


def safe_for_the_naive_kernel(setting: Setting) -> float:
    """The arithmetic that it finishes well before the watchdog resets the GPU."""
    if setting.speed is None:
        return _ON_HOST.first_flops
    return min(_coarse_rate(setting.speed) / _NAIVE_SLOWNESS, _MOST_NAIVE_FLOPS) * _NAIVE_SECONDS
