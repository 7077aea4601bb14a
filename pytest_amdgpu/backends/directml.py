"""torch-directml, on Windows and WSL2."""

from __future__ import annotations

import importlib
import locale
import re
import sys
from collections.abc import Mapping
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING

from pytest_amdgpu.backends import dxcore, dxgi
from pytest_amdgpu.backends.protocol import (
    AMD,
    PCI_VENDORS,
    Backend,
    DeviceInfo,
    ErrorKind,
    evidence_for,
    package_versions,
)
from pytest_amdgpu.base.advice import hint
from pytest_amdgpu.base.errors import NoDevice, SetupError

if TYPE_CHECKING:
    import torch

NO_ADAPTER = "no_adapter"
_TILE_BYTES = 1_000_000


class DirectML(Backend):
    """The adapter for `--amd-backend=directml`."""

    amd_only = True
    packages = (("torch_directml", "Run `pip install torch-directml`, on Windows or WSL2 with Python 3.12 or older."),)
    onnx_providers = MappingProxyType({"DmlExecutionProvider": "onnxruntime-directml"})
    # On WSL2 a failed HRESULT comes as a signed decimal; on Windows, as the system's own text.
    error_texts: Mapping[ErrorKind, str] = {
        "device_lost": r"device instance has been suspended|GetDeviceRemovedReason|not respond to more|-200527052[23]",
        "out_of_memory": r"not enough GPU video memory|Not enough memory resources|-2147024882",
        "unsupported": r"input must be 4-dimensional",
    }
    deliberate_abort = r"Invalid or unsupported data type \w*|Check failed: \S+(?: [<>=!]=? \S+)?"

    def describe(self) -> list[DeviceInfo]:
        plugin = _load_plugin()
        # With no adapter, device() still answers and the first tensor segfaults.
        if not plugin.device_count():
            raise NoDevice(
                "DirectML lists no adapter", "It needs a DirectX 12 GPU with its driver installed.", NO_ADAPTER
            )
        adapters = {adapter.name: adapter for adapter in dxcore.adapters()}
        names = [plugin.device_name(index).strip("\0 ") for index in range(plugin.device_count())]
        return [_describe(index, name, adapters.get(name)) for index, name in enumerate(names)]

    def open(self, index: int) -> torch.device:
        device: torch.device = _load_plugin().device(index)
        return device

    def source(self) -> tuple[list[str], str]:
        return ["import torch_directml"], f"torch_directml.device({self.device.index})"

    def memory_allocated(self) -> int | None:
        self.synchronize()  # the buffers of queued work count until something is read back
        tiles = _load_plugin().gpu_memory(self.device.index, 1)
        # The list is empty on adapters without tiled resources.
        return round(sum(tiles) * _TILE_BYTES) if tiles else None

    def memory_reserved(self) -> int | None:
        return len(_load_plugin().gpu_memory(self.device.index, 1)) * _TILE_BYTES or None

    def onnx_options(self) -> dict[str, object]:
        """Its device ids follow DXGI's order, not the plugin's. Adapters of one name are taken to be in one order."""
        *earlier, name = [info.name for info in self.describe()][: (self.device.index or 0) + 1]
        places = [index for index, other in enumerate(dxgi.adapter_names()) if other == name]
        if len(places) <= earlier.count(name):
            raise NotImplementedError(f"ONNX Runtime can't be given {name}, which DXGI does not list.")
        return {"device_id": places[earlier.count(name)]}

    def error_text(self, error: BaseException) -> str:
        # On a non-English Windows the system's message is in the ANSI code page, and torch fails to decode it.
        if isinstance(error, UnicodeDecodeError):
            encoding = "mbcs" if sys.platform == "win32" else locale.getpreferredencoding(False)
            message = error.object.decode(encoding, errors="replace").strip()
            return f"RuntimeError: {message} (raised as UnicodeDecodeError)"
        return super().error_text(error)


def _load_plugin() -> ModuleType:
    try:
        return importlib.import_module("torch_directml")
    except (ImportError, OSError, RuntimeError) as error:
        fix = "It needs the exact torch that it pins: run `pip install --force-reinstall torch-directml`."
        raise SetupError(f"torch_directml does not load ({error}). {hint(str(error)) or fix}") from error


def _describe(index: int, name: str, adapter: dxcore.Adapter | None) -> DeviceInfo:
    if adapter:
        vendor = PCI_VENDORS.get(adapter.vendor_id, f"vendor 0x{adapter.vendor_id:04X}")
        software = not adapter.hardware or vendor == "Microsoft"
    else:
        vendor, software = AMD if re.search(r"\b(AMD|Radeon)\b", name) else "", "Basic Render" in name
    return DeviceInfo(
        index,
        name,
        evidence_for(vendor, software or dxcore.is_stand_in()),
        vendor,
        software,
        integrated=bool(adapter and adapter.integrated),
        driver=adapter.driver if adapter else "",
        memory_bytes=adapter.memory_bytes if adapter else None,
        versions=package_versions("torch-directml"),
        computes_nothing=name.startswith("Null "),  # an adapter has no other way to say so
    )
