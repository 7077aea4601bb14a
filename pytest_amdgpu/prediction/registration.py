"""Gives the simulated device the kernels that the profile's device has, so that ops decompose alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.backends.sim import autocast, kernels
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.prediction.composites import IMPLICIT, composite_key, run_composite
from pytest_amdgpu.prediction.opaque import OpaqueTensors
from pytest_amdgpu.prediction.profile import Profile
from pytest_amdgpu.prediction.router import Router

OLDER_NAMES = {
    "aten::_safe_softmax": "aten::_softmax.out",
    # Optimizers have since been rewritten to use these.
    "aten::_foreach_lerp_.ScalarList": "aten::lerp.Scalar_out",
    "aten::_foreach_clone": "aten::copy_",
    "aten::_foreach_rsqrt": "aten::rsqrt.out",
    "aten::_foreach_rsqrt_": "aten::rsqrt.out",
}


def _cosine_similarity(x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    """A newer torch clamps with a tensor, for which DirectML has no kernel."""
    dtype, units = torch.result_type(x1, x2), []
    for x in torch.broadcast_tensors(x1.to(dtype), x2.to(dtype)):
        length = torch.linalg.vector_norm(x, 2, dim, keepdim=True).clone()
        with torch.no_grad():
            length.clamp_min_(eps)
        units.append(x / length)
    return torch.sum(units[0] * units[1], dim)


OLDER_COMPOSITES = {"cosine_similarity": _cosine_similarity}


__tracebackhide__ = True

Kernel = Callable[..., Any]
# Every device has these, or the probes would have refused it, and a matrix does not list them all.
_PLUMBING = ("empty", "empty_strided", "_copy_from", "_copy_from_and_resize", "_local_scalar_dense", "resize_", "set_")
_COPIES = ("copy_", "_to_copy", "_copy_from", "_copy_from_and_resize", "_unsafe_view", "lift_fresh_copy")


class Registration:
    """Registers a profile's kernels with torch's dispatcher, and sends their calls through the router."""

    def __init__(self, profile: Profile, device_type: str) -> None:
        self._profile, self._router = profile, Router(profile, device_type)
        self._device_type = device_type
        self._composites = set(profile.composites)
        self._has_older_torch = bool(profile.composites) and torch.__version__ != profile.torch
        self._own = {*profile.kernels, *profile.fallbacks, *profile.missing, *profile.measured}

    def __call__(self) -> tuple[dict[OpOverload, Kernel], Kernel]:
        """The kernels of aten's ops, and the one for those of other libraries."""
        autocast.observers.append(self._router.under_autocast)
        if self._profile.backend == "directml":
            OpaqueTensors(self._router, self._device_type).install()
        usual = kernels.table()
        routed = {}
        for name in torch_private.all_op_names():
            if name.startswith("aten::") and composite_key(name) != IMPLICIT:
                op = kernels.overload(name)
                if kernel := self._kernel_for(op, usual.get(op)):
                    routed[op] = kernel
        if (argsort := torch.ops.aten.argsort.stable).name() in self._own:  # it has since become a composite
            routed[argsort] = partial(self._route, argsort, argsort.name(), kernels.Kernel(argsort))
        if self._has_older_torch:
            for name, composite in OLDER_COMPOSITES.items():
                for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference_mode skips the first
                    torch.library.impl(f"aten::{name}", key, composite)
        return routed, self._extension_op

    def _kernel_for(self, op: OpOverload, usual: Kernel | None) -> Kernel | None:
        name, is_composite = op.name(), bool(composite_key(op.name()))
        if self._has_older_torch:
            name = OLDER_NAMES.get(name, name)
        # Views, and changes to a tensor's shape, have to reach the device's own tensor.
        is_whole = not (op.is_view or torch.Tag.inplace_view in op.tags or op._opname in _COPIES)
        if op is torch.ops.aten.convolution_backward.default and usual and name in self._composites:
            return partial(self._route, op, name, usual)  # what it would call has no CPU kernel to borrow
        if name in self._own and (usual or is_whole):
            return partial(self._route, op, name, usual or kernels.Kernel(op))
        if is_composite and (name in self._composites or name in self._own or self._profile.measured):
            if usual and self._profile.measured:
                return partial(self._unknown, op, usual)
            return partial(self._route, op, name, partial(run_composite, op)) if self._router.has_rules(name) else None
        if usual is None and not (is_composite and is_whole):
            return None
        if usual and (op._opname in _PLUMBING or (op.is_view and self._profile.measured)):
            return partial(self._route, op, name, usual)
        if name in self._composites and usual:
            return partial(self._as_composite, op, usual)
        return partial(self._unknown, op, usual or kernels.Kernel(op))

    def _route(self, op: OpOverload, name: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        self._router.before(op, name, args, kwargs)
        result = kernel(*args, **kwargs)
        self._router.after(name, result)
        return result

    def _as_composite(self, op: OpOverload, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        """For an op that was a composite in the profile's torch, and is none in this."""
        self._router.fall_back(self._profile.composite_fallbacks.get(op.name(), ()))
        return self._route(op, op.name(), kernel, *args, **kwargs)

    def _unknown(self, op: OpOverload, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        why = (
            "was not measured"
            if self._profile.measured
            else f"is not known in this form in torch {self._profile.torch}"
        )
        self._router.is_unknown(op.name(), why)
        return self._route(op, op.name(), kernel, *args, **kwargs)

    def _extension_op(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        # The backend's fallback takes any library's op that has a CPU kernel.
        if op.name() not in self._own and self._profile.fallbacks and not op.name().startswith("aten::"):
            self._router.fall_back([op.name()])
        elif op.name() not in self._own:
            return self._unknown(op, kernels.Kernel(op), *args, **kwargs)
        return self._route(op, op.name(), kernels.Kernel(op), *args, **kwargs)
