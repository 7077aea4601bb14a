"""What both the parent and the worker know of a device."""

from typing import Literal

import msgspec

from pytest_amdgpu.suites.kernels.floor import Speed


class Setting(msgspec.Struct, frozen=True):
    """The conditions under which a device is tried."""

    memory_bytes: float
    """What may be used of it."""
    on_host: bool
    """The host's processor does its work."""
    speed: Speed | None = None
    no_verdict: str = ""
    """Why no call can be called slow, if so."""
    sharers: int = 1
    """The processes that run the suite at once."""
    naive_kernel: Literal["harmless", "searched", "fallback"] = "harmless"
    """On a Radeon, whose watchdog MIOpen's naive convolution can trip: whether each first call runs that kernel."""
