"""Machines as their kernels and programs describe them. No rig has these cards, so the shapes come from reports."""

import json
from typing import NamedTuple

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.doctor.facts import IMPORT_TORCH, LIST_DEVICES, OPEN_DEVICE, STAGES, Build, Probe, Step


class Card(NamedTuple):
    name: str
    device_id: int
    gfx_target_version: int
    target: str
    gib: float
    integrated: bool = False
    pci_class: int = 0x030000


RX_580 = Card("Radeon RX 580 Series", 0x67DF, 80003, "gfx803", 8)
RX_5700 = Card("AMD Radeon RX 5700", 0x731F, 100100, "gfx1010", 8)
RX_6600 = Card("AMD Radeon RX 6600", 0x73FF, 100302, "gfx1032", 8)
RX_6750_XT = Card("AMD Radeon RX 6750 XT", 0x73DF, 100301, "gfx1031", 12)
RX_7600 = Card("AMD Radeon RX 7600", 0x7480, 110002, "gfx1102", 8)
RX_7900_XT = Card("AMD Radeon RX 7900 XT", 0x744C, 110000, "gfx1100", 20)
RX_9070 = Card("AMD Radeon RX 9070", 0x7550, 120001, "gfx1201", 16)
RAPHAEL = Card("AMD Radeon(TM) Graphics", 0x164E, 100306, "gfx1036", 0.5, True)
VEGA_8_PICASSO = Card("AMD Radeon(TM) Vega 8 Graphics", 0x15D8, 90002, "gfx902", 2, True)
VEGA_8_CEZANNE = Card("AMD Radeon(TM) Vega 8 Graphics", 0x1638, 90012, "gfx90c", 2, True)
MI210 = Card("AMD Instinct MI210", 0x740F, 90010, "gfx90a", 64, pci_class=0x038000)
MI300X = Card("AMD Instinct MI300X", 0x74A1, 90402, "gfx942", 192, pci_class=0x120000)
FUTURE = Card("AMD Radeon RX 11000", 0x7FFF, 130000, "gfx1300", 32)

_OLD_TARGETS = ["gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100"]
ROCM_62 = Build("2.5.1+rocm6.2", hip="6.2.41133-dd7f95766", targets=_OLD_TARGETS)
ROCM_63 = Build(
    "2.7.1+rocm6.3", hip="6.3.42131-fa1d09cbd", targets=[*_OLD_TARGETS, "gfx1101", "gfx1102", "gfx1200", "gfx1201"]
)
ROCM_72 = Build("2.9.1+rocm7.2.1", hip="7.2.53211", targets=["gfx1100", "gfx1101", "gfx1102", "gfx1200", "gfx1201"])
ROCM_DOCKER = Build("2.7.1+git99ccf24", hip="6.4.43484-123eb5128", targets=["gfx90a", "gfx942"])
MULTI_ARCH = Build("2.14.0+rocm7.14.0", "7.14.60850", "7.14.0", targets=["gfx1010", "gfx1031", "gfx1032", "gfx1100"])
CUDA_13 = Build("2.14.1+cu130", cuda="13.0", targets=["sm_75", "sm_80", "sm_86", "sm_90"])
CUDA_121 = Build("2.4.1+cu121", cuda="12.1")
CPU = Build("2.4.1+cpu")

_CPU_NODE = """\
cpu_cores_count 16
simd_count 0
mem_banks_count 1
caches_count 0
io_links_count 1
cpu_core_id_base 0
simd_id_base 0
wave_front_size 0
gfx_target_version 0
vendor_id 0
device_id 0
location_id 0
domain 0
drm_render_minor 0
max_engine_clk_ccompute 4700
"""
_GPU_NODE = """\
cpu_cores_count 0
simd_count 56
mem_banks_count 1
caches_count 62
io_links_count 1
cpu_core_id_base 0
simd_id_base 2147487744
max_waves_per_simd 16
lds_size_in_kb 64
wave_front_size 32
gfx_target_version {card.gfx_target_version}
vendor_id 4098
device_id {card.device_id}
location_id {location}
domain 0
drm_render_minor {minor}
hive_id 0
max_engine_clk_fcompute 2750
local_mem_size 0
unique_id 17293822569102704640
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def pci_device(root, bus, vendor, device, pci_class, driver=""):
    address = f"0000:{bus:02x}:00.0"
    folder = root / "sys/devices/pci0000:00" / address
    ids = {"vendor": f"0x{vendor:04x}\n", "device": f"0x{device:04x}\n", "class": f"0x{pci_class:06x}\n"}
    write(folder, {**ids, "revision": "0xc7\n"})
    link(root / "sys/bus/pci/devices" / address, folder)
    if driver:
        link(folder / "driver", f"../../../bus/pci/drivers/{driver}")
    return folder


def linux_tree(root, cards, driver="amdgpu", nodes=("kfd", "dri"), docker=False, kernel="6.8.0-45-generic"):
    """Writes /sys, /dev and /proc as a machine with these cards has them."""
    write(root, {"proc/sys/kernel/osrelease": f"{kernel}\n", "etc/os-release": 'PRETTY_NAME="Ubuntu 24.04.1 LTS"\n'})
    write(root, {f"dev/{node}": "" for node in nodes if node != "dri"} | ({".dockerenv": ""} if docker else {}))
    pci_device(root, 0, 0x1022, 0x14D8, 0x060000)  # the processor's host bridge
    pci_device(root, 1, 0x1002, 0xAB28, 0x040300, "snd_hda_intel")  # a card's HDMI audio
    for index, card in enumerate(cards):
        folder, minor = pci_device(root, index + 3, 0x1002, card.device_id, card.pci_class, driver), 128 + index
        if driver != "amdgpu":
            continue
        write(folder, {"mem_info_vram_total": f"{int(card.gib * 2**30)}\n"})
        write(folder, {} if card.integrated else {"mem_info_vram_vendor": "samsung\n"})
        for name in (f"card{index}", f"renderD{minor}"):
            link(root / "sys/class/drm" / name / "device", folder)
        link(root / f"sys/class/drm/card{index}-DP-1/device", root / f"sys/class/drm/card{index}")
        properties = _GPU_NODE.format(card=card, location=(index + 3) << 8, minor=minor)
        write(
            root / "sys/class/kfd/kfd/topology/nodes",
            {"0/properties": _CPU_NODE, f"{index + 1}/properties": properties},
        )
        write(root, {f"dev/dri/renderD{minor}": ""} if "dri" in nodes else {})
    return root


def video_controllers(cards, **changes):
    """As Windows PowerShell prints them: one object alone, several as a list, and & escaped."""
    records = [
        {
            "Name": card.name,
            "PNPDeviceID": rf"PCI\VEN_1002&DEV_{card.device_id:04X}&SUBSYS_0E361002&REV_C0\6&2B3C1A7D&0&00000009",
            "DriverVersion": "32.0.21013.1000",
            "AdapterRAM": min(int(card.gib * 2**30), 4293918720),
            "ConfigManagerErrorCode": 0,
            **changes,
        }
        for card in cards
    ]
    text = json.dumps(records[0] if len(records) == 1 else records, indent=4, separators=(",", ":  "))
    return text.replace("&", r"\u0026").replace("\n", "\r\n") + "\r\n"


def device(card, index=0, arch=None):
    arch = card.target if arch is None else arch
    return DeviceInfo(index, card.name, "amd-hardware", "AMD", integrated=card.integrated, arch=arch)


def probe(*devices, fails=None, status="error", detail="", chosen=0, code=""):
    """A probe that goes well up to the step that `fails`."""
    names = [IMPORT_TORCH, LIST_DEVICES, OPEN_DEVICE, *STAGES]
    steps = [Step(name, "pass") for name in names[: names.index(fails) if fails else None]]
    return Probe(
        [*steps, *([Step(fails, status, detail, code)] if fails else [])], list(devices), chosen if devices else None
    )
