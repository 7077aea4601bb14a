"""A double of pytorch_ocl 0.2.0, which is not on PyPI: its interface, its gaps and some of its faults.

The arithmetic is the simulated device's. OpenCL only supplies the list of devices.
"""

import contextlib
import ctypes
import functools
import math
import os
import warnings

import pyopencl
import torch

from pytest_amdgpu.backends.sim import device as simulated_device
from pytest_amdgpu.backends.sim import kernels

_FALLS_BACK = ("sin", "cos", "lgamma", "cumsum")
_MOST_ELEMENTS = 1 << 30


class _OCL:
    """Becomes `torch.ocl`. What it lacks matters most: no device count, availability, names or memory statistics."""

    class device(contextlib.nullcontext):
        def __init__(self, device):
            super().__init__()

    class profile(contextlib.nullcontext):
        def __init__(self, device, path=None):
            super().__init__()

    @staticmethod
    def enable_profiling(device):
        pass

    @staticmethod
    def synchronize(dev=None):
        pass

    @staticmethod
    def empty_cache():
        pass

    @staticmethod
    def manual_seed_all(seed):
        pass

    @staticmethod
    def _is_in_bad_fork():
        return False


def synchronize(dev):
    raise NameError("pytorch_ocl.synchronize refers to a name that is not defined")


def _devices():
    """Those of all platforms in order, CPUs included."""
    devices = []
    with contextlib.suppress(pyopencl.Error):  # no platform
        for platform in pyopencl.get_platforms():
            with contextlib.suppress(pyopencl.Error):  # a platform without devices
                devices += platform.get_devices()
    return devices


@functools.cache
def _access(index):
    devices = _devices()
    if index >= len(devices):
        raise RuntimeError(f"Invalid Device #{index}")
    # The real line comes from C++, so replacing sys.stdout does not catch it.
    name = os.environ.get("OPENCL_DOUBLE_OPENS") or f"{devices[index].name} on {devices[index].platform.name}"
    os.write(1, f"Accessing device #{index}:{name}\n".encode())


class _KernelThatAccessesTheDevice(kernels.Kernel):
    """Not a hook, because hooks see every device as the CPU."""

    def __call__(self, *args, **kwargs):
        if device := kwargs.get("device"):
            _access(device.index or 0)
        return super().__call__(*args, **kwargs)


def _name(op):
    """The same for an op's plain, in-place and `out` forms."""
    return op.overloadpacket.__name__.removesuffix("_")


def _fall_back(op, args, kwargs, run):
    if _name(op) in _FALLS_BACK:
        warnings.warn(
            f"The operator 'aten::{_name(op)}.out' is not currently supported on the ocl backend. Please open an issue "
            "at for requesting support https://github.com/artyom-beilis/pytorch_dlprim/issues",
            UserWarning,
            stacklevel=1,
        )
        kernels.leave_mark_of_fallback()
    return run(args, kwargs)


def _round_half_away_from_zero(op, args, kwargs, run):
    if _name(op) != "round" or "decimals" in kwargs or not args[0].is_floating_point():
        return run(args, kwargs)
    values = args[0]
    rounded = torch.where(values.frac().abs() == 0.5, values + values.frac(), values.round())
    return run(args, kwargs).copy_(rounded)


def _truncate_the_factor_of_an_integer_tensor(op, args, kwargs, run):
    if _name(op) == "mul" and isinstance(args[0], torch.Tensor) and isinstance(args[1], float):
        tensor, factor = args
        if not tensor.is_floating_point() and not tensor.is_complex():
            args = [tensor, math.modf(factor)[1]]
    return run(args, kwargs)


def _draw_uniform_numbers_four_at_a_time(op, args, kwargs, run):
    if op is not torch.ops.aten.uniform_.default or not args[0].is_contiguous():
        return run(args, kwargs)
    tensor = args[0]
    # The overrun stops at the end of the storage, where it would damage this process's heap.
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    run([tensor.as_strided([min(math.ceil(tensor.numel() / 4) * 4, room)], [1]), *args[1:]], kwargs)
    return tensor


def _crash_on_empty_softmax(op, args, kwargs, run):
    if _name(op) == "_softmax" and args[0].numel() == 0:
        ctypes.string_at(0)  # a real fault, because PoCL swallows a SIGSEGV that is merely sent
    return run(args, kwargs)


def _refuse(op, args, kwargs, run):
    """Only in a few ops, so that the others can show their faults."""
    name, first = _name(op), args[0] if args and isinstance(args[0], torch.Tensor) else None
    if name == "empty" and math.prod(args[0]) > _MOST_ELEMENTS:
        raise RuntimeError("clCreateBuffer")
    if name == "tanh" and first.dtype != torch.float32:
        raise RuntimeError("Failed dtype == float_data at src/core/activation.cpp:20")
    if name == "amax" and first.dim() > 5:
        raise RuntimeError("Invalid dimentsions count")
    if name == "erf":
        raise RuntimeError(
            "Failed to build program source pointwise with parameters  log:\nerror: erf is not supported"
        )
    return run(args, kwargs)


kernels.Kernel = _KernelThatAccessesTheDevice
kernels.hooks += [
    _refuse,
    _fall_back,
    _round_half_away_from_zero,
    _truncate_the_factor_of_an_integer_tensor,
    _draw_uniform_numbers_four_at_a_time,
    _crash_on_empty_softmax,
]
simulated_device.install("ocl", _OCL)
