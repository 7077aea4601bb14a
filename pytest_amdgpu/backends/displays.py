"""Whether a GPU drives a display, which a hang of that GPU freezes."""

import sys

from pytest_amdgpu.backends import kfd
from pytest_amdgpu.backends.protocol import PCI_VENDORS, DeviceInfo


def may_drive_a_display(info: DeviceInfo) -> bool:
    """Whether a monitor may depend on this GPU. On Windows and WSL2 that is so for any real one."""
    if info.software:
        return False
    # Windows draws through any of its GPUs, whether or not a monitor is plugged into it.
    if sys.platform != "linux" or (kfd.ROOT / "dev/dxg").exists():
        return True
    cards = kfd.ROOT / "sys/class/drm"
    lit = {name.partition("-")[0] for name in kfd.names_in(cards) if kfd.read(cards / name / "enabled") == "enabled"}
    for device in (cards / card / "device" for card in lit):
        vendor = PCI_VENDORS.get(int(kfd.read(device / "vendor") or "0", 16))
        if device.resolve().name.startswith(info.bus) and vendor and info.vendor in (vendor, ""):
            return True
    return False
