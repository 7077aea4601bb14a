"""What a test may want to know about its device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.document import Evidence


@dataclass(frozen=True)
class Info:
    """Describes the selected device: its backend, name, driver, memory and capabilities."""

    backend: str
    name: str
    vendor: str
    arch: str
    """The gfx target; empty where the backend does not say."""
    driver: str
    memory_bytes: int | None
    evidence: Evidence
    versions: Mapping[str, str]
    """Of torch, and of the backend's own packages."""
    _probe: Callable[[], Mapping[str, bool]] = field(repr=False, compare=False)

    @classmethod
    def of(cls, device: Device) -> "Info":
        opened = device.detection.opened
        info, versions = opened.info, {"torch": opened.torch, **opened.info.versions}
        facts = info.name, info.vendor, info.arch, info.driver, info.memory_bytes, info.evidence
        return cls(device.backend, *facts, versions, device.capabilities)

    @cached_property
    def capabilities(self) -> Mapping[str, bool]:
        """float16, bfloat16, float64, autocast, inference_mode and flash_attention, tried in a child process."""
        return self._probe()
