"""Finds HIP's library, and asks it for its GPUs. Only a child may do the second."""

import ctypes
import re
from collections.abc import Iterator, Mapping
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

from pytest_amdgpu.doctor.facts import HipGpu

TORCHS, SYSTEMS = "torch's", "the system's"
_NO_DEVICE = 100
_NAME_BYTES = 256


def libraries(environment: Mapping[str, str]) -> dict[str, str]:
    """The one that torch brings comes first, since that is the one that it uses."""
    specs = filter(None, map(find_spec, ("torch", "_rocm_sdk_core")))
    bundled = [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    roots = [Path(environment[name]) for name in ("ROCM_PATH", "HIP_PATH") if environment.get(name)]
    searched = [Path(folder) for folder in environment.get("LD_LIBRARY_PATH", "").split(":") if folder]
    found = {
        TORCHS: next(_within(bundled), None),
        SYSTEMS: next(_within([*searched, *roots, Path("/opt/rocm")]), None)
        or next(filter(None, map(find_library, ("amdhip64", "amdhip64_7", "amdhip64_6"))), None),
    }
    return {whose: str(path) for whose, path in found.items() if path}


def _within(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        for pattern in ("libamdhip64.so*", "lib/libamdhip64.so*", "bin/amdhip64*.dll", "lib/amdhip64*.dll"):
            yield from sorted(folder.glob(pattern))


def gpus(library: str) -> list[HipGpu]:
    """Lists the devices that a HIP library sees. It launches no kernel, so it is safe under any override."""
    hip, count = ctypes.CDLL(library), ctypes.c_int()
    if (code := hip.hipGetDeviceCount(ctypes.byref(count))) == _NO_DEVICE:
        return []
    if code:
        hip.hipGetErrorName.restype = ctypes.c_char_p
        raise RuntimeError(f"hipGetDeviceCount gives {hip.hipGetErrorName(code).decode()}")
    return [_gpu(hip, index) for index in range(count.value)]


def _gpu(hip: ctypes.CDLL, index: int) -> HipGpu:
    address, properties = ctypes.create_string_buffer(64), ctypes.create_string_buffer(8192)
    hip.hipDeviceGetPCIBusId(address, len(address), index)
    getattr(hip, "hipGetDevicePropertiesR0600", hip.hipGetDeviceProperties)(properties, index)
    # The structure differs between versions. It starts with the name, and the target is the only such text after that.
    target = re.search(rb"gfx[0-9a-f]+", properties.raw[_NAME_BYTES:])
    return HipGpu(
        properties.value.decode(errors="replace"), address.value.decode().lower(), target[0].decode() if target else ""
    )
