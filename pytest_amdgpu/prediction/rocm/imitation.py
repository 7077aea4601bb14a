"""The `sim-rocm` backend: the simulated device, with the identity and the limits of one ROCm card."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

import msgspec

from pytest_amdgpu.backends import tables
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.rocm_targets import RocmTarget, parse_targets
from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.prediction.profile import Profile
from pytest_amdgpu.prediction.rocm.rules import profile_for

if TYPE_CHECKING:
    import torch


class Subject(msgspec.Struct, frozen=True):
    """What to predict. Every process of a run gets it as JSON."""

    target: str = ""
    measured: Profile | None = None


class RocmImitation(Simulated):
    """The adapter that predicts for one ROCm target."""

    predicts = True
    onnx_providers = MappingProxyType({})
    target: RocmTarget

    def __init__(self, subject: str = "{}") -> None:
        asked = msgspec.json.decode(subject, type=Subject)
        self.target = parse_targets(asked.target)[0]
        self._profile = profile_for(self.target, asked.measured)

    def describe(self) -> list[DeviceInfo]:
        super().describe()  # which checks torch's version
        target = self.target
        info = DeviceInfo(0, f"Prediction for {target.card.name}", "predicted", software=True, arch=target.arch)
        info = replace(info, memory_bytes=target.memory_bytes, integrated=tables.is_integrated(target.arch))
        return [replace(info, imitates="rocm", profile=self._profile.name)]

    def open(self, index: int) -> torch.device:
        from pytest_amdgpu.prediction.rocm import device

        return device.install(self.target, self._profile)

    def surround(self, patches: ExitStack) -> None:
        from pytest_amdgpu.prediction.rocm import surroundings

        surroundings.install(self.target, self._profile, patches)

    def block(self, error: Exception, what: str, workaround: str) -> None:
        """ROCm has what the mapping of `cuda` lacks, so none of it is a blocker."""
        from pytest_amdgpu.prediction.ledger import note
        from pytest_amdgpu.prediction.rocm.surroundings import uncompiled

        if what != "torch.compile":
            raise ToolLimit(f"{what} can't be predicted.", workaround) from None
        note(uncompiled(self.target))

    def note_identity_read(self, topic: Literal["version", "capability"]) -> None:
        from pytest_amdgpu.prediction.rocm.ledger import open_ledger

        open_ledger().note_identity_read(topic)

    def source(self) -> tuple[list[str], str]:
        imports = ["from pytest_amdgpu.prediction.rocm.imitation import RocmImitation"]
        return imports, f"RocmImitation({msgspec.json.encode(Subject(self.target.id)).decode()!r}).open(0)"
