"""What decides a ROCm or CUDA GPU's results besides the GPU: the driver, the libraries and the settings."""

import contextlib
import os
import platform
import re
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from pytest_amdgpu.backends import dxcore, kfd
from pytest_amdgpu.backends.protocol import package_versions

_CHOOSE_KERNELS = re.compile(
    r"TORCH_ROCM_(AOTRITON_ENABLE_EXPERIMENTAL|FA_PREFER_CK)|TORCH_BLAS_PREFER_(HIP|CU)BLASLT"
    r"|TORCH_LINALG_PREFER_(HIP|CU)SOLVER|ROCM_ALLOW_GROUP_GEMM_CK|PYTORCH_MIOPEN_SUGGEST_NHWC(_BATCHNORM)?"
    r"|PYTORCH_TUNABLEOP_(ENABLED|TUNING|(HIPBLASLT|ROCBLAS)_ENABLED|FILENAME)|MIOPEN_FIND_(MODE|ENFORCE)"
    r"|MIOPEN_DEBUG_CONV\w*|HSA_OVERRIDE_GFX_VERSION(_\d+)?|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|ROCBLAS_INTERNAL_FP16_ALT_IMPL"
    r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|HIPBLASLT_ALLOW_TF32|NVIDIA_TF32_OVERRIDE"
)
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "miopen.immediate"),
    *("cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *(f"cuda.preferred_{kind}_library" for kind in ("blas", "linalg", "rocm_fa")),
    *(f"cuda.{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "math", "cudnn")),
)
_TRITONS = ("triton", "pytorch-triton-rocm", "triton-rocm", "triton-windows", "pytorch-triton")


def settings() -> dict[str, str]:
    """Collects the environment variables and torch flags that choose kernels, with no paths."""
    chosen = {name: value for name, value in sorted(os.environ.items()) if _CHOOSE_KERNELS.fullmatch(name)}
    found = {
        name: "set" if name.endswith("FILENAME") or set(value) & {"/", "\\"} else value
        for name, value in chosen.items()
    }
    for name in _FLAGS:
        with contextlib.suppress(Exception):  # each torch has only some
            flag = attrgetter(name)(torch.backends)
            found[name] = str(flag() if callable(flag) else flag).rpartition(".")[2]
    return found


def versions() -> dict[str, str]:
    """Collects the versions of the GPU libraries and Triton that this build of torch uses."""
    askers = (
        _of_rocm() if torch.version.hip else {"cuda": lambda: torch.version.cuda, "cudnn": lambda: _built_with("CuDNN")}
    )
    found = {}
    for name, ask in {**askers, "triton": lambda: next(iter(package_versions(*_TRITONS).values()))}.items():
        with contextlib.suppress(Exception):  # each build has only some
            found[name] = ask()
    return {name: str(version) for name, version in found.items() if version}


def _of_rocm() -> dict[str, Callable[[], Any]]:
    def rocm() -> Any:
        in_name = re.search(r"\+rocm([\d.]*\d)", torch.__version__)
        declared = getattr(torch.version, "rocm", None) or package_versions("rocm-sdk-core").get("rocm-sdk-core")
        return declared or (in_name and in_name[1])

    def aotriton() -> str:
        files = Path(torch.__file__).with_name("lib").glob("libaotriton_v2*.so.*")
        return max(file.name.partition(".so.")[2] for file in files)

    return {
        "hip": lambda: torch.version.hip,
        "rocm": rocm,
        "hip runtime": lambda: _built_with("HIP Runtime"),
        "miopen": lambda: _built_with("MIOpen"),
        "aotriton": aotriton,
    }


def blas_versions() -> dict[str, str]:
    """Asking opens a hipBLASLt handle, which can end the process on a GPU that the library lacks."""
    with contextlib.suppress(Exception):
        found: dict[str, str] = dict(torch.cuda.tunable.get_validators())  # type: ignore[arg-type]
        return {name: found[key] for name in ("hipblaslt", "rocblas") if (key := f"{name.upper()}_VERSION") in found}
    return {}


def _built_with(library: str) -> str:
    line = re.search(rf"(?m)^\s*- {library} (\S+)", torch.__config__.show())
    return line[1] if line else ""


def driver(name: str) -> str:
    """Finds the version of the named GPU's driver."""
    if adapter := next((adapter for adapter in dxcore.adapters() if adapter.name == name), None):
        return adapter.driver
    if not torch.version.hip:
        version = re.search(r"\b\d{3}\.\d+(\.\d+)?", kfd.read(kfd.ROOT / "proc/driver/nvidia/version"))
        return version[0] if version else kfd.read(kfd.ROOT / "sys/module/nvidia/version")
    # Only the module from AMD's own package has a version. The rest of a kernel's name can be its builder's.
    kernel = re.match(r"[\d.]+(-\d+)?", platform.release())
    in_tree = f"amdgpu of Linux {kernel[0]}" if kernel and platform.system() == "Linux" else ""
    return kfd.read(kfd.ROOT / "sys/module/amdgpu/version") or in_tree


def real_target(properties: Any) -> str:
    """Reads a GPU's gfx target from the kernel, since an override changes what the runtime says."""
    targets = {kfd.address_in(node)[:7]: kfd.target_in(node) for _, node in kfd.gpu_nodes(kfd.ROOT)}
    if len(set(targets.values())) == 1:
        return next(iter(targets.values()))
    return targets.get(bus(properties), "")


def bus(properties: Any) -> str:
    """Older torch does not tell."""
    if not hasattr(properties, "pci_bus_id"):
        return ""
    return f"{getattr(properties, 'pci_domain_id', 0):04x}:{properties.pci_bus_id:02x}"
