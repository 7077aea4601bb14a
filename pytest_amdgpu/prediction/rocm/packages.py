"""Which Python packages work on a ROCm target, need another build there, or have none. It needs no torch."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from pytest_amdgpu.backends.rocm_targets import RocmTarget, System

Support = Literal["works", "other build", "none", "unknown"]


class Package(msgspec.Struct, frozen=True):
    """A row of packages.json."""

    name: str
    modules: list[str]
    linux: Support
    windows: Support
    fix: str
    source: str
    pattern: str = ""
    """Matches the names of its distributions, if it has several."""
    only_on: list[str] = []
    not_on: list[str] = []
    imports: bool = False
    """It installs and imports anywhere, and fails only when it is used."""
    since: dict[System, str] = {}
    """The first release that works."""
    before: str = ""
    """The first release that no longer does."""
    pins_torch: Literal["never", "when pinned", "always"] = "never"
    """Whether its usual wheel requires one release of torch, and so brings CUDA's."""
    no_wheel_on: list[System] = []

    def support(self, target: RocmTarget) -> Support:
        if target.arch in self.not_on or (self.only_on and target.arch not in self.only_on):
            return "none"
        return self.windows if target.system == "Windows" else self.linux

    def standing(self, target: RocmTarget) -> str:
        """Its support in words, to follow its name."""
        where = f"{target.arch} on {target.system}"
        wording = {
            "works": f"works with {where}",
            "other build": f"needs another build than its usual one for {where}",
            "none": f"has no build for {where}",
            "unknown": f"is not known to work with {where}",
        }
        return f"{wording[self.support(target)]}, as of {_table().date}"


class _Table(msgspec.Struct, frozen=True):
    date: str
    packages: list[Package]


@cache
def _table() -> _Table:
    return msgspec.json.decode(Path(__file__).with_name("packages.json").read_bytes(), type=_Table)


def by_distribution(name: str) -> Package | None:
    """Looks a package up by its normalised name on PyPI."""
    return next((row for row in _table().packages if re.fullmatch(row.pattern or re.escape(row.name), name)), None)


@cache
def by_module() -> dict[str, Package]:
    """Returns the known packages, keyed by the modules that they install."""
    return {module: row for row in _table().packages for module in row.modules}


def absent_modules(target: RocmTarget) -> list[str]:
    """Those that can't be imported on the target."""
    return [name for name, row in by_module().items() if row.support(target) == "none" and not row.imports]
