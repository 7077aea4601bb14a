"""What `torch.cuda` and `torch.accelerator` say about the card and its memory."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch

from pytest_amdgpu.as_cuda.mapping import Function, Mapping

_DO_NOTHING = (
    *("init", "ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode"),
    *("reset_accumulated_memory_stats", "reset_max_memory_cached"),
)
_UNKNOWN_MEMORY = 8 << 30


def install(mapping: Mapping) -> None:
    answers = _about_the_card(mapping) | _about_memory(mapping) | dict.fromkeys(_DO_NOTHING, _nothing)
    for module in filter(None, [torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)]):
        for name, answer in answers.items():
            mapping.answer(module, name, answer)
    for name in ("range_push", "range_pop", "mark"):
        mapping.answer(torch.cuda.nvtx, name, _nothing)
    _selecting(mapping)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _about_the_card(mapping: Mapping) -> dict[str, Function]:
    def capability(device: Any = None) -> tuple[int, int]:
        """Code asks for it to learn whether there is bfloat16, which came with 8.0."""
        return (8, 0) if mapping.card.has_bfloat16() else (7, 5)

    def properties(device: Any = None) -> SimpleNamespace:
        (major, minor), info = capability(), mapping.card.info
        memory = info.memory_bytes or _UNKNOWN_MEMORY
        return SimpleNamespace(name=info.name, major=major, minor=minor, total_memory=memory, multi_processor_count=1)

    def select(device: Any) -> None:
        mapping.translate(device, "torch.cuda.set_device()")

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), lambda: 0),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), select),
        "synchronize": lambda device=None: mapping.card.backend.synchronize(),
        "get_device_name": lambda device=None: mapping.card.info.name,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: mapping.card.has_bfloat16(),
        "is_tf32_supported": lambda: False,
    }


def _about_memory(mapping: Mapping) -> dict[str, Function]:
    """What the backend does not count reads as zero."""

    def allocated(device: Any = None) -> int:
        return mapping.card.backend.memory_allocated() or 0

    def reserved(device: Any = None) -> int:
        return mapping.card.backend.memory_reserved() or allocated()

    def peak(device: Any = None) -> int:
        return mapping.card.backend.peak_memory() or allocated()

    def statistics(device: Any = None) -> dict[str, int]:
        now = {"allocated_bytes": allocated(), "active_bytes": allocated(), "reserved_bytes": reserved()}
        current = {f"{name}.all.current": size for name, size in now.items()}
        return defaultdict(int, current | {f"{name}.all.peak": max(size, peak()) for name, size in now.items()})

    def free_and_total(device: Any = None) -> tuple[int, int]:
        total = mapping.card.info.memory_bytes or _UNKNOWN_MEMORY
        return max(total - reserved(), 0), total

    def reset_peak(device: Any = None) -> None:
        mapping.card.backend.reset_peak_memory()

    return {
        "memory_allocated": allocated,
        "max_memory_allocated": peak,
        **dict.fromkeys(("memory_reserved", "memory_cached"), reserved),
        **dict.fromkeys(("max_memory_reserved", "max_memory_cached"), lambda device=None: max(peak(), reserved())),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset_peak),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        "memory_stats": statistics,
        "memory_summary": lambda device=None, abbreviated=False: f"{allocated():,} bytes allocated",
        "empty_cache": lambda: mapping.card.backend.empty_cache(),
    }


def _selecting(mapping: Mapping) -> None:
    """`with torch.cuda.device(…)`. There is one card, so nothing changes."""
    by_index = getattr(getattr(torch, "accelerator", None), "device_index", None)
    for selector in filter(None, [torch.cuda.device, torch.cuda.device_of, by_index]):
        for name in ("__init__", "__enter__", "__exit__"):
            mapping.set(selector, name, _nothing)
