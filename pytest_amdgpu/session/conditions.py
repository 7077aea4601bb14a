"""The conditions that markers put on a device."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from pytest_amdgpu.backends.registry import AUTO, backend_name
from pytest_amdgpu.base.dtypes import dtype_name
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Device

NAMES = ("backend", "arch", "dtype", "min_memory_gb", "torch")
# A GPU that is sold as 8 GB reports a little less.
_MEMORY_SLACK = 0.97


@dataclass(frozen=True)
class Conditions:
    backends: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    min_memory_gb: float | None = None
    torch: SpecifierSet | None = None

    @classmethod
    def parse(
        cls, backend: Any = None, arch: Any = None, dtype: Any = None, min_memory_gb: Any = None, torch: Any = None
    ) -> "Conditions":
        if min_memory_gb is not None and (type(min_memory_gb) not in (int, float) or not min_memory_gb >= 0):
            raise SetupError(f"min_memory_gb={min_memory_gb!r} is not a number of gigabytes.")
        try:
            specifier = None if torch is None else SpecifierSet(str(torch))
        except InvalidSpecifier:
            raise SetupError(f"torch={torch!r} is not a version specifier. An example is '>=2.4,<2.6'.") from None
        backends = tuple(backend_name(str(name)) for name in _several(backend))
        if AUTO in backends:
            raise SetupError("backend='auto' is no condition. Leave it out to accept any backend.")
        archs = tuple(str(pattern).lower() for pattern in _several(arch))
        return cls(backends, archs, tuple(map(dtype_name, _several(dtype))), min_memory_gb, specifier)

    def unmet(self, device: Device) -> str:
        """The first condition that the device does not meet, with what it has instead; "" if it meets all."""
        opened = device.detection.opened
        info = opened.info
        if self.backends and set(device.names).isdisjoint(self.backends):
            return f"needs {' or '.join(self.backends)}, and the backend is {device.backend}"
        if self.archs and not (info.arch and any(fnmatchcase(info.arch, pattern) for pattern in self.archs)):
            found = f"is {info.arch}" if info.arch else "does not say which it is"
            return f"needs arch {' or '.join(self.archs)}, and {info.name} {found}"
        if self.torch and not self.torch.contains(Version(opened.torch).base_version):
            return f"needs torch{self.torch}, and this is {opened.torch}"
        if self.min_memory_gb and (info.memory_bytes or 0) < self.min_memory_gb * 2**30 * _MEMORY_SLACK:
            found = f"has {info.memory_bytes / 2**30:.1f} GB" if info.memory_bytes else "does not say how much it has"
            return f"needs {self.min_memory_gb:g} GB of memory, and {info.name} {found}"
        for dtype in self.dtypes:
            if (outcome := device.dtype_outcome(dtype)).status != "pass":
                return f"needs {dtype}, and copying it to {info.name} failed: {outcome.cause or outcome.detail}"
        return ""


def _several(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]
