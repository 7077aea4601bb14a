"""ROCm and CUDA, which share torch.cuda. Only `torch.version.hip` tells the two builds apart."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from pytest_amdgpu.backends.protocol import AMD, Backend, DeviceInfo, ErrorKind, evidence_for
from pytest_amdgpu.base.errors import NoDevice

if TYPE_CHECKING:
    import torch

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class Cuda(Backend):
    functions_take_device = True
    runs_triton = True
    graph_module = "torch.cuda"
    error_texts: Mapping[ErrorKind, str] = {
        "device_lost": r"illegal memory access|unspecified launch failure|device-side assert|launch timed out"
    }
    onnx_providers = MappingProxyType({"CUDAExecutionProvider": "onnxruntime-gpu"})

    def describe(self) -> list[DeviceInfo]:
        import torch

        self._check_build()
        if not torch.cuda.is_available():
            raise NoDevice(f"torch {torch.__version__} sees no GPU", _why_no_gpu())
        return [_describe(index) for index in range(torch.cuda.device_count())]

    def _check_build(self) -> None:
        import torch

        if torch.version.hip:
            raise NoDevice(f"torch {torch.__version__} is a ROCm build", "Use --amd-backend=rocm.")
        if not torch.version.cuda:
            raise NoDevice(f"torch {torch.__version__} is a CPU build", "Install a CUDA build of torch.")

    def open(self, index: int) -> torch.device:
        import torch

        return torch.device("cuda", index)

    def distributed_libraries(self) -> tuple[str, ...]:
        return "nccl", "gloo"  # on ROCm, "nccl" is RCCL, which Windows lacks

    def onnx_options(self) -> dict[str, object]:
        return {**super().onnx_options(), **({} if self.amd_only else {"use_tf32": 0})}


class Rocm(Cuda):
    amd_only = True
    onnx_providers = MappingProxyType(
        {"MIGraphXExecutionProvider": "onnxruntime-migraphx", "ROCMExecutionProvider": "onnxruntime-rocm"}
    )

    def _check_build(self) -> None:
        import torch

        if not torch.version.hip:
            raise NoDevice(
                f"torch {torch.__version__} is a {'CUDA' if torch.version.cuda else 'CPU'} build "
                "(torch.version.hip is None)",
                "Install a ROCm build of torch: `pytest-amdgpu doctor` prints the command.",
            )


def _describe(index: int) -> DeviceInfo:
    import torch

    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        vendor, arch = AMD, getattr(properties, "gcnArchName", "").partition(":")[0]
        versions = {"hip": torch.version.hip}
        if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):  # `arch` is then the pretended target
            versions["HSA_OVERRIDE_GFX_VERSION"] = override
    else:
        # ZLUDA runs CUDA builds on other vendors' cards, and hides which.
        vendor = "" if properties.name.endswith("[ZLUDA]") else "NVIDIA"
        arch, versions = f"sm_{properties.major}{properties.minor}", {"cuda": str(torch.version.cuda)}
    return DeviceInfo(
        index,
        properties.name,
        evidence_for(vendor, software=False),
        vendor,
        integrated=bool(getattr(properties, "is_integrated", False)),
        arch=arch,
        memory_bytes=properties.total_memory,
        versions=versions,
    )


def _why_no_gpu() -> str:
    import torch

    if hiding := [f"{name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ]:
        return f"Check that {' and '.join(hiding)} does not hide it."
    if torch.version.hip and sys.platform == "linux" and not os.path.exists("/dev/dxg"):
        if not os.path.exists("/dev/kfd"):
            return "/dev/kfd is missing: load the amdgpu driver, or give Docker --device /dev/kfd --device /dev/dri."
        if not os.access("/dev/kfd", os.R_OK | os.W_OK):
            return "You may not open /dev/kfd: run `sudo usermod -a -G render,video $LOGNAME` and log in again."
    return "`pytest-amdgpu doctor` checks the driver, the build and the variables."
