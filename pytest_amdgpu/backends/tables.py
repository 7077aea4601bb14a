"""What is known about GPUs and releases, for the doctor and for predictions. Each data file names its sources."""

import re
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

_T = TypeVar("_T")


class Override(msgspec.Struct, frozen=True):
    """The value of HSA_OVERRIDE_GFX_VERSION that people try on a GPU, and how that went."""

    value: str
    verdict: Literal["usual", "risky", "failed"]
    note: str = ""


class Target(msgspec.Struct, frozen=True):
    """What is known of one gfx architecture: its family, its products and their PCI ids."""

    name: str
    family: str
    """The kernels of one target may run on another only within a family."""
    products: str
    pci_ids: list[str]
    pattern: str = ""
    """Matches the names of its products, where these are unambiguous."""
    integrated: bool = False
    wheels: list[str] = []
    """The systems for which AMD publishes torch with this target."""
    is_nightly: bool = False
    """Its packages are only on AMD's nightly index."""
    override: Override | None = None


class Release(msgspec.Struct, frozen=True):
    torchvision: str
    python: tuple[str, str]
    """The oldest and the newest."""
    cuda: list[str]
    rocm: list[str]


class _Releases(msgspec.Struct, frozen=True):
    rocm_index: str
    rocm_nightly_index: str
    rocm_torchvision: str
    """The one that goes with the newest torch is a pre-release, which pip takes only if it is named."""
    torch: dict[str, Release]
    directml: dict[str, str]
    """The torch that each release pins."""
    directml_newest_python: str
    nvidia_drivers: dict[int, int]
    """The oldest driver for each major version of CUDA."""


class _Targets(msgspec.Struct, frozen=True):
    targets: list[Target]


def load(name: str, type: type[_T]) -> _T:
    """Reads one of the JSON data files beside this module as the given type."""
    return msgspec.json.decode(Path(__file__).with_name(name).read_bytes(), type=type)


TARGETS = {target.name: target for target in load("targets.json", _Targets).targets}
RELEASES = load("releases.json", _Releases)


def target_of(pci_id: str, name: str) -> str:
    """An AMD GPU's gfx target, or "". Names are the weaker evidence: "Vega 8" is two targets."""
    by_id = (target for target in TARGETS.values() if pci_id.removeprefix("1002:") in target.pci_ids)
    by_name = (target for target in TARGETS.values() if target.pattern and re.search(target.pattern, name, re.I))
    return next((target.name for target in (*by_id, *by_name)), "")


def is_integrated(target: str) -> bool:
    """Whether a gfx target is known to be a GPU that is built into a processor."""
    return target in TARGETS and TARGETS[target].integrated


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers of any version, such as HIP's 6.2.41134-65d174c3e, which is no Python version."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def series(version: str) -> str:
    """Shortens a version to its major and minor numbers."""
    return ".".join(map(str, numbers(version)[:2]))
