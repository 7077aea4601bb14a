"""Tells the code that has to see the real device from the code that is shown `cuda`."""

import re
import sys
from types import CodeType, FrameType, ModuleType

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import torch_private

_ALWAYS = ("torch", "pytest_amdgpu")
_OPS_OF_EVERY_BACKEND = ("aten::empty.memory_format", "aten::empty_strided", "aten::_copy_from", "aten::add.out")


class Insiders:
    """Decides which callers see the real device.

    torch, this package and the backend are insiders, since they choose kernels by the device.

    So is whatever a backend's kernel calls, wherever that was written. Each function is judged once, because this is
    asked at every read of `Tensor.device`.
    """

    def __init__(self) -> None:
        self._packages = set(_ALWAYS)
        self._kernel_modules: set[str] = set()
        self._verdicts: dict[int, bool] = {}
        self._judged: list[CodeType] = []  # keeps each id taken; hashing a code object is slow

    def admit(self, backend: Backend) -> None:
        self._packages.update(module.partition(".")[0] for module in backend.modules)
        self._kernel_modules = _kernel_modules()
        self._verdicts.clear()

    def include(self, frame: FrameType) -> bool:
        verdict = self._verdicts.get(id(frame.f_code))
        if verdict is None:
            self._judged.append(frame.f_code)
            verdict = package_of(frame) in self._packages or self._is_in_a_kernel(frame)
            self._verdicts[id(frame.f_code)] = verdict
        return verdict

    def _is_in_a_kernel(self, frame: FrameType | None) -> bool:
        while frame and frame.f_globals.get("__name__") not in self._kernel_modules:
            frame = frame.f_back
        return frame is not None


def package_of(frame: FrameType) -> str:
    """Names the top-level package whose code a frame runs."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _kernel_modules() -> set[str]:
    """The modules that have registered a device's kernels from Python, and those that they import from."""
    tables = "\n".join(map(torch_private.describe_kernels, _OPS_OF_EVERY_BACKEND))
    files = set(re.findall(r"^PrivateUse1\b.*registered at (.+\.py):\d+", tables, re.MULTILINE))
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    found = set()
    for names in modules:
        if names.get("__file__") in files and _is_third_party(names["__name__"]):
            found.add(names["__name__"])
            for value in names.values():
                found.add(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None))
    return {name for name in found if isinstance(name, str) and _is_third_party(name)}


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in {*_ALWAYS, "__main__", "typing_extensions", *sys.stdlib_module_names}
