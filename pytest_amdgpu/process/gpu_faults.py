"""How drivers say that a kernel hung the GPU, or touched memory that is not its own."""

import os
import re
from typing import Final

from pytest_amdgpu.results.causes import Cause

LOGGING_VARIABLES = {"AMD_LOG_LEVEL": "1"}
"""From HIP 7 on, a hang raises just as a kernel's assertion does, and only this log, on stderr, tells them apart."""
RESET_METRIC: Final = "gpu_reset"
"""Among a result's metrics, it says that the GPU hung or was reset meanwhile."""

_MEMORY_FAULT = re.compile(r"Memory access fault by GPU|illegal memory access|MEMORY_APERTURE_VIOLATION")
_HANG = re.compile(
    r"GPU Hang|HW Exception (by GPU(?!.*:ECC)|Error)|launch timed out"
    r"|not respond to more commands|DEVICE_HUNG|0x887A0006|-2005270522"
)
_RESET = re.compile(r"device instance has been suspended|0x887A0005|-2005270523|HW Exception by GPU")
# On Windows, HIP submits its work through PAL. A queue dies by the watchdog's reset, or for lack of memory (-4 and -5).
_DEAD_QUEUE = re.compile(r"PAL (failed to (submit CMD|finalize a command buffer)|reports the device unusable)")
_QUEUE_LACKED_MEMORY = re.compile(r"PAL .*! result: ?-[45]\b")


def unset_logging_variables() -> dict[str, str]:
    """The variables to add for a child process. A level that the user chose stays, unless it turns the log off."""
    return {name: value for name, value in LOGGING_VARIABLES.items() if os.environ.get(name, "") in ("", "0")}


def fault_in(text: str) -> Cause | None:
    """The GPU fault that an exception's text or a log names, if any."""
    if _HANG.search(text):
        return Cause.GPU_HANG
    if _MEMORY_FAULT.search(text):
        return Cause.GPU_MEMORY_FAULT
    return Cause.GPU_HANG if _DEAD_QUEUE.search(text) and not _QUEUE_LACKED_MEMORY.search(text) else None


def has_reset_the_gpu(text: str) -> bool:
    """Whether the work may have frozen the user's desktop once already, so that it must not run again unasked."""
    return any(pattern.search(text) for pattern in (_HANG, _RESET, _DEAD_QUEUE))


def may_have_lost_the_device(text: str) -> bool:
    """Whether the process has to be checked before it does more work. A launch failure may be a hang in disguise."""
    return bool(fault_in(text)) or has_reset_the_gpu(text) or "unspecified launch failure" in text


def fault_lines(log: str) -> list[str]:
    """The lines of a log that name a fault or a reset."""
    return [line for line in log.splitlines() if fault_in(line) or has_reset_the_gpu(line)]
