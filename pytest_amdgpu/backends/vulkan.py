"""torchvulkan."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any

from pytest_amdgpu.backends.protocol import PCI_VENDORS, Backend, DeviceInfo, evidence_for, package_versions
from pytest_amdgpu.base.errors import NoDevice

if TYPE_CHECKING:
    import torch

_SOFTWARE = re.compile(r"llvmpipe|lavapipe|SwiftShader|Basic Render", re.IGNORECASE)
# torchvulkan does not pass on the device's type. AMD names its integrated GPUs "... Graphics" or "780M".
_INTEGRATED = re.compile(r"\bGraphics\b|Radeon(\(TM\))? \d{3}M\b")


class Vulkan(Backend):
    """The adapter for `--amd-backend=vulkan`."""

    amd_only = True
    functions_take_device = True
    packages = (("torchvulkan", "Run `pip install torchvulkan`, with torch 2.10 or newer."),)

    def describe(self) -> list[DeviceInfo]:
        import torch

        importlib.import_module("torchvulkan")
        vulkan = torch.get_device_module("vulkan")
        if not vulkan.is_available():
            raise NoDevice("torchvulkan finds no device", "Install a Vulkan 1.3 driver for the GPU.")
        return [_describe(index, vulkan.get_device_properties(index)) for index in range(vulkan.device_count())]

    def open(self, index: int) -> torch.device:
        import torch

        return torch.device("vulkan", index)


def _describe(index: int, properties: Any) -> DeviceInfo:
    vendor = PCI_VENDORS.get(properties.vendor_id, f"vendor 0x{properties.vendor_id:04X}")
    software = bool(_SOFTWARE.search(properties.name))
    return DeviceInfo(
        index,
        properties.name,
        evidence_for(vendor, software),
        vendor,
        software,
        integrated=bool(_INTEGRATED.search(properties.name)),
        driver=str(properties.driver_version),
        memory_bytes=properties.total_memory,
        versions={"vulkan": properties.api_version, **package_versions("torchvulkan")},
    )
