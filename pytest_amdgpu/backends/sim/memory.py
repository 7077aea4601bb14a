"""The simulated device's memory: host memory, presented to torch as the device's own, and counted."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch

from pytest_amdgpu.base import torch_private

CPU_KEYS = torch_private.DispatchKeySet(torch_private.parse_key("CPU"))
SPARSE_CPU_KEYS = torch_private.DispatchKeySet(torch_private.parse_key("SparseCPU"))
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_CPU = torch.device("cpu")
_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # older torch can't give a storage other memory
_LARGE_BYTES, _LEFTOVER_BYTES, _SIZE_CLASSES = 1024, 8, 251
# A prediction may hide the first from the user's code, and mapping `cuda` wraps the others, which every op needs.
_storage_of, _empty = torch.Tensor.untyped_storage, torch.empty
_device_of = cast(Any, torch.Tensor.device).__get__


class Allocation:
    """Keeps a device storage's bytes alive, and counts them for as long as it lives."""

    live_bytes = 0
    peak_bytes = 0
    size = 0  # `__del__` runs even where `__init__` did not finish
    leftovers: ClassVar[dict[int, bytes]] = dict.fromkeys(range(_SIZE_CLASSES), bytes(_LEFTOVER_BYTES))
    """How the last large block of each size ended when it was freed, for faults that expose a reused block."""
    observers: ClassVar[list[Callable[[int], None]]] = []
    """They are told what the live bytes would be after each allocation, and may refuse it by raising."""

    def __init__(self, host: torch.UntypedStorage) -> None:
        for observer in self.observers:
            observer(Allocation.live_bytes + host.nbytes())
        self.host = host
        self.size = host.nbytes()
        Allocation.live_bytes += self.size
        Allocation.peak_bytes = max(Allocation.peak_bytes, Allocation.live_bytes)

    def __del__(self) -> None:
        type(self).live_bytes -= self.size
        # A storage that is not resizable may only point into another, which may be gone.
        if not sys.is_finalizing() and self.size >= _LARGE_BYTES and self.host.resizable():
            size = self.host.nbytes()
            if size >= _LARGE_BYTES:
                end = self.host.data_ptr() + size
                self.leftovers[size % _SIZE_CLASSES] = ctypes.string_at(end - _LEFTOVER_BYTES, _LEFTOVER_BYTES)


def leftover(result: torch.Tensor) -> float:
    """What a caching allocator's block would have held before it became this result."""
    held = Allocation.leftovers[result.untyped_storage().nbytes() % _SIZE_CLASSES]
    return float(torch.frombuffer(bytearray(held), dtype=result.dtype)[-1])


def on_device(host: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    """A device storage over the same memory."""
    storage: Any = torch_private.storage_at(host.data_ptr(), device, host.nbytes())
    storage.allocation = Allocation(host)
    return cast(torch.UntypedStorage, storage)


def is_resizable(storage: torch.UntypedStorage) -> bool:
    """Stands in for `UntypedStorage.resizable` on the simulated device."""
    return _CAN_MOVE and hasattr(storage, "allocation")


def resize(storage: Any, size: int) -> Any:
    """Stands in for `UntypedStorage.resize_` on the simulated device."""
    if not is_resizable(storage):
        raise RuntimeError(
            "This storage on the simulated device is not resizable: it is a slice of another, or torch is too old."
        )
    storage.allocation.host.resize_(size)
    _follow_host(storage)
    return storage


def _follow_host(storage: Any) -> None:
    """After a resize, which moves the host's memory. In place, so that all tensors on the storage follow."""
    host = storage.allocation.host
    del storage.allocation
    for size in (0, host.nbytes()):  # torch swaps storages of unequal sizes only if one is empty
        storage._swap_data_ptr_(torch_private.storage_at(host.data_ptr(), storage.device, size))
    storage.allocation = Allocation(host)


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Makes a device tensor describe the memory of a host tensor."""
    if host.is_sparse:
        torch.ops.aten.copy_sparse_to_sparse_.default.redispatch(SPARSE_CPU_KEYS, tensor, to_device(host))
        return tensor
    storage, host_storage = _storage_of(tensor), _storage_of(host)
    allocation = getattr(storage, "allocation", None)
    if allocation is None or allocation.host is not host_storage:
        storage = on_device(host_storage, _device_of(tensor))
    elif (storage.data_ptr(), storage.nbytes()) != (host_storage.data_ptr(), host_storage.nbytes()):
        if _CAN_MOVE:
            _follow_host(storage)
        else:
            storage = on_device(host_storage, _device_of(tensor))
    _SET_STORAGE.redispatch(CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def to_device(host: torch.Tensor) -> torch.Tensor:
    """Presents a host tensor's memory as a tensor on the simulated device."""
    if host.is_sparse:
        return _sparse_like(host, to_device)
    if host.layout != torch.strided:
        raise NotImplementedError("Compressed sparse tensors are not supported on the simulated device.")
    if host._is_zerotensor():
        host = torch.zeros(host.shape, dtype=host.dtype)
    return point_at(torch_private.empty_device_tensor((0,), host.dtype), host.resolve_conj().resolve_neg())


def _sparse_like(tensor: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    indices, values = move(tensor._indices()), move(tensor._values())
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, check_invariants=False, is_coalesced=tensor.is_coalesced()
    )


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    if tensor.is_sparse:
        return _sparse_like(tensor, to_host)
    storage = _storage_of(tensor)
    if allocation := getattr(storage, "allocation", None):
        host_storage = allocation.host
    elif storage.nbytes():  # torch made it from an address: a slice of a storage, or one that is being saved
        host_storage = torch_private.storage_at(storage.data_ptr(), _CPU, storage.nbytes())
    else:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    host = _empty(0, dtype=tensor.dtype, device="cpu")
    size = host_storage.nbytes()
    host.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if host_storage.nbytes() != size:  # the CPU makes room, where a GPU would read past the end
        resize(storage, size)
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} was used after its storage shrank to {size} bytes."
        )
    if tensor.is_conj():
        torch_private.set_conj(host, True)
    if tensor.is_neg():
        torch_private.set_neg(host, True)
    return host
