"""ROCm and CUDA, which share torch.cuda. Only `torch.version.hip` tells the two builds apart."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType
from typing import TYPE_CHECKING

from pytest_amdgpu.backends.protocol import AMD, Backend, DeviceInfo, ErrorKind, evidence_for
from pytest_amdgpu.base.errors import NoDevice

if TYPE_CHECKING:
    import torch

_AMDS_INDEX = "https://stable.repo.amd.com/rocm"
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_COMPILER_FAILED = re.compile(r"InductorError|LoweringException|backend='inductor' raised|CompilationError")
_NO_HIPBLASLT_KERNEL = re.compile(r"HIPBLAS_STATUS_INVALID_VALUE when calling\W+hipblasLtMatmulAlgoGetHeuristic")
_WITHOUT_HIPBLASLT = ("gfx10", "gfx900", "gfx906", "gfx90c")


class Cuda(Backend):
    """The adapter for NVIDIA GPUs, and the base of ROCm's."""

    functions_take_device = True
    runs_triton = True
    graph_module = "torch.cuda"
    error_texts: Mapping[ErrorKind, str] = {
        # Not any mention of device-side assertions, which torch appends to every error.
        "device_lost": r"illegal memory access|unspecified launch failure|side assert triggered|launch timed out",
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

    def classify(self, error: BaseException) -> ErrorKind:
        """Inductor is meant to compile whatever runs here, so its "not supported" is a failure and no gap."""
        kind = super().classify(error)
        return "error" if kind == "unsupported" and _COMPILER_FAILED.search(self.error_text(error)) else kind

    def distributed_libraries(self) -> tuple[str, ...]:
        return "nccl", "gloo"  # on ROCm, "nccl" is RCCL, which Windows lacks

    def onnx_options(self) -> dict[str, object]:
        return {**super().onnx_options(), **({} if self.amd_only else {"use_tf32": 0})}


class Rocm(Cuda):
    """The adapter for AMD GPUs under a ROCm build of torch."""

    amd_only = True
    onnx_providers = MappingProxyType(
        {"MIGraphXExecutionProvider": "onnxruntime-migraphx", "ROCMExecutionProvider": "onnxruntime-rocm"}
    )

    def classify(self, error: BaseException) -> ErrorKind:
        """`_int_mm` has no other library than hipBLASLt. Where that has kernels, the same text is a broken install."""
        if _NO_HIPBLASLT_KERNEL.search(self.error_text(error)) and self._arch().startswith(_WITHOUT_HIPBLASLT):
            return "unsupported"
        return super().classify(error)

    def _arch(self) -> str:
        import torch

        return getattr(torch.cuda.get_device_properties(self.device), "gcnArchName", "")

    def onnx_commands(self) -> list[str]:
        from pytest_amdgpu.backends.cuda_facts import versions

        if int(versions().get("rocm", "0").partition(".")[0]) < 10:
            return super().onnx_commands()
        indexes = " ".join(f"--extra-index-url {_AMDS_INDEX}/{name}/whl-next/" for name in ("onnxruntime", "migraphx"))
        return [f"pip install {indexes} onnx onnxruntime onnxruntime-ep-migraphx migraphx"]

    def register_onnx_plugins(self) -> None:
        """From ROCm 10 on, MIGraphX's provider is one."""
        import onnxruntime

        if (
            find_spec("onnxruntime_ep_migraphx")
            and "MIGraphXExecutionProvider" not in onnxruntime.get_available_providers()
        ):
            import_module("migraphx")  # it has to come first
            plugin = import_module("onnxruntime_ep_migraphx")
            for name, path in zip(plugin.get_ep_names(), plugin.get_library_paths(), strict=True):
                onnxruntime.register_execution_provider_library(name, path)

    def late_versions(self) -> dict[str, str]:
        from pytest_amdgpu.backends.cuda_facts import blas_versions

        return blas_versions()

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

    from pytest_amdgpu.backends import cuda_facts

    properties, versions = torch.cuda.get_device_properties(index), cuda_facts.versions()
    if torch.version.hip:
        vendor, arch = AMD, getattr(properties, "gcnArchName", "").partition(":")[0]
        if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):  # `arch` is then the pretended target
            versions["HSA_OVERRIDE_GFX_VERSION"] = override
    else:
        # ZLUDA runs CUDA builds on other vendors' GPUs, and hides which.
        vendor = "" if properties.name.endswith("[ZLUDA]") else "NVIDIA"
        arch = f"sm_{properties.major}{properties.minor}"
    return DeviceInfo(
        index,
        properties.name,
        evidence_for(vendor, software=False),
        vendor,
        integrated=bool(getattr(properties, "is_integrated", False)),
        arch=arch,
        memory_bytes=properties.total_memory,
        driver=cuda_facts.driver(properties.name),
        versions=versions,
        real_arch=cuda_facts.real_target(properties) if torch.version.hip else "",
        settings=cuda_facts.settings(),
        bus=cuda_facts.bus(properties),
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
