"""What `torch.cuda` and `torch.accelerator` say about the runtime and its memory."""

import contextlib
import sys
from collections import defaultdict
from typing import Any

import torch

from pytest_amdgpu.as_cuda.identity import total_memory
from pytest_amdgpu.as_cuda.mapping import ACCELERATOR, Function, Mapping
from pytest_amdgpu.base import torch_private

_DO_NOTHING = """
    init ipc_collect set_device set_device_index set_device_idx set_per_process_memory_fraction set_sync_debug_mode
    reset_accumulated_memory_stats reset_accumulated_host_memory_stats reset_peak_host_memory_stats empty_host_cache
    caching_allocator_enable
"""
_READ_AS_ZERO = """
    current_device current_device_index current_device_idx get_sync_debug_mode
    utilization memory_usage temperature power_draw clock_rate
"""


def modules(*submodules: str) -> list[Any]:
    """Lists `torch.cuda` and `torch.accelerator`, with those of the named submodules that this torch has."""
    packages = [torch.cuda, getattr(torch, "accelerator", None)]
    return list(filter(None, [*packages, *(getattr(package, n, None) for package in packages for n in submodules)]))


def install(mapping: Mapping) -> None:
    """Answers questions about availability, device count and memory for the selected device."""
    answers: dict[str, Function] = {
        **dict.fromkeys(_DO_NOTHING.split(), _nothing),
        **dict.fromkeys(_READ_AS_ZERO.split(), lambda: 0),
        **_about_memory(mapping),
        "is_available": lambda: not mapping.is_hidden,
        "is_initialized": lambda: True,
        "device_count": lambda: int(not mapping.is_hidden),
        "can_device_access_peer": lambda: False,
        "current_accelerator": lambda: ACCELERATOR,
        "synchronize": lambda: mapping.card.backend.synchronize(),
    }
    for module in modules("memory"):
        for name, answer in answers.items():
            mapping.answer(module, name, answer)
    mapping.answer(torch_private.bindings, "_get_accelerator", lambda: ACCELERATOR)
    # torch's recipe for profiling memory saves this.
    mapping.answer(torch.cuda.memory, "_snapshot", lambda: {"segments": [], "device_traces": [[]]}, insiders_too=True)
    _device_module(mapping)
    _selecting(mapping)
    _profiling(mapping)


def _nothing() -> None:
    pass


def _about_memory(mapping: Mapping) -> dict[str, Function]:
    """What the backend does not count reads as zero."""

    def allocated() -> int:
        return mapping.card.backend.memory_allocated() or 0

    def reserved() -> int:
        return mapping.card.backend.memory_reserved() or allocated()

    def peak() -> int:
        return mapping.card.backend.peak_memory() or allocated()

    def nested() -> dict[str, dict[str, dict[str, int]]]:
        now = {f"{name}_bytes": allocated() for name in ("allocated", "active", "requested")}
        now["reserved_bytes"] = reserved()
        return {name: {"all": {"current": size, "peak": max(size, peak())}} for name, size in now.items()}

    def statistics() -> dict[str, int]:
        sizes = {f"{name}.all.{when}": size for name, pools in nested().items() for when, size in pools["all"].items()}
        return defaultdict(int, sizes)

    def free_and_total() -> tuple[int, int]:
        total = total_memory(mapping.card)
        return max(total - reserved(), 0), total

    def no_segments() -> list[object]:
        return []

    def summary() -> str:
        return f"{allocated():,} bytes allocated"

    resets = ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")
    return {
        "memory_allocated": allocated,
        "max_memory_allocated": peak,
        **dict.fromkeys(("memory_reserved", "memory_cached", "device_memory_used"), reserved),
        **dict.fromkeys(("max_memory_reserved", "max_memory_cached"), lambda: max(peak(), reserved())),
        **dict.fromkeys(resets, lambda: mapping.card.backend.reset_peak_memory()),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        **dict.fromkeys(("memory_summary", "list_gpu_processes"), summary),
        **dict.fromkeys(("host_memory_stats", "host_memory_stats_as_nested_dict"), lambda: defaultdict(int)),
        "memory_stats": statistics,
        "memory_stats_as_nested_dict": nested,
        "memory_snapshot": no_segments,
        "_record_memory_history": _nothing,
        "_set_allocator_settings": _nothing,
        "get_allocator_backend": lambda: "native",
        "get_per_process_memory_fraction": lambda: 1.0,
        "caching_allocator_disabled": lambda: contextlib.nullcontext(),
        "empty_cache": lambda: mapping.card.backend.empty_cache(),
    }


def _device_module(mapping: Mapping) -> None:
    def make(original: Function) -> Function:
        def get_device_module(device: Any = None) -> Any:
            is_shown_cuda = torch.compiler.is_dynamo_compiling() or not mapping.is_insider(sys._getframe(1))
            return torch.cuda if device is None and is_shown_cuda else original(device)

        return get_device_module

    mapping.wrap(torch, "get_device_module", make)


def _selecting(mapping: Mapping) -> None:
    """`with torch.cuda.device(…)`. There is one GPU, so nothing changes."""

    def select(selector: Any, device: Any) -> None:
        mapping.require_first(device)
        selector.idx, selector.prev_idx = 0, -1

    by_index = getattr(getattr(torch, "accelerator", None), "device_index", None)
    for selector in filter(None, [torch.cuda.device, by_index]):
        mapping.set(selector, "__init__", select)
        mapping.set(selector, "__enter__", lambda selector: None)
        mapping.set(selector, "__exit__", lambda selector, *error: None)
    mapping.set(torch.cuda.device_of, "__init__", lambda selector, obj: select(selector, None))


def _profiling(mapping: Mapping) -> None:
    """Marks and switches for CUDA's own tools change no result. torch's context managers call them for the user."""
    for name in ("range_push", "range_pop", "range_start"):
        mapping.answer(torch.cuda.nvtx, name, lambda: 0, insiders_too=True)
    for module, names in ((torch.cuda.nvtx, ("range_end", "mark")), (torch.cuda.profiler, ("start", "stop", "init"))):
        for name in names:
            mapping.answer(module, name, _nothing, insiders_too=True)
