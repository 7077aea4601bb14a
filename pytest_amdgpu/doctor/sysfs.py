"""Finds GPUs on Linux from the kernel's own lists, so it needs no ROCm and no access to the devices."""

import os
import re
from pathlib import Path

import msgspec

from pytest_amdgpu.backends.protocol import AMD, PCI_VENDORS
from pytest_amdgpu.doctor import tables
from pytest_amdgpu.doctor.facts import Gpu

_DISPLAY_CONTROLLER, _ACCELERATOR = 0x03, 0x12  # PCI classes; the MI300 is an accelerator
_ATI, _GPU_VENDORS = 0x1002, (0x1002, 0x10DE, 0x8086)
_MOST_BYTES = 1 << 20


def read(path: Path) -> str:
    """The kernel refuses to show a node that this process may not use."""
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""


def names_in(folder: Path) -> list[str]:
    """In the order of their numbers: node 10 comes after node 9."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []


def linux_gpus(root: Path) -> list[Gpu]:
    """Those with a `kfd_node` are the ones that ROCm can use, in its order."""
    gpus, seen = [], set()
    render_nodes = [path.name for path in amd_render_nodes(root)]
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    for node in names_in(nodes):
        properties = parse_properties(read(nodes / node / "properties"))
        if node.isdecimal() and properties.get("simd_count"):
            device = root / f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device"
            seen.add(os.path.realpath(device))
            # A container that is given some render nodes still sees every card in sysfs, but ROCm skips the others.
            given = not render_nodes or f"renderD{properties.get('drm_render_minor')}" in render_nodes
            gpus.append(_kfd_gpu(root, device, int(node) if given else None, properties))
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


def parse_properties(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) +([0-9]{1,20})\s*$", text)}


def _kfd_gpu(root: Path, device: Path, node: int | None, properties: dict[str, int]) -> Gpu:
    version = properties.get("gfx_target_version")  # old kernels lack it
    target = tables.target_name(version // 10000, version // 100 % 100, version % 100) if version else ""
    gpu = _pci_gpu(root, device, _ATI, properties.get("device_id", 0), target)
    return msgspec.structs.replace(gpu, kfd_node=node, driver="amdgpu", problem="")


def _pci_gpu(root: Path, device: Path, vendor_id: int, device_id: int, target: str = "") -> Gpu:
    vendor, pci_id = PCI_VENDORS[vendor_id], f"{vendor_id:04x}:{device_id:04x}"
    driver = Path(os.path.realpath(device / "driver")).name if os.path.islink(device / "driver") else ""
    if vendor != AMD:
        return Gpu(f"{vendor} GPU {pci_id}", vendor, pci_id, driver=driver)
    name = read(device / "product_name") or _marketing_name(root, device_id, _number(device / "revision"))
    # The runtime also prefers its table of ids: the kernel gives some cards the target of a sibling.
    target = tables.target_of(pci_id, "") or target or tables.target_of("", name)
    known = tables.TARGETS.get(target)
    discrete = any(os.path.exists(device / sign) for sign in ("mem_info_vram_vendor", "board_info"))
    product = known and f"AMD {'' if known.products.startswith('Instinct') else 'Radeon '}{known.products}"
    return Gpu(
        name or product or f"AMD GPU {pci_id}",
        AMD,
        pci_id,
        target,
        known.integrated if known else driver == "amdgpu" and not discrete,
        _number(device / "mem_info_vram_total"),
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
