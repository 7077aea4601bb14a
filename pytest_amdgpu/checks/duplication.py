"""Copies a model whole: also what `copy.deepcopy` refuses, and what it would leave tied to the original."""

import copy
import enum
import gc
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pytest_amdgpu.checks.closures import Rebinder

_ATOMS = (type, types.CodeType, enum.Enum, property, str, bytes, int, float, complex, types.NoneType)
_REFERRING = (types.FunctionType, types.BuiltinMethodType, weakref.ref)
_CONTAINERS = (list, dict, set, deque)
_SERVICES = (
    *("threading.", "queue.", "concurrent.", "multiprocessing.", "asyncio.", "logging.", "tempfile."),
    *("torch._library.", "torch.library.", "torch._ops."),
)
"""The packages whose objects stand for something outside the model, and break if they are copied piece by piece."""
_FROM_A_DEVICE = "_amdgpu_from_a_device"
"""Marks a tensor of a copy, so that it goes back to the device in a copy of that copy."""


class UnfitModel(TypeError):
    """The model or batch can't be checked as it is. The message names the cause and the workaround."""


def duplicate(model: nn.Module, device: torch.device) -> nn.Module:
    """Tensors that are on the CPU stay there, for `to` to move. Those on another device go to `device`."""
    __tracebackhide__ = True
    memo: dict[int, Any] = {}
    parts = list(_parts_of(model, memo, device))
    owned = [part for part in parts if isinstance(part, _CONTAINERS) or _is_instance(part)]
    rebinder = Rebinder(owned, memo)
    rebinder.reserve(part for part in parts if type(part) is types.FunctionType)
    seeds = dict(memo)
    try:
        with torch.no_grad():  # or a scripted module's weights would send their gradients to the original's
            twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise UnfitModel(
            f"the checks work on copies of the model, and {_uncopyable_part(model, seeds)} can't be copied "
            f"({error!r:.200}). Take it off the model for the check, or leave it out in `__getstate__`."
        ) from None
    if twin is model:
        raise UnfitModel("the checks work on copies of the model, but its `__deepcopy__` gives the model itself.")
    _pair_scripted_parts(model, memo)
    for module in twin.modules():
        for attributes in (vars(module), *(x for x in vars(module).values() if type(x) in (dict, OrderedDict))):
            rebinder.mend(attributes)
    rebinder.finish()
    return twin


def _parts_of(model: nn.Module, memo: dict[int, Any], device: torch.device) -> Iterator[Any]:
    """What `deepcopy` would meet. Whatever it can't be left to copy gets its counterpart in `memo`."""
    pending: list[Any] = [model]
    seen = set()
    while pending:
        part = pending.pop()
        kind = type(part)
        if id(part) in seen or issubclass(kind, _ATOMS):
            continue
        seen.add(id(part))
        if issubclass(kind, torch.Tensor):
            if (counterpart := _tensor_counterpart(part, device)) is not None:
                memo[id(part)] = counterpart
            yield part
        elif issubclass(kind, _REFERRING):
            yield part
        elif kind is types.GeneratorType:
            memo[id(part)] = _SpentGenerator(part.__qualname__)
        elif _is_shared(part):
            memo[id(part)] = part
        else:
            yield part
            pending += gc.get_referents(part)


def _is_instance(part: Any) -> bool:
    return hasattr(part, "__dict__") and not issubclass(type(part), (*_REFERRING, types.MethodType))


def _tensor_counterpart(tensor: torch.Tensor, device: torch.device) -> torch.Tensor | None:
    if is_lazy(tensor):
        kind: Any = type(tensor)
        return None if isinstance(tensor, nn.Parameter) else kind(tensor.requires_grad, "cpu", tensor.dtype)
    follows_the_model = hasattr(tensor, _FROM_A_DEVICE) or not (tensor.is_cpu or tensor.is_meta)
    if follows_the_model and type(tensor) in (torch.Tensor, nn.Parameter):
        moved = tensor.detach().to(device, copy=True)
        if type(tensor) is nn.Parameter:
            moved = nn.Parameter(moved, tensor.requires_grad)
        setattr(moved, _FROM_A_DEVICE, True)
        return moved
    return None if tensor.is_leaf else tensor.detach().clone()  # such as weight_norm's weight, or a kept activation


def _is_shared(part: Any) -> bool:
    """Locks, files, loggers, pools, registered ops and other handles: the copy uses the same one."""
    kind = type(part)
    if kind in (*_CONTAINERS, tuple, types.MethodType) or issubclass(kind, nn.Module):
        return False
    # The copy of an object with a finaliser would close what the original still uses.
    if hasattr(kind, "__del__") or any(f"{base.__module__}.".startswith(_SERVICES) for base in kind.__mro__):
        return True
    if hasattr(kind, "__deepcopy__"):
        return False
    try:
        part.__reduce_ex__(4)
    except Exception:
        return True
    return False


class _SpentGenerator:
    """Stands for a generator that the model holds, which can't be copied and which a run would use up."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> "_SpentGenerator":
        return self

    def __next__(self) -> NoReturn:
        raise UnfitModel(
            f"the model reads from a generator that it holds ({self._name}), which gives each value once, "
            "but the checks run it several times. Hold a list, or an iterator over one."
        )


def _pair_scripted_parts(model: nn.Module, memo: dict[int, Any]) -> None:
    """TorchScript copies a module in C++, which tells `memo` nothing and forgets what needs a gradient."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule) and id(module) in memo:
            copied = memo[id(module)]
            memo.update(zip(map(id, module.children()), copied.children(), strict=False))
            for weight, copied_weight in zip(module.parameters(), copied.parameters(), strict=False):
                copied_weight.requires_grad_(weight.requires_grad)
                copied_weight.__class__ = nn.Parameter  # which `to` insists on for an extension's device
                memo.setdefault(id(weight), copied_weight)


def _uncopyable_part(model: nn.Module, seeds: dict[int, Any]) -> str:
    modules = {id(module): module for module in model.modules()}
    for path, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            try:
                copy.deepcopy(value, seeds | modules)
            except Exception:
                return f"`{path}.{name}`, a {type(value).__name__},"
    return f"this {type(model).__name__}"
