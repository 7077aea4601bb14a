"""Asks DXCore about the adapters, since torch-directml gives only their names. Works on Windows and WSL2."""

import ctypes
import os
import struct
import sys
import uuid
from dataclasses import dataclass
from typing import Any

_FACTORY = uuid.UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_LIST = uuid.UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = uuid.UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CORE_COMPUTE = uuid.UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le

# Slots in the interfaces' method tables, then property ids.
_CREATE_LIST, _GET_ADAPTER, _GET_COUNT, _GET_PROPERTY, _GET_PROPERTY_SIZE = 3, 3, 4, 6, 7
_DRIVER_VERSION, _DESCRIPTION, _HARDWARE_ID, _DEDICATED_MEMORY, _IS_HARDWARE, _IS_INTEGRATED = 1, 2, 3, 7, 11, 12
_SHARED_MEMORY, _SMALL_HEAP = 9, 3 << 29


@dataclass(frozen=True)
class Adapter:
    """One GPU, as DXCore describes it."""

    name: str
    vendor_id: int
    hardware: bool
    integrated: bool
    driver: str
    memory_bytes: int
    device_id: int = 0


def adapters() -> list[Adapter]:
    """Every compute adapter, or none if DXCore does not answer."""
    factory, listing = ctypes.c_void_p(), ctypes.c_void_p()
    try:
        _check(_library().DXCoreCreateAdapterFactory(_FACTORY, ctypes.byref(factory)))
        call(factory, _CREATE_LIST, ctypes.c_uint32(1), _CORE_COMPUTE, _LIST, ctypes.byref(listing))
        return [_describe(listing, index) for index in range(call(listing, _GET_COUNT))]
    except OSError:
        return []


def is_stand_in() -> bool:
    """Whether something other than Windows' graphics kernel is answering, whatever name it gives."""
    if sys.platform == "win32":
        return hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
    return not os.path.exists("/dev/dxg") or hasattr(_library(), "pytest_amdgpu_stand_in")


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")


def _describe(listing: ctypes.c_void_p, index: int) -> Adapter:
    adapter = ctypes.c_void_p()
    call(listing, _GET_ADAPTER, ctypes.c_uint32(index), _ADAPTER, ctypes.byref(adapter))

    def read(key: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        call(adapter, _GET_PROPERTY, ctypes.c_uint32(key), ctypes.c_size_t(size), buffer)
        return buffer.raw

    name_size = ctypes.c_size_t()
    call(adapter, _GET_PROPERTY_SIZE, ctypes.c_uint32(_DESCRIPTION), ctypes.byref(name_size))
    driver = struct.unpack("<4H", read(_DRIVER_VERSION, 8))
    vendor_id, device_id, _, _ = struct.unpack("<4I", read(_HARDWARE_ID, 16))
    [memory], is_integrated = struct.unpack("<Q", read(_DEDICATED_MEMORY, 8)), any(read(_IS_INTEGRATED, 1))
    if is_integrated:  # as HIP counts it
        [shared] = struct.unpack("<Q", read(_SHARED_MEMORY, 8))
        memory += shared // 2 if shared <= _SMALL_HEAP else shared * 3 // 4
    return Adapter(
        name=read(_DESCRIPTION, name_size.value).decode(errors="replace").strip("\0 "),
        vendor_id=vendor_id,
        hardware=any(read(_IS_HARDWARE, 1)),
        integrated=is_integrated,
        driver=".".join(map(str, reversed(driver))) if any(driver) else "",
        memory_bytes=memory,
        device_id=device_id,
    )


def call(interface: ctypes.c_void_p, slot: int, *args: Any) -> int:
    """Invokes a COM method by its slot in the interface's table, and raises if it fails."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    types = [type(arg) if isinstance(arg, ctypes.c_uint32 | ctypes.c_size_t) else ctypes.c_void_p for arg in args]
    return _check(ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *types)(table[slot])(interface, *args))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(f"DXCore answered 0x{result & 0xFFFFFFFF:08X}")
    return result
