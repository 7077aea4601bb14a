"""What goes on inside each process of a real run, from the moment that it has imported torch."""

import importlib
import sys
from pathlib import Path

import msgspec

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.rules import Workarounds, read_workarounds

_kept_alive: list[object] = []


class Plan(msgspec.Struct, frozen=True):
    """What each process of the program is to do."""

    backend: str
    info: DeviceInfo
    device: str
    has_bfloat16: bool
    file: str
    """An environment variable is too small for the rules themselves on Windows. Empty if there is no file."""


def is_attached() -> bool:
    """Whether `exec` has already set this process up."""
    return bool(_kept_alive)


def attach(encoded_plan: str) -> None:
    """Follows a plan in this process."""
    from pytest_amdgpu.as_cuda.installing import map_cuda
    from pytest_amdgpu.as_cuda.mapping import Card
    from pytest_amdgpu.workarounds.applying import apply

    plan = msgspec.json.decode(encoded_plan, type=Plan)
    backend = registry.create(plan.backend)
    _kept_alive.append(plan)

    def apply_workarounds() -> None:
        workarounds = read_workarounds(Path(plan.file)) if plan.file else Workarounds()
        apply(workarounds.encoded(), plan.backend, plan.info, plan.device)

    def open_card() -> Card:
        backend.describe()
        backend.device = backend.open(plan.info.index)
        apply_workarounds()  # a backend registers its kernels as it opens, and ours go in front of them
        return Card(backend, plan.info, lambda: plan.has_bfloat16)

    if plan.device.startswith("cuda"):  # asking anything would start the runtime before the program has set it up
        apply_workarounds()
        return
    _kept_alive.append(mapping := map_cuda(open_card))
    if "--multiprocessing-fork" not in sys.orig_argv:  # a DataLoader's worker mostly never uses the device
        mapping.card  # noqa: B018
    elif directml.is_covered(plan.backend, plan.info):  # inference mode may be entered before any tensor is made
        importlib.import_module(backend.modules[0])
        apply_workarounds()
