"""Autocast and gradient scaling."""

from functools import partial
from typing import Any

import torch

from pytest_amdgpu.as_cuda.mapping import Function, Mapping, names_cuda


def install(mapping: Mapping) -> None:
    """Makes CUDA's autocast and gradient scaler act on the selected device."""
    usual_dtype = torch.get_autocast_dtype("cuda")

    def autocast(original: Function) -> Function:
        def construct(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if names_cuda(device_type):
                mapping.note('autocast("cuda")')
                device_type = mapping.device.type
                dtype = dtype or (usual_dtype if device_type == "cpu" else None)
            original(self, device_type, dtype, *args, **kwargs)

        return construct

    def scaler(original: Function) -> Function:
        def construct(self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
            if names_cuda(device):
                mapping.note("GradScaler")
                device = mapping.device.type
            original(self, device, *args, **kwargs)

        return construct

    def cast_inputs(original: Function) -> Function:
        """For `custom_fwd`, which casts only the tensors whose device has the type that it was given."""
        return lambda value, kind, dtype: original(value, mapping.device.type if kind == "cuda" else kind, dtype)

    mapping.wrap(torch.autocast, "__init__", autocast)
    mapping.wrap(torch.GradScaler, "__init__", scaler)
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype"):
        mapping.wrap(torch, name, partial(_autocast_state, mapping))
    mapping.answer(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cuda"))
    mapping.wrap(
        torch, "set_autocast_gpu_dtype", lambda original: lambda dtype: torch.set_autocast_dtype("cuda", dtype)
    )
    mapping.wrap(torch.amp.autocast_mode, "_cast", cast_inputs)


def _autocast_state(mapping: Mapping, original: Function) -> Function:
    """With no device type, these mean CUDA."""

    def state(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], str):
            kwargs["device_type"], args = args[0], args[1:]
        device_type = kwargs.pop("device_type", "cuda")
        return original((mapping.device_type or "cuda") if device_type == "cuda" else device_type, *args, **kwargs)

    return state
