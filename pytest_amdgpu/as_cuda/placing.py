"""The calls that put a tensor on a device, and those that ask where it is."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Function, Mapping, names_cuda
from pytest_amdgpu.backends.sim import accelerator
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import map_tensors

_BOUND_BY_HAND = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "range", "sparse_coo_tensor")
"""They take a device, and no aten schema says so."""
_TYPED_TENSORS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_BEFORE_CUDAS_OWN = 11  # a priority among torch.load's ways of restoring a storage


def install(mapping: Mapping) -> None:
    torch_private.device_constructors()  # a default device knows the factories by this list, which is made only once
    for owner, name in _factories():
        mapping.wrap(owner, name, partial(_factory, mapping))
    mapping.wrap(torch_private.DeviceContext, "__init__", partial(_with_device_first, mapping))
    _moving(mapping)
    _asking(mapping)
    _typed_tensors(mapping)
    _loading(mapping)
    _data_parallel(mapping)


def _factories() -> Iterator[tuple[Any, str]]:
    schemas = (schema for schema in torch_private.all_schemas() if schema.name.startswith("aten::"))
    names = {s.name[6:] for s in schemas if any(a.name == "device" and a.kwarg_only for a in s.arguments)}
    for name in sorted(names.union(_BOUND_BY_HAND) - {"to"}):
        if name.startswith("fft_"):
            yield torch.fft, name.removeprefix("fft_")
        elif not name.startswith("_"):
            yield Tensor if name.startswith("new") else torch, name


def _factory(mapping: Mapping, original: Function) -> Function:
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = mapping.translate(kwargs["device"])
        if kwargs.get("pin_memory"):
            mapping.note("pinned memory")
            kwargs["pin_memory"] = False
        return original(*args, **kwargs)

    return factory


def _with_device_first(mapping: Mapping, original: Function) -> Function:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and names_cuda(args[0]):
            args = (mapping.translate(args[0]), *args[1:])
        elif "device" in kwargs:
            kwargs["device"] = mapping.translate(kwargs["device"])
        return original(self, *args, **kwargs)

    return method


def _moving(mapping: Mapping) -> None:
    to = Tensor.to

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return to(tensor, mapping.translate(device or "cuda", ".cuda()"), non_blocking=non_blocking, **options)

    def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
        mapping.note("pinned memory")
        return accelerator.pin_memory(tensor)

    mapping.wrap(Tensor, "to", partial(_with_device_first, mapping))
    mapping.set(Tensor, "cuda", cuda)
    mapping.set(Tensor, "pin_memory", pin_memory)
    mapping.set(Tensor, "is_pinned", accelerator.is_pinned)
    mapping.set(Tensor, "record_stream", lambda tensor, stream: None)


def _asking(mapping: Mapping) -> None:
    """Code that tests for CUDA takes the path that it would take there. The CPU's tensors can't be told apart."""
    real_device: Any = Tensor.device
    real_is_cuda: Any = Tensor.is_cuda

    def is_disguised(device: torch.device) -> bool:
        return device.type == mapping.device_type != "cpu" and not mapping.is_insider(sys._getframe(2))

    def device(tensor: Tensor) -> torch.device:
        found: torch.device = real_device.__get__(tensor)
        return DISGUISE if is_disguised(found) else found

    def is_cuda(tensor: Tensor) -> bool:
        if not is_disguised(real_device.__get__(tensor)):
            return bool(real_is_cuda.__get__(tensor))
        mapping.note(".is_cuda")
        return True

    def default_device(original: Function) -> Function:
        return lambda: DISGUISE if is_disguised(found := original()) else found

    mapping.set(Tensor, "device", property(device))
    mapping.set(Tensor, "is_cuda", property(is_cuda))
    mapping.wrap(torch, "get_default_device", default_device)


class _TypedTensor(type):
    """In place of `torch.cuda.FloatTensor` and its kin."""

    on_host: Any
    dtype: torch.dtype
    mapping: Mapping

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return cls.place(cls.on_host(*args))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.dtype, value.device.type) == (cls.dtype, cls.mapping.device_type)

    def place(cls, tensor: Tensor) -> Tensor:
        return tensor.to(cls.mapping.translate("cuda", f"torch.cuda.{cls.__name__}"), cls.dtype)


def _typed_tensors(mapping: Mapping) -> None:
    kinds: dict[Any, _TypedTensor] = {}
    for name in (f"{prefix}Tensor" for prefix in _TYPED_TENSORS):
        on_host = getattr(torch, name)
        kind = _TypedTensor(name, (), {"on_host": on_host, "dtype": on_host.dtype, "mapping": mapping})
        kinds[kind] = kinds[f"torch.cuda.{name}"] = kind
        mapping.set(torch.cuda, name, kind)

    def retype(original: Function) -> Function:
        def method(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            return kinds[dtype].place(tensor) if dtype in kinds else original(tensor, dtype, *args, **kwargs)

        return method

    def by_default(original: Function) -> Function:
        def set_default(kind: Any) -> None:
            torch.set_default_device("cuda" if kind in kinds else None)
            original(kinds[kind].on_host if kind in kinds else kind)

        return set_default

    mapping.wrap(Tensor, "type", retype)
    mapping.wrap(torch, "set_default_tensor_type", by_default)


def _loading(mapping: Mapping) -> None:
    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        # A file that was saved on any card goes onto this one.
        return torch.serialization.default_restore_location(storage, str(mapping.translate("cuda", "torch.load")))

    way = (_BEFORE_CUDAS_OWN, lambda storage: None, restore)
    torch.serialization.register_package(*way)
    mapping.callback(torch_private.storage_restorers.remove, way)
    mapping.set(torch.UntypedStorage, "cuda", lambda storage, *_, **__: restore(storage, "cuda"))


def _data_parallel(mapping: Mapping) -> None:
    """With one card it only moves the module and its inputs, but through CUDA's own scatter."""

    def construct(wrapper: Any, module: nn.Module, device_ids: Any = None, *_: Any, **__: Any) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module, wrapper.device_ids = module.to(mapping.translate("cuda", "nn.DataParallel")), [0]

    def forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor.to(mapping.device), (args, kwargs))
        return wrapper.module(*args, **kwargs)

    mapping.set(nn.DataParallel, "__init__", construct)
    mapping.set(nn.DataParallel, "forward", forward)
