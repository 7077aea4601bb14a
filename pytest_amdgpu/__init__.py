"""Find out what PyTorch really does on an AMD GPU."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_amdgpu.models.amd import Amd
    from pytest_amdgpu.models.functions import (
        assert_fp16_safe,
        assert_matches_cpu,
        assert_no_leak,
        benchmark,
        no_cpu_fallback,
        open_amd,
        synchronize,
    )
    from pytest_amdgpu.models.info import Info
    from pytest_amdgpu.models.speed import Throughput

__version__ = "0.1.0"
__all__ = [
    "Amd",
    "Info",
    "Throughput",
    "assert_fp16_safe",
    "assert_matches_cpu",
    "assert_no_leak",
    "benchmark",
    "no_cpu_fallback",
    "open_amd",
    "synchronize",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These import torch, which an idle plugin must not."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pytest_amdgpu.models import functions

        return getattr(functions, name)
