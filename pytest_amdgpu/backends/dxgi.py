"""DXGI's list of adapters, by whose order ONNX Runtime numbers them. Only Windows has it."""

import contextlib
import ctypes
import itertools
import uuid

from pytest_amdgpu.backends.dxcore import call

_FACTORY = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_ENUM_ADAPTERS, _GET_DESCRIPTION, _NAME_BYTES = 7, 8, 256


def adapter_names() -> list[str]:
    """Lists the GPUs in DXGI's order. The list is empty where there is no DXGI."""
    names, factory = [], ctypes.c_void_p()
    with contextlib.suppress(OSError):  # which is also how the list ends
        if ctypes.CDLL("dxgi.dll").CreateDXGIFactory1(_FACTORY, ctypes.byref(factory)) < 0:
            return []
        for index in itertools.count():
            adapter, description = ctypes.c_void_p(), ctypes.create_string_buffer(2 * _NAME_BYTES)
            call(factory, _ENUM_ADAPTERS, ctypes.c_uint32(index), ctypes.byref(adapter))
            call(adapter, _GET_DESCRIPTION, description)
            names.append(description.raw[:_NAME_BYTES].decode("utf-16-le", "replace").partition("\0")[0].strip())
    return names
