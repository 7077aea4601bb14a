"""What Linux's amdgpu driver says in sysfs, which needs no ROCm and no access to the devices."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_MOST_BYTES = 1 << 20
ROOT = Path("/")


def read(path: Path) -> str:
    """The kernel refuses to show a node that this process may not use."""
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""


def names_in(folder: Path) -> list[str]:
    """Lists a folder in numeric order, so that node 10 comes after node 9. It is empty if it can't be read."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []


def parse_properties(text: str) -> dict[str, int]:
    """Reads the `name number` lines of a node's properties file."""
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+) +([0-9]{1,20})\s*$", text)}


def gpu_nodes(root: Path = ROOT) -> Iterator[tuple[int, dict[str, int]]]:
    """Each with its number and its properties."""
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    for node in names_in(nodes):
        properties = parse_properties(read(nodes / node / "properties"))
        if node.isdecimal() and properties.get("simd_count"):
            yield int(node), properties


def target_name(major: int, minor: int, stepping: int) -> str:
    """Spells a GPU's version numbers as a gfx target, such as gfx90a."""
    return f"gfx{major}{minor:x}{stepping:x}"


def target_in(properties: dict[str, int]) -> str:
    """Returns the gfx target that a node's properties give, or ""."""
    version = properties.get("gfx_target_version")  # old kernels lack it
    return target_name(version // 10000, version // 100 % 100, version % 100) if version else ""


def address_in(properties: dict[str, int]) -> str:
    """Returns a node's PCI address, as HIP writes it."""
    place = properties.get("location_id", 0)
    return f"{properties.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"


def is_pretended() -> bool:
    """Whether something other than the kernel's driver is answering, whatever GPUs it names."""
    return "NULL_KFD_ROOT" in os.environ or os.path.isfile("/dev/kfd")
