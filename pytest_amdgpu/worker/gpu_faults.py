"""How drivers say that a kernel hung the GPU, or touched memory that is not its own."""

import re

from pytest_amdgpu.matrix.causes import Cause

VARIABLES = {"AMD_LOG_LEVEL": "1"}
"""From HIP 7 on, a hang raises just as a kernel's assertion does, and only this log tells them apart."""
_TEXTS = {
    Cause.GPU_MEMORY_FAULT: r"Memory access fault by GPU|illegal memory access|MEMORY_APERTURE_VIOLATION",
    Cause.GPU_HANG: r"GPU Hang|HW Exception (by GPU(?!.*:ECC)|Error)|launch timed out"
    r"|not respond to more commands|DEVICE_HUNG|0x887A0006|-2005270522",
}
_RESETS = r"device instance has been suspended|0x887A0005|-2005270523|HW Exception by GPU"


def fault_in(text: str) -> Cause | None:
    return next((cause for cause, pattern in reversed(_TEXTS.items()) if re.search(pattern, text)), None)


def has_reset_the_gpu(text: str) -> bool:
    """It may have frozen the user's desktop once already, so it is not run again unasked."""
    return fault_in(text) is Cause.GPU_HANG or bool(re.search(_RESETS, text))
