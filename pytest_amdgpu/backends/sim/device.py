"""Registers the simulated device with torch, as its PrivateUse1 backend."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from pytest_amdgpu.backends.sim import accelerator, autocast, backward, kernels, sparse, storages, widening
from pytest_amdgpu.backends.sim.memory import Allocation
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.import_hooks import after_import
from pytest_amdgpu.base.torch_private import OpOverload

_libraries: list[torch.library.Library] = []  # torch drops a library's kernels when it is collected


Kernels = tuple[dict[OpOverload, Callable[..., Any]], Callable[..., Any]]
"""Those of aten's ops, and the one for the ops of other libraries."""


def _all_kernels() -> Kernels:
    return kernels.table() | widening.table(), kernels.kernel_for_extension_op


def install(name: str = "sim", module: Any = None, make_kernels: Callable[[], Kernels] = _all_kernels) -> torch.device:
    """Registers the device, once in a process. `module` becomes `torch.<name>`."""
    if not _libraries:
        torch_private.set_up_python_backend(
            name, backend_module=module or _device_module(name), device_guard=backward.device_guard()
        )
        aten, every_op = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        table, for_other_libraries = make_kernels()
        for op, kernel in table.items():
            aten.impl(op, kernel, "PrivateUse1")
        every_op.fallback(for_other_libraries, "PrivateUse1")
        if make_kernels is _all_kernels:  # a profile says for itself what becomes of sparse tensors
            sparse.register(aten)
            after_import("torch.nn.attention.flex_attention", _allow_flex_attention)
        for key in ("Conjugate", "Negative"):  # otherwise resolving the bit copies, and copying resolves the bit
            aten.impl("_copy_from", torch.library.fallthrough_kernel, key)
        autocast.register(aten, every_op, name)
        storages.install(torch.device(name, 0))
        accelerator.install(_device_module(name))
        _libraries.extend([aten, every_op])
    return torch.device(name, 0)


def _allow_flex_attention(module: types.ModuleType) -> None:
    """torch admits devices by name, though in eager mode it needs only ordinary ops."""
    validate = module._validate_device
    vars(module)["_validate_device"] = lambda query, *others: validate(query, *others) if query.is_cpu else None


def _reset_peak(device: object = None) -> None:
    Allocation.peak_bytes = Allocation.live_bytes


def _device_module(name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),  # torch.load selects the device with it
        get_device_name=lambda device=None: "Simulated device",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        synchronize=WorkQueue.synchronize,
        empty_cache=lambda: None,
        memory_allocated=lambda device=None: Allocation.live_bytes,
        memory_reserved=lambda device=None: Allocation.live_bytes,
        max_memory_allocated=lambda device=None: Allocation.peak_bytes,
        reset_peak_memory_stats=_reset_peak,
        # The kernels draw from the CPU's generator, which torch itself seeds and restores.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
    )
    return module
