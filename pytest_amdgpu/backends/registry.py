"""From the value of --amd-backend to an adapter."""

import pkgutil
import sys
from importlib import metadata
from importlib.util import find_spec

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.errors import SetupError, unknown_name

ENTRY_POINT_GROUP = "pytest_amdgpu.backends"
AUTO = "auto"
AMD_BACKENDS = ("rocm", "directml", "opencl", "vulkan")
"""In the order that `auto` tries them."""

_BUILT_IN = {
    "directml": "directml:DirectML",
    "rocm": "cuda:Rocm",
    "opencl": "opencl:OpenCL",
    "vulkan": "vulkan:Vulkan",
    "cuda": "cuda:Cuda",
    "cpu": "cpu:Cpu",
    "sim": "sim:Simulated",
    "sim-directml": "imitation:Imitation",
}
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
    if profile:
        from pytest_amdgpu.backends.imitation import Imitation

        return Imitation(profile)
    if ":" in name:
        from pytest_amdgpu.backends.module import ModuleDevice

        return ModuleDevice(*name.split(":", 1))
    if name in _BUILT_IN:
        adapter = pkgutil.resolve_name(f"pytest_amdgpu.backends.{_BUILT_IN[name]}")
    else:
        adapter = metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    backend: Backend = adapter()
    return backend


def require_packages(name: str) -> None:
    """Fails early, with no import and no process, if a backend is not installed."""
    # Other people's adapters may import torch, so only the worker loads them.
    needed = create(name).packages if name in _BUILT_IN else ()
    for module, fix in (*needed, _TORCH):
        if module not in sys.modules and find_spec(module) is None:
            raise SetupError(f"the {module} package is not installed. {fix}")
