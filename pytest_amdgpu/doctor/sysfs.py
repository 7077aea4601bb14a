"""Finds GPUs on Linux from the kernel's own lists, so it needs no ROCm and no access to the devices."""

import ctypes
import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from pytest_amdgpu.backends import kfd, tables
from pytest_amdgpu.backends.kfd import names_in, read
from pytest_amdgpu.backends.protocol import AMD, PCI_VENDORS
from pytest_amdgpu.doctor.facts import Gpu
from pytest_amdgpu.doctor.hip_model import NO_UUID

_DISPLAY_CONTROLLER, _ACCELERATOR = 0x03, 0x12  # PCI classes; the MI300 is an accelerator
_ATI, _GPU_VENDORS = 0x1002, (0x1002, 0x10DE, 0x8086)


def linux_gpus(root: Path, masks: Iterable[str] = ()) -> list[Gpu]:
    """Those with a `kfd_node` are the ones that ROCm can use, in its order. `masks` are the variables' values."""
    gpus, seen = [], set()
    named = [token.strip().lower() for value in masks for token in value.split(",")]
    nodes = [
        (node, found, root / f"dev/dri/renderD{found.get('drm_render_minor')}") for node, found in kfd.gpu_nodes(root)
    ]
    states = [_state_of(render_node) for _, _, render_node in nodes]
    for (node, properties, render_node), state in zip(nodes, states, strict=True):
        device = root / "sys/class/drm" / render_node.name / "device"
        seen.add(os.path.realpath(device))
        # A container that is given some render nodes still sees every GPU in sysfs, but ROCm skips the others.
        is_skipped = state in ("missing", "blocked") and not {"ok", "denied"}.isdisjoint(states)
        gpu = _pci_gpu(root, device, _ATI, properties.get("device_id", 0), kfd.target_in(properties))
        gpus.append(
            msgspec.structs.replace(
                gpu,
                kfd_node=None if is_skipped else node,
                driver="amdgpu",
                problem="",
                address=kfd.address_in(properties),
                render_node=state,
                uuid=_uuid_as_far_as_named(properties.get("unique_id", 0), named),
            )
        )
    drm, pci = root / "sys/class/drm", root / "sys/bus/pci/devices"
    others = [drm / name / "device" for name in names_in(drm) if re.fullmatch(r"(card|renderD)\d+", name)]
    others += [pci / name for name in names_in(pci)]
    for device in others:
        vendor, kind = _number(device / "vendor"), _number(device / "class") or _DISPLAY_CONTROLLER << 16
        is_gpu = kind >> 16 == _DISPLAY_CONTROLLER or (kind >> 16, vendor) == (_ACCELERATOR, _ATI)
        if vendor in _GPU_VENDORS and is_gpu and os.path.realpath(device) not in seen:
            seen.add(os.path.realpath(device))
            gpus.append(_pci_gpu(root, device, vendor or 0, _number(device / "device") or 0))
    return gpus


def amd_render_nodes(root: Path) -> list[Path]:
    """Another vendor's node is of no use. One that sysfs does not describe may be AMD's."""
    return [
        root / "dev/dri" / name
        for name in names_in(root / "dev/dri")
        if name.startswith("renderD") and _number(root / "sys/class/drm" / name / "device/vendor") in (_ATI, None)
    ]


def _state_of(node: Path) -> Literal["ok", "missing", "blocked", "denied"]:
    """`os.access` does not say why it refuses, and opening the node would wake the driver."""
    if not os.path.exists(node):
        return "missing"
    if ctypes.CDLL(None, use_errno=True).access(bytes(node), os.R_OK | os.W_OK) == 0:
        return "ok"
    return "blocked" if ctypes.get_errno() == errno.EPERM else "denied"


def _uuid_as_far_as_named(unique_id: int, named: list[str]) -> str:
    whole = f"GPU-{unique_id:016x}"
    return (
        whole[: max([4, *(len(token) for token in named if whole.lower().startswith(token))])] if unique_id else NO_UUID
    )


def _pci_gpu(root: Path, device: Path, vendor_id: int, device_id: int, target: str = "") -> Gpu:
    vendor, pci_id = PCI_VENDORS[vendor_id], f"{vendor_id:04x}:{device_id:04x}"
    driver = Path(os.path.realpath(device / "driver")).name if os.path.islink(device / "driver") else ""
    if vendor != AMD:
        return Gpu(f"{vendor} GPU {pci_id}", vendor, pci_id, driver=driver)
    name = read(device / "product_name") or _marketing_name(root, device_id, _number(device / "revision"))
    # The runtime also prefers its table of ids: the kernel gives some GPUs the target of a sibling.
    target = tables.target_of(pci_id, "") or target or tables.target_of("", name)
    known = tables.TARGETS.get(target)
    discrete = any(os.path.exists(device / sign) for sign in ("mem_info_vram_vendor", "board_info"))
    product = known and f"AMD {'' if known.products.startswith('Instinct') else 'Radeon '}{known.products}"
    integrated = known.integrated if known else driver == "amdgpu" and not discrete
    # An APU's compute memory is its carve-out, or the system memory that it may map if that is more.
    sizes = [_number(device / f"mem_info_{pool}_total") for pool in (("vram", "gtt") if integrated else ("vram",))]
    return Gpu(
        name or product or f"AMD GPU {pci_id}",
        AMD,
        pci_id,
        target,
        integrated,
        max(filter(None, sizes), default=None),
        driver,
        problem="" if driver == "amdgpu" else f"it is bound to {driver}" if driver else "no driver is bound to it",
    )


def _marketing_name(root: Path, device_id: int, revision: int | None) -> str:
    for folder in ("opt/amdgpu/share", "usr/share"):
        listing = read(root / folder / "libdrm/amdgpu.ids")
        if revision is not None and (row := re.search(rf"(?mi)^{device_id:X},\s*0?{revision:X},\s*(.+)", listing)):
            return row[1].strip()
    return ""


def _number(path: Path) -> int | None:
    text = read(path)
    return int(text, 0) if re.fullmatch(r"0x[0-9a-fA-F]{1,15}|0|[1-9][0-9]{0,17}", text) else None
