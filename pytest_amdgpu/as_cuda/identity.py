"""Which GPU the user's code is told that it has. Every such answer is here, and comes from the `Card`."""

import uuid
from dataclasses import dataclass
from functools import cache

import torch
import torch.cuda.nccl

from pytest_amdgpu.as_cuda.mapping import Card, Function, Mapping
from pytest_amdgpu.backends.rocm_targets import RocmTarget

_UNKNOWN_MEMORY = 8 << 30
_NCCL_VERSION = (2, 21, 5)  # code compares it with 2.10, which brought bfloat16


@dataclass(frozen=True)
class Properties:
    """In place of what `get_device_properties` returns. What no backend tells has CUDA's usual value."""

    name: str
    major: int
    minor: int
    total_memory: int
    gcnArchName: str
    is_integrated: int
    is_multi_gpu_board: int = 0
    multi_processor_count: int = 1
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 48 << 10
    shared_memory_per_multiprocessor: int = 64 << 10
    warp_size: int = 32
    L2_cache_size: int = 4 << 20
    clock_rate: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    uuid: object = uuid.NAMESPACE_OID


def total_memory(card: Card) -> int:
    """Returns the bytes of memory that the program is told of, with a default where the backend does not say."""
    return card.info.memory_bytes or _UNKNOWN_MEMORY


def _properties(card: Card) -> Properties:
    if target := card.backend.target:
        return _of_rocm_target(target, card.info.integrated)
    # Code asks for the capability to learn whether there is bfloat16, which came with 8.0.
    major, minor = (8, 0) if card.has_bfloat16() else (7, 5)
    info = card.info
    return Properties(info.name, major, minor, total_memory(card), info.arch or info.name, int(info.integrated))


def _of_rocm_target(target: RocmTarget, is_integrated: bool) -> Properties:
    architecture, shared = target.architecture, target.architecture.shared_kib << 10
    # A Radeon counts its work-group processors, which are two compute units each.
    processors = target.card.compute_units // (2 if architecture.warp_size == 32 else 1)
    return Properties(
        target.card.name,
        *target.capability,
        total_memory=target.memory_bytes,
        gcnArchName=target.arch + architecture.suffix,
        is_integrated=int(is_integrated),
        multi_processor_count=processors,
        shared_memory_per_block=shared,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared,
        warp_size=architecture.warp_size,
    )


def install(mapping: Mapping) -> None:
    """Answers `torch.cuda`'s questions about the GPU's name, capability and properties."""
    properties = cache(lambda: _properties(mapping.card))

    def architecture() -> str:
        return f"{properties().major}{properties().minor}"

    def architectures() -> list[str]:
        target = mapping.card.backend.target
        return [target.arch if target else f"sm_{architecture()}"]

    def capability() -> tuple[int, int]:
        mapping.card.backend.note_identity_read("capability")
        return properties().major, properties().minor

    def has_tf32() -> bool:
        target = mapping.card.backend.target
        return bool(target and target.has("tf32"))

    def has_bfloat16() -> bool:
        return properties().major >= 8

    def dtypes() -> dict[str, set[torch.dtype]]:
        usual = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float}
        return {"supported_dtypes": usual | ({torch.bfloat16} if has_bfloat16() else set())}

    answers: dict[str, Function] = {
        "get_device_name": lambda: properties().name,
        "get_device_properties": lambda: properties(),
        "get_device_capability": capability,
        "get_arch_list": architectures,
        "get_gencode_flags": lambda: f"-gencode compute=compute_{architecture()},code=sm_{architecture()}",
        "is_bf16_supported": has_bfloat16,
        "is_tf32_supported": has_tf32,
    }
    for name, answer in answers.items():
        mapping.answer(torch.cuda, name, answer)
    mapping.answer(getattr(torch, "accelerator", None), "get_device_capability", dtypes)
    mapping.answer(torch.backends.cuda, "is_built", lambda: True)
    mapping.answer(torch.cuda.nccl, "version", lambda: _NCCL_VERSION, insiders_too=True)  # torch 2.4 logs it
