"""DirectML's tensors have no storage, which changes how they are copied, saved and loaded."""

import copy
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn
from unittest import mock

import numpy
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils import dlpack

from pytest_amdgpu.backends.sim import accelerator
from pytest_amdgpu.backends.sim.storages import replace_method
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.advice import table
from pytest_amdgpu.prediction.composites import run_composite
from pytest_amdgpu.prediction.profile import Rule, directml
from pytest_amdgpu.prediction.router import Router

__tracebackhide__ = True

_DO_NOTHING = [
    Rule(f"Tensor.{name}", (), "mismatch", "the tensor stays as it was")
    for name in ("set_", "to_sparse", "to_sparse_coo")
]
_PIN = Rule("Tensor.pin_memory", (), "raises", "this torch pins memory through CUDA, whatever the device")
_MAP_LOCATION, _WEIGHTS_ONLY, _SPARSE = (
    "torch.load(map_location=DEVICE)",
    "torch.load(weights_only=True)",
    "a sparse tensor",
)
# The simulation needs the storage, and what a newer torch asks for says nothing of DirectML's torch.
_MAY_LOOK = ("pytest_amdgpu", "torch")
_FOR_THE_USER = ("torch.utils.dlpack", "torch.multiprocessing.reductions")
_OTHER_DTYPE, _TO_DLPACK = "a view as another dtype", "to_dlpack"
_ON_THE_CPU = "Do this while the tensor is on the CPU."
_BEFORE_TORCHS_OWN = 15  # a priority among torch.load's ways of restoring a storage


class OpaqueTensors:
    """Makes the simulated device's tensors behave as if they had no storage."""

    def __init__(self, router: Router, device_type: str) -> None:
        self._router, self._device_type = router, device_type
        self._surface = {name: replace(rule, op=name) for name, rule in directml().surface.items() if rule}
        self._library = torch.library.Library("_", "IMPL")
        self._aten = torch.library.Library("aten", "IMPL")

    def install(self) -> None:
        # No GPU has what raises a TypeError, such as numpy(). What ends the process is a kernel, and has its rule.
        lacking = [r for r in self._surface.values() if r.op.startswith("Tensor.") and r.error != "TypeError"]
        rules = {rule.op.removeprefix("Tensor."): rule for rule in (*lacking, *_DO_NOTHING) if rule.effect != "crash"}
        replacements: dict[str, Callable[..., Any]] = {
            **{name: partial(self._use_storage, rule, getattr(Tensor, name)) for name, rule in rules.items()},
            "__deepcopy__": partial(_clone, Tensor.__deepcopy__),
            "_reduce_ex_internal": _save_as_array,
        }
        for name, replacement in replacements.items():
            replace_method(Tensor, name, self._device_type, replacement)
        if Tensor.pin_memory is accelerator.pin_memory:  # else `cuda` is being mapped, and pinning with it
            replace_method(Tensor, "pin_memory", "cpu", partial(self._use_storage, _PIN, accelerator.pin_memory))
        self._aten.impl("view.dtype", self._view_as, "PrivateUse1")
        for module in (torch, dlpack):
            vars(module)["to_dlpack"] = self._exporting(module.to_dlpack)
        self._library.fallback(self._make_sparse, "SparsePrivateUse1")
        torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda storage: None, self._restore_storage)
        torch.load = torch.serialization.load = self._loading_arrays(torch.load)

    def _use_storage(self, rule: Rule, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")  # past `replace_method`
        # `Module.share_memory` calls this one for the user.
        if rule.op == "Tensor.share_memory_" or caller in _FOR_THE_USER or caller.partition(".")[0] not in _MAY_LOOK:
            self._router.block(rule, "Leave it out." if rule is _PIN else _ON_THE_CPU)
        return method(*args, **kwargs)

    def _view_as(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype != tensor.dtype:
            self._router.block(self._surface[_OTHER_DTYPE], _ON_THE_CPU)
        view: Tensor = run_composite(torch.ops.aten.view.dtype, tensor, dtype)
        return view

    def _exporting(self, to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
        def export(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not tensor.is_cpu:
                self._router.block(self._surface[_TO_DLPACK], _ON_THE_CPU)
            return to_dlpack(tensor, *args, **kwargs)

        return export

    def _make_sparse(self, *_: Any, **__: Any) -> NoReturn:
        self._router.block(self._surface[_SPARSE], "Make the tensor dense, or keep it and its products on the CPU.")
        raise NotImplementedError("The simulated device has no sparse tensors, so the rest is unknown.")

    def _restore_storage(self, storage: object, location: str) -> None:
        if self._is_device(location):
            self._router.block(self._surface[_MAP_LOCATION], table()["directml-map-location"].fix)

    def _is_device(self, location: str) -> bool:
        return location.partition(":")[0] == self._device_type

    def _loading_arrays(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """DirectML's torch has `weights_only` off by default. Here it stays on, and lets plain arrays through."""
        locate = torch_private.restore_location  # called for each tensor that was saved with no storage
        rebuild_array, dtypes = numpy.empty(0).__reduce__()[0], {type(numpy.dtype(code)) for code in "?bBhilqefd"}
        of_arrays = {rebuild_array, bytes, numpy.ndarray, numpy.dtype, *dtypes}

        @wraps(load)
        def load_arrays(*args: Any, **kwargs: Any) -> Any:
            missing: list[Any] = list(of_arrays.difference(torch.serialization.get_safe_globals()))
            with (
                torch.serialization.safe_globals(missing),
                mock.patch(f"{locate.__module__}.{locate.__name__}", wraps=locate) as located,
            ):
                loaded = load(*args, **kwargs)
            if kwargs.get("weights_only") and any(self._is_device(str(call.args[0])) for call in located.mock_calls):
                self._router.block(self._surface[_WEIGHTS_ONLY], "Move the tensors to the CPU before saving them.")
            return loaded

        return load_arrays


def _clone(deepcopy: Callable[..., Tensor], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """So the copies of two views share nothing."""
    if type(tensor) is not Tensor or not tensor.is_leaf:
        return deepcopy(tensor, memo)
    if id(tensor) not in memo:
        memo[id(tensor)] = clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        clone.grad = copy.deepcopy(tensor.grad, memo)
        vars(clone).update(copy.deepcopy(vars(tensor), memo))
    copied: Tensor = memo[id(tensor)]
    return copied


def _save_as_array(tensor: Tensor, protocol: int) -> tuple[Any, ...]:
    arguments = (tensor.numpy(force=True), tensor.dtype, str(tensor.device), tensor.requires_grad)
    return torch_private.rebuild_from_array, arguments
