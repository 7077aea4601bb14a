"""Sparse COO tensors on the simulated device. Their indices and values are ordinary tensors on it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.backends.sim.kernels import Kernel, overload
from pytest_amdgpu.backends.sim.memory import SPARSE_CPU_KEYS
from pytest_amdgpu.base import torch_private

_STRUCTURAL = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty", "clone"),
    *("_indices", "_values", "indices", "values", "sparse_dim", "dense_dim", "_nnz", "is_coalesced", "_coalesced_"),
    *("copy_", "copy_sparse_to_sparse_", "sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_"),
}
"""These compute nothing, so the CPU's kernels serve for any device."""


class _SparseKernel(Kernel):
    def run_hooked(self, host_args: Sequence[Any], host_kwargs: dict[str, Any]) -> Any:
        return self._run(host_args, host_kwargs)  # planted faults are written for dense tensors


def register(aten: torch.library.Library) -> None:
    """Gives the device a sparse kernel for each op that has one on the CPU."""
    for name in torch_private.all_op_names():
        if name.startswith("aten::") and torch_private.has_kernel(name, "SparseCPU"):
            op = overload(name)
            kernel = partial(op.redispatch, SPARSE_CPU_KEYS) if op._opname in _STRUCTURAL else _SparseKernel(op)
            aten.impl(op, kernel, "SparsePrivateUse1")
