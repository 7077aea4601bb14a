"""The simulated device, with right values and another device's routing."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.sim import Simulated
from pytest_amdgpu.prediction.profile import Profile, directml

if TYPE_CHECKING:
    import torch


class Imitation(Simulated):
    """The adapter that predicts from a profile, by default DirectML's."""

    predicts = True
    onnx_providers = MappingProxyType({})

    def __init__(self, profile: str = "") -> None:
        """`profile` is JSON; by default the shipped one of DirectML."""
        self._text = profile

    @property
    def profile(self) -> Profile:
        return msgspec.json.decode(self._text, type=Profile) if self._text else directml()

    def describe(self) -> list[DeviceInfo]:
        super().describe()  # which checks torch's version
        profile = self.profile
        info = DeviceInfo(0, f"Prediction for {profile.name}", "predicted", software=True, arch=profile.arch)
        return [replace(info, memory_bytes=profile.memory_bytes, imitates=profile.backend, profile=profile.name)]

    def open(self, index: int) -> torch.device:
        from pytest_amdgpu.backends.sim import device
        from pytest_amdgpu.prediction.registration import Registration

        profile = self.profile
        # Code that asks for DirectML's device type finds it. torch reserves the names of other backends.
        name = "privateuseone" if profile.backend == "directml" else "sim"
        return device.install(name, make_kernels=Registration(profile, name))

    def block(self, error: Exception, what: str, workaround: str) -> None:
        from pytest_amdgpu.prediction.ledger import Finding, open_ledgers

        if not open_ledgers:
            raise error
        ledger, finding = open_ledgers[-1], Finding("raises", what, what, "has no equivalent there", workaround)
        ledger.used_device = True
        ledger.note(finding)
        ledger.meet(finding, error)

    def source(self) -> tuple[list[str], str]:
        if self._text:
            return super().source()
        return ["from pytest_amdgpu import open_amd"], 'open_amd("sim-directml").device'
