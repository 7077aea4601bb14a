"""The ROCm cards and builds that can be predicted, and the names that --amd-target takes. It needs no torch."""

import difflib
import re
from functools import cache
from typing import Literal

import msgspec

from pytest_amdgpu.backends import tables
from pytest_amdgpu.base.errors import SetupError

System = Literal["Linux", "Windows"]
Attention = Literal["yes", "no", "flag", "unknown"]
"""Whether there is fused attention. `flag` needs a variable, and `unknown` needs it in some builds."""


class Build(msgspec.Struct, frozen=True):
    """The release of torch for ROCm that a prediction assumes."""

    torch: str
    rocm: str
    hip: str
    has_distributed: bool
    largest_head: int
    """The largest head size that fused attention takes."""
    attention: dict[str, Attention]


class Architecture(msgspec.Struct, frozen=True):
    """What all the cards of one gfx target share."""

    features: list[str]
    warp_size: int = 32
    shared_kib: int = 64
    suffix: str = ""
    """What follows the target's name in `gcnArchName`."""


class Product(msgspec.Struct, frozen=True):
    """A card. The first of each architecture stands for it."""

    name: str
    arch: str
    gib: int
    compute_units: int
    also: list[str] = []
    """Other names that people know it by."""

    @property
    def short_name(self) -> str:
        return re.sub(r"AMD |Radeon |Instinct |AI |PRO | Graphics", "", self.name)


class _Table(msgspec.Struct, frozen=True):
    date: str
    default: str
    current: list[str]
    oldest_torch: str
    """The oldest series that AMD still builds for its current cards."""
    builds: dict[System, Build]
    architectures: dict[str, Architecture]
    cards: list[Product]


@cache
def table() -> _Table:
    """Loads the shipped data about ROCm targets and builds."""
    return tables.load("rocm_targets.json", _Table)


class RocmTarget(msgspec.Struct, frozen=True):
    """One card on one system."""

    card: Product
    system: System

    @property
    def arch(self) -> str:
        return self.card.arch

    @property
    def architecture(self) -> Architecture:
        return table().architectures[self.arch]

    @property
    def build(self) -> Build:
        return table().builds[self.system]

    @property
    def id(self) -> str:
        """A value for --amd-target that is also fit for a file's name."""
        is_usual = self.card == _first_card(self.arch)
        name = self.arch if is_usual else self.card.short_name.lower().replace(" ", "")
        return f"{name}-windows" if self.system == "Windows" else name

    @property
    def label(self) -> str:
        return f"{self.card.name} ({self.arch}) on {self.system}"

    @property
    def build_name(self) -> str:
        return f"torch {self.build.torch}+rocm{self.build.rocm}"

    @property
    def capability(self) -> tuple[int, int]:
        """The target's major and minor number, which is no SM version."""
        return int(self.arch[3:-2]), int(self.arch[-2], 16)

    @property
    def memory_bytes(self) -> int:
        return self.card.gib << 30

    @property
    def attention(self) -> Attention:
        return self.build.attention.get(self.arch, "no")

    def has(self, feature: str) -> bool:
        return feature in self.architecture.features


def parse_targets(text: str) -> tuple[RocmTarget, ...]:
    """Reads the value of --amd-target. With none, it is one popular card."""
    names = [name.strip() for name in re.split(r"[,\n]", text) if name.strip()] or [table().default]
    names = [each for name in names for each in (table().current if name.lower() == "all" else [name])]
    return tuple({target.id: target for target in map(_parse_target, names)}.values())


def target_for(arch: str, system: System) -> RocmTarget | None:
    """The target that stands for a real GPU, if its architecture is in the table."""
    card = _first_card(arch.partition(":")[0])
    return RocmTarget(card, system) if card else None


def _first_card(arch: str) -> Product | None:
    return next((card for card in table().cards if card.arch == arch), None)


def _parse_target(given: str) -> RocmTarget:
    name = re.sub(r"[-_ ](windows|linux)$", "", given, flags=re.IGNORECASE)
    system: System = "Windows" if given[len(name) :].lower().endswith("windows") else "Linux"
    spellings = {_plain(spelt): card for card in table().cards for spelt in (card.name, *card.also)}
    card = _first_card(name.lower().partition(":")[0]) or spellings.get(_plain(name))
    if card is None:
        raise _unknown(name, spellings)
    if system not in tables.TARGETS[card.arch].wheels:
        raise SetupError(f"AMD builds no torch for {card.arch} on {system}. Leave out -{system.lower()}.")
    return RocmTarget(card, system)


def _plain(name: str) -> str:
    return re.sub(r"amd|radeon|instinct|graphics|pro|rx|ai|\(tm\)|[^a-z0-9]", "", name.lower())


def _unknown(name: str, spellings: dict[str, Product]) -> SetupError:
    shown = {key: card.short_name for key, card in spellings.items()} | {arch: arch for arch in table().architectures}
    near = [shown[key] for key in difflib.get_close_matches(_plain(name), shown, n=4, cutoff=0.6)]
    if (arch := tables.target_of("", name)) in table().architectures:
        near.insert(0, arch)
    guess = f" Did you mean {' or '.join(map(repr, dict.fromkeys(near)))}?" if near else ""
    return SetupError(
        f"unknown card {name!r}.{guess} Give a card's name, such as {table().default!r}, `all`, "
        f"or one of {', '.join(table().architectures)}. For Windows, add -windows."
    )
