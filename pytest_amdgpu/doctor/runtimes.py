"""Asks OpenCL and DXCore for their devices, with no torch and no pyopencl. They load drivers, so only a child may."""

import ctypes
import re
import sys
from typing import Any

import msgspec

from pytest_amdgpu.backends import dxcore
from pytest_amdgpu.backends.protocol import PCI_VENDORS, DeviceInfo, evidence_for
from pytest_amdgpu.doctor.facts import Gpu
from pytest_amdgpu.doctor.listings import identified

_LOADERS = {"win32": "OpenCL.dll", "darwin": "/System/Library/Frameworks/OpenCL.framework/OpenCL"}
# From CL/cl.h.
_PLATFORM_NAME, _ALL_TYPES, _GPU = 0x0902, 0xFFFFFFFF, 4
_TYPE, _VENDOR_ID, _MEMORY, _NAME, _VENDOR, _DRIVER, _UNIFIED = 0x1000, 0x1001, 0x101F, 0x102B, 0x102C, 0x102D, 0x1035


def dxcore_gpus() -> list[Gpu]:
    """Lists the hardware GPUs that DXCore sees, without Microsoft's virtual ones."""
    return [
        msgspec.structs.replace(
            identified(adapter.name, adapter.vendor_id, adapter.device_id),
            integrated=adapter.integrated,
            memory_bytes=adapter.memory_bytes or None,
            driver=adapter.driver,
        )
        for adapter in dxcore.adapters()
        if adapter.hardware and PCI_VENDORS.get(adapter.vendor_id) != "Microsoft"
    ]


def opencl_devices() -> list[DeviceInfo]:
    """Numbered as pytorch_ocl numbers them."""
    try:
        opencl = ctypes.CDLL(_LOADERS.get(sys.platform, "libOpenCL.so.1"))
    except OSError:
        return []
    devices: list[DeviceInfo] = []
    for platform in _handles(opencl.clGetPlatformIDs):
        name = _text(_property(opencl.clGetPlatformInfo, platform, _PLATFORM_NAME))
        for device in _handles(opencl.clGetDeviceIDs, platform, ctypes.c_uint64(_ALL_TYPES)):
            devices.append(_describe(opencl, device, len(devices), name))
    return devices


def _describe(opencl: ctypes.CDLL, device: ctypes.c_void_p, index: int, platform: str) -> DeviceInfo:
    def text(key: int) -> str:
        return _text(_property(opencl.clGetDeviceInfo, device, key))

    def number(key: int) -> int:
        return int.from_bytes(_property(opencl.clGetDeviceInfo, device, key), sys.byteorder)

    name, vendor = text(_NAME), PCI_VENDORS.get(number(_VENDOR_ID)) or text(_VENDOR)
    software = not number(_TYPE) & _GPU or "llvmpipe" in name
    target = re.search(r"\bgfx[0-9a-f]+", name)
    return DeviceInfo(
        index,
        f"{name} on {platform}",
        evidence_for(vendor, software),
        vendor,
        software,
        integrated=bool(number(_UNIFIED)),
        arch=target[0] if target else "",
        driver=text(_DRIVER),
        memory_bytes=number(_MEMORY),
    )


def _handles(function: Any, *arguments: object) -> list[ctypes.c_void_p]:
    handles, count = (ctypes.c_void_p * 256)(), ctypes.c_uint32()
    failed = function(*arguments, len(handles), handles, ctypes.byref(count))
    return [] if failed else [ctypes.c_void_p(handle) for handle in handles[: count.value]]


def _property(function: Any, handle: ctypes.c_void_p, key: int) -> bytes:
    value, size = ctypes.create_string_buffer(1024), ctypes.c_size_t()
    failed = function(handle, key, ctypes.c_size_t(len(value)), value, ctypes.byref(size))
    return b"" if failed else value.raw[: size.value]


def _text(value: bytes) -> str:
    return value.decode(errors="replace").strip("\0 ")
