"""The CPU against itself: a check of the suites, and the figure that GPUs are compared with."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo, ErrorKind

if TYPE_CHECKING:
    import torch


class Cpu(Backend):
    """The adapter for `--amd-backend=cpu`."""

    onnx_providers = MappingProxyType({"CPUExecutionProvider": "onnxruntime"})
    # oneDNN has half-precision kernels only for some processors.
    error_texts: Mapping[ErrorKind, str] = {"unsupported": r"could not create a primitive descriptor"}

    def describe(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, f"CPU ({platform.machine()})", "software", software=True)]

    def open(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def fallback_in(self, message: str) -> str | None:
        return None
