"""Finds GPUs in the output of other programs: Windows' list of video controllers, and nvidia-smi."""

import json
import re
import shutil
import sys
from typing import Any

import msgspec

from pytest_amdgpu.backends import tables
from pytest_amdgpu.backends.protocol import AMD, PCI_VENDORS
from pytest_amdgpu.doctor.facts import Gpu
from pytest_amdgpu.process.launching import output_of

_QUERY = (
    "Get-CimInstance Win32_VideoController | "
    "Select-Object Name,PNPDeviceID,DriverVersion,AdapterRAM,ConfigManagerErrorCode | ConvertTo-Json"
)
_WSL_POWERSHELL = "/mnt/c/Windows/System32/WindowsPowerShell/v1.0/powershell.exe"
_DISABLED = 22
_CAPPED_MEMORY = 0xFFF00000  # AdapterRAM has 32 bits, so every larger GPU reports about this


def windows_gpus(seconds: float) -> list[Gpu]:
    """Lists Windows' video controllers through PowerShell. On WSL2 these are the host's."""
    names = ("powershell", "pwsh") if sys.platform == "win32" else ("powershell.exe", "pwsh.exe", _WSL_POWERSHELL)
    program = next(filter(None, map(shutil.which, names)), None)
    command = ["-NoProfile", "-NonInteractive", "-Command", _QUERY]
    return parse_video_controllers(output_of([program, *command], seconds)) if program else []


def parse_video_controllers(text: str) -> list[Gpu]:
    """ConvertTo-Json gives an object for one controller and a list for several, perhaps among warnings."""
    gpus = []
    for record in re.findall(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}', text[:100_000]):
        try:
            gpu = _controller(json.loads(record))
        except (ValueError, RecursionError):
            continue
        gpus += [gpu] if gpu else []
    return gpus


def _controller(fields: dict[str, Any]) -> Gpu | None:
    # Remote desktops and headsets add virtual controllers, which have no PCI id. The rest of the id is a serial.
    ids = re.match(r"(?i)PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", str(fields.get("PNPDeviceID")))
    if not ids:
        return None
    name, memory, code = str(fields.get("Name") or ""), fields.get("AdapterRAM"), fields.get("ConfigManagerErrorCode")
    problem = ""
    if code:
        problem = "it is disabled in Device Manager" if code == _DISABLED else f"Device Manager shows code {code}"
    elif name.startswith("Microsoft"):  # the rest of "Basic Display Adapter" is translated
        problem = "it runs on Microsoft's basic display driver"
    gpu = identified(name, int(ids[1], 16), int(ids[2], 16))
    return msgspec.structs.replace(
        gpu,
        memory_bytes=memory if isinstance(memory, int) and 0 < memory < _CAPPED_MEMORY else None,
        driver=str(fields.get("DriverVersion") or ""),
        problem=problem,
    )


def identified(name: str, vendor_id: int, device_id: int) -> Gpu:
    """Works out a GPU's vendor and gfx target, and whether it is integrated, from its name and PCI ids."""
    vendor, pci_id = PCI_VENDORS.get(vendor_id, f"vendor 0x{vendor_id:04X}"), f"{vendor_id:04x}:{device_id:04x}"
    target = tables.target_of(pci_id, name) if vendor == AMD else ""
    integrated = tables.is_integrated(target) if target else name.endswith("Graphics")
    return Gpu(name or f"{vendor} GPU {pci_id}", vendor, pci_id, target, integrated)


def merge_adapters(controllers: list[Gpu], adapters: list[Gpu]) -> list[Gpu]:
    """DXCore knows the true memory, but lists only the GPUs that work."""
    return adapters + [gpu for gpu in controllers if gpu.problem or all(gpu.pci_id != a.pci_id for a in adapters)]


def nvidia_gpus(seconds: float) -> list[Gpu]:
    """Lists the GPUs that nvidia-smi reports, if it is installed."""
    program = shutil.which("nvidia-smi")
    query = ["--query-gpu=name,driver_version,memory.total", "--format=csv,noheader,nounits"]
    return parse_nvidia_smi(output_of([program, *query], seconds)) if program else []


def parse_nvidia_smi(text: str) -> list[Gpu]:
    if "Driver/library version mismatch" in text:
        return [Gpu("NVIDIA GPU", "NVIDIA", problem="nvidia-smi says: Driver/library version mismatch")]
    rows = re.findall(r"(?m)^([^,\n]+), ([0-9]+\.[0-9.]+), (?:([0-9]{1,9})|\[.*\])\s*$", text)
    return [
        Gpu(name, "NVIDIA", memory_bytes=int(mib) << 20 if mib else None, driver=driver) for name, driver, mib in rows
    ]
