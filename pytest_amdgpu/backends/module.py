"""MODULE:DEVICE: any backend that a single import registers."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    import torch


class ModuleDevice(Backend):
    def __init__(self, module: str, device: str) -> None:
        self.module = module
        self.device_string = device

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
        return [f"import {self.module}"], f'torch.device("{self.device}")'
