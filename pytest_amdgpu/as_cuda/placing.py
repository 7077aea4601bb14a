"""The calls that put a tensor on a device, and those that ask where it is."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, nn

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Function, Mapping, names_cuda
from pytest_amdgpu.backends.sim import accelerator
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.trees import map_tensors

_BOUND_BY_HAND = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "range", "sparse_coo_tensor")
"""They take a device, and no aten schema says so."""
_TYPED_TENSORS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_NAMING_DEVICES = (torch.device, str, int)
_PLAIN = (Tensor, nn.Parameter, nn.UninitializedParameter)
_BEFORE_CUDAS_OWN = 11  # a priority among torch.load's ways of restoring a storage


def install(mapping: Mapping) -> None:
    """Redirects the factories, `.to`, `.cuda` and `torch.load` to the selected device."""
    torch_private.device_constructors()  # a default device knows the factories by this list, which is made only once
    for owner, name in _factories():
        mapping.wrap(owner, name, partial(_factory, mapping))
    mapping.wrap(torch_private.DeviceContext, "__init__", partial(_with_device_first, mapping))
    _moving(mapping)
    _keeping_parameters(mapping)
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
            return accelerator.mark_pinned(original(*args, **kwargs | {"pin_memory": False}))
        return original(*args, **kwargs)

    return factory


def _with_device_first(mapping: Mapping, original: Function) -> Function:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _NAMING_DEVICES):
            args = (mapping.translate(args[0]), *args[1:])
        elif "device" in kwargs:
            kwargs["device"] = mapping.translate(kwargs["device"])
        return original(self, *args, **kwargs)

    return method


def _moving(mapping: Mapping) -> None:
    to = Tensor.to

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        if device is not None and not names_cuda(device) and torch.device(device).type != mapping.device.type:
            raise RuntimeError("Invalid device, must be cuda device")
        target = mapping.translate(device if names_cuda(device) else "cuda", ".cuda()")
        return to(tensor, target, non_blocking=non_blocking, **options)

    def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
        mapping.note("pinned memory")
        return accelerator.pin_memory(tensor)

    mapping.wrap(Tensor, "to", partial(_with_device_first, mapping))
    mapping.wrap(nn.Module, "to", partial(_with_device_first, mapping))
    mapping.set(Tensor, "cuda", cuda)
    mapping.set(Tensor, "pin_memory", pin_memory)
    mapping.set(Tensor, "is_pinned", accelerator.is_pinned)
    mapping.set(Tensor, "record_stream", lambda tensor, stream: None)
    lazy = vars(nn.parameter)["UninitializedTensorMixin"]  # it knows the methods that it allows by their identity
    mapping.set(lazy, "_allowed_methods", [*vars(lazy)["_allowed_methods"], Tensor.to, cuda, Tensor.get_device])


def _keeping_parameters(mapping: Mapping) -> None:
    """A module that moves to CUDA keeps its parameters, so tied weights stay tied and an earlier optimizer still works.

    For any other backend torch makes new ones, whose contents are then swapped into the old.
    """
    real_data: Any = Tensor.data

    def crosses(old: Any, new: Any) -> bool:
        is_plain = all(type(tensor) in _PLAIN and not tensor.is_meta for tensor in (old, new))
        return is_plain and old.is_cpu != new.is_cpu and not mapping.disguised.isdisjoint({old.device, new.device})

    def make(original: Function) -> Function:
        def apply(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            before = dict(module._parameters)
            result = original(module, *args, **kwargs)
            for name, old in before.items():
                new = module._parameters.get(name)
                if old is not None and new is not None and crosses(old, new):
                    with contextlib.suppress(RuntimeError):  # a graph still holds it
                        _swap(old, new)
                        module._parameters[name] = old
            return result

        return apply

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if crosses(tensor, data) and tensor.is_leaf:
            _swap(tensor, data.detach().requires_grad_(tensor.requires_grad))
        else:
            real_data.__set__(tensor, data)

    mapping.wrap(nn.Module, "_apply", make)
    mapping.set(Tensor, "data", property(real_data.__get__, set_data))


def _swap(old: Tensor, new: Tensor) -> None:
    torch_private.swap_contents(old, new)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, name):  # setting them attaches them to the new contents
            setattr(old, name, hooks)


def _asking(mapping: Mapping) -> None:
    """Code that tests for CUDA takes the path that it would take there. The CPU's tensors can't be told apart."""
    real_device, real_is_cuda = (cast(Any, attribute).__get__ for attribute in (Tensor.device, Tensor.is_cuda))
    disguised, is_insider = mapping.disguised, mapping.is_insider

    def device(tensor: Tensor) -> torch.device:
        found: torch.device = real_device(tensor)
        return DISGUISE if found in disguised and not is_insider(sys._getframe(1)) else found

    def is_cuda(tensor: Tensor) -> bool:
        if real_device(tensor) not in disguised or is_insider(sys._getframe(1)):
            return bool(real_is_cuda(tensor))
        mapping.note(".is_cuda")
        return True

    def index(original: Function) -> Function:
        return lambda tensor: 0 if tensor.device in disguised and not is_insider(sys._getframe(1)) else original(tensor)

    def default_device(original: Function) -> Function:
        return lambda: DISGUISE if (found := original()) in disguised and not is_insider(sys._getframe(1)) else found

    mapping.set(Tensor, "device", property(device))
    mapping.set(Tensor, "is_cuda", property(is_cuda))
    mapping.wrap(Tensor, "get_device", index)
    mapping.wrap(torch, "get_default_device", default_device)


class _TypedTensor(type):
    """In place of `torch.cuda.FloatTensor` and its kin."""

    on_host: Any
    dtype: torch.dtype
    mapping: Mapping

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        cls.mapping.require_first(device)
        return cls.place(args[0] if len(args) == 1 and isinstance(args[0], cls) else cls.on_host(*args))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.dtype, value.device.type) == (cls.dtype, cls.mapping.device_type)

    def place(cls, tensor: Tensor) -> Tensor:
        return tensor.to(cls.mapping.translate("cuda", f"torch.cuda.{cls.__name__}"), cls.dtype)


def _typed_tensors(mapping: Mapping) -> None:
    kinds: dict[Any, _TypedTensor] = {}
    for name in (f"{prefix}Tensor" for prefix in _TYPED_TENSORS):
        on_host = getattr(torch, name)
        public = {"__module__": "torch.cuda", "dtype": on_host.dtype, "layout": torch.strided, "is_cuda": True}
        kind = _TypedTensor(name, (), {**public, "is_sparse": False, "on_host": on_host, "mapping": mapping})
        kinds[kind] = kinds[f"torch.cuda.{name}"] = kind
        mapping.set(torch.cuda, name, kind)

    def retype(original: Function) -> Function:
        def method(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if dtype in kinds:
                return kinds[dtype].place(tensor)
            found = original(tensor, dtype, *args, **kwargs)
            if dtype is None and tensor.device in mapping.disguised and not mapping.is_insider(sys._getframe(1)):
                return f"torch.cuda.{found.rpartition('.')[2]}"
            return found

        return method

    legacy_constructor = mapping.enter_context(contextlib.ExitStack())

    def construct(cls: type[Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """`torch.Tensor([1.0])` follows the default type, and not the default device."""
        made: Tensor = Tensor.__base__.__new__(cls, *args, **kwargs)
        is_placed = kwargs.get("device") or any(isinstance(x, Tensor) for x in args)
        return made.to(mapping.device) if cls is Tensor and not is_placed else made

    def by_default(original: Function) -> Function:
        def set_default(t: Any) -> None:
            legacy_constructor.close()
            if t in kinds:
                legacy_constructor.enter_context(mock.patch.object(Tensor, "__new__", staticmethod(construct)))
            torch.set_default_device(
                mapping.translate("cuda", f"torch.cuda.{kinds[t].__name__}") if t in kinds else None
            )
            original(kinds[t].on_host if t in kinds else t)

        return set_default

    mapping.wrap(Tensor, "type", retype)
    mapping.wrap(torch, "set_default_tensor_type", by_default)


def _loading(mapping: Mapping) -> None:
    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        # A file that was saved on any card goes onto this one.
        return torch.serialization.default_restore_location(storage, str(mapping.translate("cuda", "torch.load")))

    def tag(storage: Any) -> str | None:
        """A checkpoint names `cuda`, as the program's own `map_location` and any later reader expect."""
        return str(DISGUISE) if storage.device in mapping.disguised else None

    def load_script(original: Function) -> Function:
        return lambda f, map_location=None, *args, **kwargs: original(
            f, mapping.translate(map_location), *args, **kwargs
        )

    mapping.wrap(torch.jit, "load", load_script)
    way = (_BEFORE_CUDAS_OWN, tag, restore)
    torch.serialization.register_package(*way)
    mapping.callback(torch_private.storage_restorers.remove, way)
    mapping.set(torch.UntypedStorage, "cuda", lambda storage, *_, **__: restore(storage, "cuda"))


def _data_parallel(mapping: Mapping) -> None:
    """With one card it only moves the module and its inputs, but through CUDA's own scatter."""

    def construct(
        wrapper: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        for device in (*(device_ids or ()), output_device):
            mapping.require_first(device)
        nn.Module.__init__(wrapper)
        wrapper.module = module.to(mapping.translate("cuda", "nn.DataParallel"))
        wrapper.device_ids, wrapper.output_device, wrapper.src_device_obj, wrapper.dim = [0], 0, DISGUISE, dim

    def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor.to(mapping.device), (args, kwargs))
        return wrapper.module(*args, **kwargs)

    def call_once(module: Any, inputs: Any, device_ids: Any, output_device: Any, dim: int, module_kwargs: Any) -> Any:
        wrapper = nn.DataParallel(module, device_ids, output_device, dim)
        return wrapper(*(inputs if isinstance(inputs, tuple) else [inputs]), **module_kwargs or {})

    mapping.answer(nn.parallel, "data_parallel", call_once)
    mapping.set(nn.DataParallel, "__init__", construct)
    mapping.set(nn.DataParallel, "forward", forward)
