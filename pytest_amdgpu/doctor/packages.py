"""torch and its companions, from their metadata. None of them is imported."""

import re
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_amdgpu.backends.kfd import names_in, read
from pytest_amdgpu.doctor.facts import Package
from pytest_amdgpu.prediction.rocm.packages import by_distribution

_RELEVANT = re.compile(
    r"torch(vision|audio|vulkan|-directml|-opencl|-webgpu)?|pytorch-(directml|ocl)|pyopencl|numpy|amdsmi"
    r"|onnxruntime(-\w+)?|rocm(-sdk-[\w-]+)?|amd-torch-device-\w+|nvidia-(cudnn|cuda-runtime|cublas)(-cu\d+)?"
)
_MODULES = {
    "torch": "torch",
    "torch-directml": "torch_directml",
    "pytorch-ocl": "pytorch_ocl",
    "torchvulkan": "torchvulkan",
}


def installed_packages() -> dict[str, Package]:
    """Finds the packages on `sys.path` that matter to a diagnosis, by name."""
    packages: dict[str, Package] = {}
    for entry in sys.path:
        # Folder names tell which are relevant. Reading every package's metadata can take longer than importing torch.
        for folder in (Path(entry, name) for name in names_in(Path(entry)) if name.endswith(("-info", ".egg"))):
            name: str = canonicalize_name(folder.stem.partition("-")[0])
            autoloads = "[torch.backends]" in read(folder / "entry_points.txt")
            if name not in packages and (autoloads or _RELEVANT.fullmatch(name) or by_distribution(name)):
                packages[name] = _package(name, metadata.PathDistribution(folder), autoloads)
    for name, module in _MODULES.items():
        if not _importable(module):
            packages.pop(name, None)
        else:  # a build from source may have no metadata
            packages.setdefault(name, Package(""))
    return dict(sorted(packages.items()))


def _importable(module: str) -> bool:
    """An uninstall can leave an empty folder behind, which Python takes for a namespace package."""
    spec = find_spec(module) if module not in sys.modules else PathFinder.find_spec(module)
    return bool(spec and spec.origin)


def _package(name: str, distribution: metadata.Distribution, autoloads: bool) -> Package:
    try:
        fields = distribution.metadata
        version, python = fields["Version"] or "", (fields.get_all("Requires-Python") or [""])[0]
        requirements, extras = distribution.requires or [], fields.get_all("Provides-Extra") or []
    except (OSError, ValueError, TypeError, KeyError):  # an install that was interrupted
        return Package("", autoloads=autoloads)
    # PyPI allows no suffix such as +cu130 in the metadata, but the module has it.
    source = read(Path(str(distribution.locate_file(f"{name}/version.py"))))
    if suffixed := re.search(rf"""__version__ = ['"]({re.escape(version)}\+[\w.]+)['"]""", source):
        version = suffixed[1]
    requires = {"python": python} if python else {}
    for text in requirements:
        requires.update(_specifier(text))
    return Package(version, requires, any(extra.startswith("device-gfx") for extra in extras), autoloads)


def _specifier(text: str) -> dict[str, str]:
    try:
        requirement = Requirement(text)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
    except (ValueError, KeyError):
        return {}
    name = canonicalize_name(requirement.name)
    return {name: str(requirement.specifier)} if applies and requirement.specifier and _RELEVANT.fullmatch(name) else {}
