"""Before a check, makes sure that a copy of the model stands on its own, and can leave the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.batches import has_iterators
from pytest_amdgpu.checks.compiled import eagerly
from pytest_amdgpu.checks.duplication import UnfitModel
from pytest_amdgpu.checks.fallback import unwatched
from pytest_amdgpu.checks.generators import keeping_generators
from pytest_amdgpu.checks.model_copy import CPU, Subject
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.numerics.wrapped_numbers import rewrapped

_TRANSFERS = ("_to_copy", "to", "copy_", "detach", "lift_fresh")
_WORKAROUND = (
    "The checks work on copies, and something in this one, such as a global name, still leads to the original. "
    "Reach the model through `self`, or through a hook's first argument."
)


def dry_run(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> bool:
    """Tries a copy of the model before a check, and raises UnfitModel if it can't be checked as it is.

    Returns whether the copy drew random numbers. Any other exception is left to the check itself, since these runs are
    under a mode.

    `dtype` is that of the inputs, for a model that is in half precision.
    """
    __tracebackhide__ = True
    with unwatched(), keeping_generators(device), eagerly():
        drew_random_numbers, error = _run_apart(model, batch, dtype)
        if isinstance(error, UnfitModel):
            raise UnfitModel(str(error))
        if error and isinstance(batch, DataLoader):
            raise UnfitModel("batch is a DataLoader, which the model does not take. Give one: `next(iter(loader))`.")
        if error and has_iterators(batch):
            raise UnfitModel(
                f"the batch has an iterator, with which the model fails on the CPU too ({error!r:.200}). "
                "Give a fresh one, a list, or one batch: `next(batches)`."
            )
        if device.type != "cpu" and not error and any(map(_has_cpu_constants, model.modules())):
            _require_movable(model, batch, device, dtype)
    return drew_random_numbers


def _run_apart(model: nn.Module, batch: Any, dtype: torch.dtype | None) -> tuple[bool, Exception | None]:
    """Runs a copy on the CPU, and returns whether it drew random numbers, and what stopped it.

    The original is as it was, whatever the copy tries.
    """
    tripwire, drew, error = _Tripwire(model), False, None
    with _attributes_restored(model) as changed:
        try:
            drew = _run_watched(Subject(model, batch, CPU, watch=tripwire), dtype)
        except Exception as raised:
            error = raised
    if tripwire.touched:
        error = UnfitModel(f"a copy of the model uses the original's `{tripwire.touched}`. {_WORKAROUND}")
    elif changed:
        error = UnfitModel(f"a copy of the model changes the original's `{changed[0]}`. {_WORKAROUND}")
    return drew, error


def _run_watched(subject: Subject, input_dtype: torch.dtype | None) -> bool:
    subject.input_dtype = input_dtype
    subject.run()
    return subject.drew_random_numbers


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


class _Tripwire(PlainDispatchMode):
    """Stops an op before it reads or writes a weight or buffer of the original's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._named = [*model.named_parameters(prefix="model"), *model.named_buffers(prefix="model")]
        self._names = {_memory_of(tensor): name for name, tensor in self._named}
        self.touched = ""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _tensors(args, kwargs):
            if name := self._names.get(_memory_of(tensor)):
                self.touched = name
                raise UnfitModel(name)
        return func(*rewrapped(func, args), **(kwargs or {}))


def _memory_of(tensor: torch.Tensor) -> tuple[str, int]:
    """The same for a tensor and its views, where it has a storage to tell by."""
    with suppress(RuntimeError):
        if not is_lazy(tensor) and tensor.is_cpu and (address := tensor.untyped_storage().data_ptr()):
            return "storage", address
    return "tensor", id(tensor)


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[list[str]]:
    """Afterwards the list names the attributes that had to be restored."""
    holders = [(path, vars(module)) for path, module in model.named_modules(prefix="model")]
    holders += [
        (f"{path}.{name}", value)
        for path, attributes in holders
        for name, value in attributes.items()
        if type(value) is list or isinstance(value, dict)
    ]
    changed: list[str] = []
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.__getstate__()  # copying one may refresh its list of weights
    before = [_entries(holder) for _, holder in holders]
    try:
        yield changed
    finally:
        for (path, holder), then in zip(holders, before, strict=True):
            now = _entries(holder)
            if keys := [key for key in then | now if key not in then or key not in now or then[key] is not now[key]]:
                changed.append(f"{path}.{keys[0]}" if isinstance(keys[0], str) else path)
                holder.clear()
                if isinstance(holder, dict):
                    holder.update(then)
                else:
                    holder.extend(then.values())


def _entries(holder: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def _has_cpu_constants(module: nn.Module) -> bool:
    """Tracing writes devices into the graph, and freezing the weights too. `to` moves neither."""
    if not isinstance(module, torch.jit.ScriptModule) or not hasattr(module, "inlined_graph"):
        return False
    graph: Any = module.inlined_graph  # its nodes live only as long as it does
    constants = graph.findAllNodes("prim::Constant")
    return any(node.output().type().kind() in ("DeviceObjType", "TensorType") for node in constants)


class _Whereabouts(PlainDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.computed_on_device = False
        self.failed = self.mixed_devices = False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        on_cpu = {tensor.is_cpu for tensor in _tensors(args, kwargs) if tensor.dim()}
        self.computed_on_device |= False in on_cpu and func._opname not in _TRANSFERS
        try:
            return func(*rewrapped(func, args), **(kwargs or {}))
        except Exception:
            self.failed, self.mixed_devices = True, len(on_cpu) > 1
            raise


def _require_movable(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    __tracebackhide__ = True
    seen = _Whereabouts()
    with suppress(Exception):
        _run_watched(Subject(model, batch, device, watch=seen), dtype)
    if seen.mixed_devices or not (seen.computed_on_device or seen.failed):
        raise UnfitModel(
            "the model was traced or frozen with the CPU in its graph, as a device or as constant tensors, so it "
            f"can't run on {device}. Give the module that it was made from, or one from `torch.jit.script`."
        )
