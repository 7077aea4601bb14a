"""Find out what PyTorch really does on an AMD GPU.

PYTEST_DONT_REWRITE: our commands import this before they start pytest, which would otherwise warn of that.
"""

from typing import TYPE_CHECKING

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.version import VERSION

if TYPE_CHECKING:
    from pytest_amdgpu.api.amd import Amd
    from pytest_amdgpu.api.functions import (
        assert_fp16_safe,
        assert_matches_cpu,
        assert_no_leak,
        benchmark,
        check_op,
        no_cpu_fallback,
        open_amd,
        synchronize,
    )
    from pytest_amdgpu.api.info import Info
    from pytest_amdgpu.api.speed import Throughput
    from pytest_amdgpu.program.executing import apply_workarounds

__version__ = VERSION
__all__ = [
    "Amd",
    "Info",
    "SetupError",
    "Throughput",
    "apply_workarounds",
    "assert_fp16_safe",
    "assert_matches_cpu",
    "assert_no_leak",
    "benchmark",
    "check_op",
    "no_cpu_fallback",
    "open_amd",
    "synchronize",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These import torch, which an idle plugin must not."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "apply_workarounds":  # it is for production, where pytest may be missing
            from pytest_amdgpu.program.executing import apply_workarounds

            return apply_workarounds
        from pytest_amdgpu.api import functions

        return getattr(functions, name)
