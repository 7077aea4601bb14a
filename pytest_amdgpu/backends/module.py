"""MODULE:DEVICE: any backend that a single import registers."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    import torch

_INSTALLED = {"site-packages", "dist-packages"}


class ModuleDevice(Backend):
    """The adapter for a backend that the user gives as a module to import and a device's name."""

    def __init__(self, module: str, device: str) -> None:
        self.module = module
        self.device_string = device

    @property
    def modules(self) -> list[str]:
        return [self.module]

    def describe(self) -> list[DeviceInfo]:
        import torch

        module_version = getattr(self._import(), "__version__", None)
        try:
            self.device = torch.device(self.device_string)
        except RuntimeError as error:
            raise SetupError(
                f"after `import {self.module}`, torch has no device {self.device_string!r} ({error}). "
                "Check the part after the colon."
            ) from error
        index = self.device.index or 0
        get_name = self._module_function("get_device_name")
        name = str(get_name(index)) if get_name else self.device_string
        on_cpu = self.device.type == "cpu"
        versions = {self.module: str(module_version)} if module_version else {}
        return [DeviceInfo(index, name, "software" if on_cpu else "unknown", software=on_cpu, versions=versions)]

    def _import(self) -> object:
        position = len(sys.path)
        sys.path.append(os.getcwd())  # as `python -m pytest` would allow
        try:
            return importlib.import_module(self.module)
        except ImportError as error:
            raise SetupError(f"`import {self.module}` failed ({error}). Install it or put it on PYTHONPATH.") from error
        finally:
            sys.path.pop(sys.path.index(os.getcwd(), position))

    def open(self, index: int) -> torch.device:
        import torch

        return self.device if self.device.type == "cpu" else torch.device(self.device.type, index)

    def source(self) -> tuple[list[str], str]:
        # Python searches a script's own folder, not the current one.
        search = [f"sys.path.insert(0, {folder!r})" for folder in self._local_folders()]
        lines = ["import sys", *search] if search else []
        return [*lines, f"import {self.module}"], f'torch.device("{self.device}")'

    def _local_folders(self) -> list[str]:
        """Where the module was found, relative to the current folder, unless it is installed or lies outside that."""
        package = sys.modules[self.module.partition(".")[0]]
        places = getattr(package, "__path__", None) or filter(None, [getattr(package, "__file__", None)])
        folders, here = [Path(os.path.abspath(place)).parent for place in places], Path.cwd()
        inside = [folder.relative_to(here) for folder in folders if folder.is_relative_to(here)]
        return [folder.as_posix() for folder in inside if _INSTALLED.isdisjoint(folder.parts)]
