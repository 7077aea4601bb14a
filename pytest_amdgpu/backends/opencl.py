"""pytorch_ocl. It can neither count nor name its devices, so pyopencl does."""

from __future__ import annotations

import importlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pytest_amdgpu.backends.protocol import PCI_VENDORS, Backend, DeviceInfo, ErrorKind, evidence_for, package_versions
from pytest_amdgpu.base.advice import hint
from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    import torch


class OpenCL(Backend):
    """The adapter for `--amd-backend=opencl`."""

    amd_only = True
    packages = (("pyopencl", "Run `pip install pyopencl`."),)
    error_texts: Mapping[ErrorKind, str] = {
        "error": r"Failed to build program",  # whatever the compiler's log goes on to say
        # A failed allocation gives only the function's name.
        "out_of_memory": r"CL_MEM_OBJECT_ALLOCATION_FAILURE|CL_OUT_OF_RESOURCES|clCreateBuffer",
        "unsupported": r"Failed \S+ ?== ?float_data at |Invalid dimentsions count",
    }

    def describe(self) -> list[DeviceInfo]:
        import pyopencl

        try:
            platforms = pyopencl.get_platforms()
        except pyopencl.Error as error:
            fix = hint(str(error)) or "Install the GPU's OpenCL driver."
            raise SetupError(f"there is no OpenCL platform ({error}). {fix}") from error
        # pytorch_ocl numbers the devices of all platforms in order, CPUs included.
        devices = [device for platform in platforms for device in _devices_of(platform)]
        return [_describe(index, device) for index, device in enumerate(devices)]

    def open(self, index: int) -> torch.device:
        import torch

        try:
            importlib.import_module("pytorch_ocl")
        except (ImportError, OSError) as error:
            raise SetupError(
                f"pytorch_ocl does not load ({error}). It is not on PyPI: install the wheel for your Python and "
                "torch from https://github.com/artyom-beilis/pytorch_dlprim/releases."
            ) from error
        device = torch.device("ocl", index)
        # pyopencl's wheel has its own loader, which can see other platforms than the system's does.
        opened = re.search(r"Accessing device #\d+:(.*)", _printed_by(lambda: torch.empty(1, device=device)))
        if opened and opened[1].split() != (described := self.describe()[index].name).split():
            raise SetupError(
                f"pytorch_ocl's device {index} is {opened[1].strip()}, where pyopencl has {described}. They use two "
                "OpenCL loaders. Remove pip's pocl, or install a pyopencl that uses the system's loader."
            )
        return device

    def source(self) -> tuple[list[str], str]:
        return ["import pytorch_ocl"], f'torch.device("{self.device}")'


def _printed_by(action: Callable[[], object]) -> str:
    """From C++, so replacing sys.stdout would not catch it."""
    with tempfile.TemporaryFile() as log, open(os.dup(1), "wb") as usual:
        os.dup2(log.fileno(), 1)
        try:
            action()
        finally:
            os.dup2(usual.fileno(), 1)
        log.seek(0)
        return log.read().decode(errors="replace").replace("\0", "")


def _devices_of(platform: Any) -> list[Any]:
    import pyopencl

    try:
        return list(platform.get_devices())
    except pyopencl.Error:  # a driver that is installed without its hardware
        return []


def _describe(index: int, device: Any) -> DeviceInfo:
    import pyopencl

    # PoCL on a Ryzen gives AMD's vendor id, and Mesa can present llvmpipe as a GPU.
    software = not device.type & pyopencl.device_type.GPU or "llvmpipe" in device.name
    vendor = PCI_VENDORS.get(device.vendor_id, device.vendor.strip())
    target = re.search(r"\bgfx[0-9a-f]+", device.name)
    return DeviceInfo(
        index,
        f"{device.name.strip()} on {device.platform.name.strip()}",
        evidence_for(vendor, software),
        vendor,
        software,
        integrated=bool(device.host_unified_memory),
        arch=target[0] if target else "",
        driver=device.driver_version,
        memory_bytes=device.global_mem_size,
        versions={"opencl": device.platform.version, **package_versions("pytorch_ocl")},
    )
