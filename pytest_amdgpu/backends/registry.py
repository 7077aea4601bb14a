"""From the value of --amd-backend to an adapter."""

import pkgutil
import sys
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import cast

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import NoDevice, SetupError, unknown_name

ENTRY_POINT_GROUP = "pytest_amdgpu.backends"
AUTO = "auto"
PREDICTING, PREDICTING_ROCM = "sim-directml", "sim-rocm"
AMD_BACKENDS = ("rocm", "directml", "opencl", "vulkan")
"""In the order that `auto` tries them."""

_BUILT_IN = {
    "directml": "backends.directml:DirectML",
    "rocm": "backends.cuda:Rocm",
    "opencl": "backends.opencl:OpenCL",
    "vulkan": "backends.vulkan:Vulkan",
    "cuda": "backends.cuda:Cuda",
    "cpu": "backends.cpu:Cpu",
    "sim": "backends.sim:Simulated",
    PREDICTING: "prediction.imitation:Imitation",
    PREDICTING_ROCM: "prediction.rocm.imitation:RocmImitation",
}
"""Named as entry points are, so that an adapter may live in any package, and is imported only when it is asked for."""
_ALIASES = {"dml": "directml", "ocl": "opencl", "hip": "rocm", "sim-dml": "sim-directml"}
_TORCH = ("torch", "Install the PyTorch build for your backend; for `sim` and `cpu`, `pip install torch` will do.")


def backend_name(given: str) -> str:
    """Checks a name, and returns its usual spelling."""
    given = given.strip()
    if ":" in given:
        module, _, device = given.partition(":")
        if not device or not all(part.isidentifier() for part in module.split(".")):
            raise SetupError(f"backend {given!r} is not MODULE:DEVICE. An example is torch_webgpu:webgpu:0.")
        return given
    name = _ALIASES.get(given.lower(), given.lower())
    if name == AUTO or name in _BUILT_IN:
        return name
    registered = metadata.entry_points(group=ENTRY_POINT_GROUP).names
    if given not in registered:
        raise unknown_name("backend", name, [*_BUILT_IN, AUTO, *sorted(registered), "MODULE:DEVICE"])
    return given


def create(name: str, profile: str = "") -> Backend:
    """Makes the adapter for a backend's name, or one that predicts if there is a profile."""
    if profile:
        return adapter_class(name if name == PREDICTING_ROCM else PREDICTING)(profile)
    if ":" in name:
        from pytest_amdgpu.backends.module import ModuleDevice

        return ModuleDevice(*name.split(":", 1))
    return adapter_class(name)()


def adapter_class(name: str) -> Callable[..., Backend]:
    if name in _BUILT_IN:
        return cast(Callable[..., Backend], pkgutil.resolve_name(f"pytest_amdgpu.{_BUILT_IN[name]}"))
    return cast(Callable[..., Backend], metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load())


def require_packages(name: str) -> None:
    """Fails early, with no import and no process, if a backend is not installed."""
    # Other people's adapters may import torch, so only the worker loads them.
    needed = create(name).packages if name in _BUILT_IN else ()
    for module, fix in (*needed, _TORCH):
        if module not in sys.modules and find_spec(module) is None:
            raise NoDevice(f"the {module} package is not installed", fix)
