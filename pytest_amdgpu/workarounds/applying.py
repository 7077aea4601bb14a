"""Puts a file's workarounds and the built-in ones into effect, for as long as the process lives."""

from contextlib import ExitStack

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.rules import Workarounds

_in_effect: dict[str, ExitStack] = {}


def apply(encoded: str, backend: str, info: DeviceInfo, device: str) -> None:
    """`encoded` is a `Workarounds`, and `device` is torch's name for the device. A repeat does nothing."""
    if encoded in _in_effect:
        return
    effects, device_type = ExitStack(), device.partition(":")[0]
    if not _in_effect and directml.is_covered(backend, info):
        effects.enter_context(directml.modes_replaced())
        effects.enter_context(applied(directml.RULES, device_type))
    effects.enter_context(applied(msgspec.json.decode(encoded, type=Workarounds).rules, device_type))
    _in_effect[encoded] = effects
