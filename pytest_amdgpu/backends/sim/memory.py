"""The simulated device's memory: host memory, presented to torch as the device's own, and counted."""

import torch

from pytest_amdgpu.base import torch_private

CPU_KEYS = torch_private.DispatchKeySet(torch_private.parse_key("CPU"))
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


class Allocation:
    """Keeps a device storage's bytes alive, and counts them for as long as it lives."""

    live_bytes = 0
    peak_bytes = 0

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host = host
        self.size = host.nbytes()
        Allocation.live_bytes += self.size
        Allocation.peak_bytes = max(Allocation.peak_bytes, Allocation.live_bytes)

    def __del__(self) -> None:
        type(self).live_bytes -= self.size


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Makes a device tensor describe the memory of a host tensor."""
    host_storage = host.untyped_storage()
    storage = torch_private.storage_at(host_storage.data_ptr(), tensor.device, host_storage.nbytes())
    storage.allocation = Allocation(host_storage)
    _SET_STORAGE.redispatch(CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def to_device(host: torch.Tensor) -> torch.Tensor:
    if host.layout != torch.strided:
        raise NotImplementedError("Sparse tensors are not supported on the simulated device.")
    if host._is_zerotensor():
        host = torch.zeros(host.shape, dtype=host.dtype)
    return point_at(torch_private.empty_device_tensor((0,), host.dtype), host.resolve_conj().resolve_neg())


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    if allocation is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(allocation.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch_private.set_conj(host, True)
    if tensor.is_neg():
        torch_private.set_neg(host, True)
    return host
