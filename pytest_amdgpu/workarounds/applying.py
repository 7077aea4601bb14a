"""Puts a file's workarounds and the built-in ones into effect, for as long as the process lives."""

import sys
from contextlib import ExitStack

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.rules import Workarounds

_in_effect: dict[str, ExitStack] = {}


def apply(encoded: str, backend: str, info: DeviceInfo, device: str) -> None:
    """Reroutes this process's calls as the workarounds say.

    `encoded` is a `Workarounds`, and `device` is torch's name for the device. A repeat does nothing.
    """
    if encoded in _in_effect:
        return
    effects, device_type = ExitStack(), device.partition(":")[0]
    if not _in_effect and directml.is_covered(backend, info):
        effects.enter_context(directml.modes_replaced())
        effects.enter_context(applied(directml.RULES, device_type))
    rules = msgspec.json.decode(encoded, type=Workarounds).rules
    effects.enter_context(applied(rules, device_type))
    for name in sorted({name for rule in rules for name in rule.ops if name.startswith("aten::")}):
        if not torch_private.has_any_kernel(name):
            print(f"pytest-amdgpu: this torch has no op {name}, so its workaround does nothing.", file=sys.stderr)
    _in_effect[encoded] = effects
