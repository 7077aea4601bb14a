"""Stands in for what lies around a ROCm card's ops: its packages, Triton, the extension builder and sparse tensors."""

import sys
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.base.import_hooks import after_import
from pytest_amdgpu.prediction.ledger import Finding
from pytest_amdgpu.prediction.profile import Profile
from pytest_amdgpu.prediction.rocm import extensions, packages
from pytest_amdgpu.prediction.router import Router

__tracebackhide__ = True


def install(target: RocmTarget, profile: Profile, patches: ExitStack) -> None:
    """Hides the packages that the target lacks, and puts the stand-ins in place until `patches` is closed."""
    router = Router(profile, "sim")
    for module in packages.absent_modules(target):
        if module not in sys.modules:
            sys.modules[module] = None  # type: ignore[assignment]  # importing it now raises, even if it is installed
            patches.callback(sys.modules.pop, module, None)
    after_import("triton", partial(_compile_triton_for, target))
    extensions.install(target, router, patches)
    patches.enter_context(mock.patch.object(torch.sparse, "to_sparse_semi_structured", _kept_dense(router)))


def _compile_triton_for(target: RocmTarget, triton: ModuleType) -> None:
    from pytest_amdgpu.prediction.rocm import triton_kernels

    triton_kernels.install(target)


def _kept_dense(router: Router) -> Any:
    """The dense tensor gives the same products, and the CPU has no kernels for the compressed one."""

    @wraps(torch.sparse.to_sparse_semi_structured)
    def to_sparse_semi_structured(original_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        compress = torch.ops.aten._cslt_compress.default
        router.before(compress, compress.name(), [original_tensor], {})
        return original_tensor

    return to_sparse_semi_structured


def uncompiled(target: RocmTarget) -> Finding:
    """What is said of `torch.compile`, whose model runs as it is."""
    what = "torch.compile"
    if target.system == "Windows":
        cause = "needs Triton, which ROCm's torch for Windows does not bring"
        return Finding("unknown", what, what, cause, "Install triton-windows, or run the model in eager mode.")
    return Finding("warning", what, what, "works on ROCm, but ran in eager mode here, so its kernels were not checked")
