"""Which GPUs HIP lists, given the machine and its variables. tests/rigs/test_null_kfd.py holds it to the real one."""

import re
from collections.abc import Callable

import msgspec

from pytest_amdgpu.backends.kfd import target_name
from pytest_amdgpu.backends.tables import TARGETS
from pytest_amdgpu.doctor.facts import Facts, Gpu

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
NO_UUID = "GPU-XX"
_UNOPENED = ("missing", "blocked")
_ALSO_KNOWN = (
    *("gfx700", "gfx701", "gfx702", "gfx801", "gfx802", "gfx805", "gfx810"),
    *("gfx904", "gfx909", "gfx940", "gfx941", "gfx1013"),
)
"""To the runtime, besides the GPUs in our table."""


class HipDevice(msgspec.Struct, frozen=True):
    """One entry of HIP's list of devices, tied to the GPU that it is."""

    gpu: int | None
    """Its place in the facts' GPUs. None if HIP lists a GPU that the system does not."""
    target: str


def runtime_order(facts: Facts) -> list[Gpu]:
    """Lists the working AMD GPUs as the runtime numbers them.

    On Linux the order is the kernel's. Windows tends to put the integrated GPU first.
    """
    working = [gpu for gpu in facts.amd_gpus if not gpu.problem]
    if facts.system.os == "Linux":
        return [gpu for gpu in working if gpu.kfd_node is not None] or working
    return sorted(working, key=lambda gpu: not gpu.integrated)


def masks(facts: Facts) -> list[str]:
    """The variables in force. The second counts among the GPUs that the first leaves."""
    first = [ROCR] if ROCR in facts.variables and facts.system.os != "Windows" else []
    return first + [name for name in (HIP, CUDA) if name in facts.variables][:1]


def after_masks(facts: Facts, names: list[str], keeps: Callable[[Gpu], bool] = lambda gpu: True) -> list[Gpu]:
    """Lists the GPUs that the named visibility variables leave.

    `keeps` picks among the GPUs after ROCr has counted them, and before HIP does.
    """
    gpus = runtime_order(facts)
    gpus = list(filter(keeps, _as_rocr_picks(gpus, facts.variables[ROCR]) if ROCR in names else gpus))
    for name in (name for name in names if name != ROCR):
        gpus = _as_hip_picks(gpus, facts.variables[name])
    return gpus


def _as_rocr_picks(gpus: list[Gpu], value: str) -> list[Gpu]:
    tokens = [token.strip().upper() for token in value.removesuffix(",").split(",")]
    chosen: list[int] = []
    for token in tokens:
        if not token:
            return []
        if token.startswith("GPU-"):
            matches = [index for index, gpu in enumerate(gpus) if gpu.uuid != NO_UUID and _is_called(gpu, token, True)]
            index = matches[0] if len(matches) == 1 and len(token) > len("GPU-") else None
        else:
            index = _c_integer(token)
        if index is None or not 0 <= index < len(gpus) or index in chosen:
            break
        chosen.append(index)
    return [gpus[index] for index in chosen]


def _c_integer(token: str) -> int | None:
    for pattern, base in ((r"[-+]?0X[0-9A-F]{1,9}", 16), (r"[-+]?0[0-7]{0,9}", 8), (r"[-+]?[1-9][0-9]{0,8}", 10)):
        if re.fullmatch(pattern, token):
            return int(token, base)
    return None


def _as_hip_picks(gpus: list[Gpu], value: str) -> list[Gpu]:
    chosen: dict[int, Gpu] = {}
    for token in value.split(","):
        named = (i for i, gpu in enumerate(gpus) if token == str(i) or ("GPU-" in token and _is_called(gpu, token)))
        if (index := next(named, None)) is None:
            break
        chosen[index] = gpus[index]
    return list(chosen.values())


def _is_called(gpu: Gpu, token: str, in_any_case: bool = False) -> bool:
    """Reports that were saved without any UUID leave it open."""
    return not gpu.uuid or (gpu.uuid.upper() if in_any_case else gpu.uuid).startswith(token)


def target_for(value: str) -> str:
    """The target that an override's value names, or "" if the runtime rejects it."""
    match = re.fullmatch(r"\.".join([r"\s*\+?([0-9]{1,9})"] * 3), value)
    major, minor, stepping = map(int, match.groups()) if match else (64, 0, 0)
    return target_name(major, minor, stepping) if major <= 63 and max(minor, stepping) <= 255 else ""


def is_known_target(target: str) -> bool:
    """Whether ROCm's runtime recognises a gfx target."""
    return target in TARGETS or target in _ALSO_KNOWN


def own_override(facts: Facts, gpu: Gpu) -> str:
    """The runtime numbers the processor's nodes, and the GPUs whose render node it can open."""
    earlier = facts.gpus[: _place(facts, gpu)]
    skipped = sum(other.kfd_node is None and other.render_node in _UNOPENED for other in earlier)
    return f"{OVERRIDE}_{gpu.kfd_node and gpu.kfd_node - skipped}"


def override_for(facts: Facts, gpu: Gpu) -> str:
    """The variable that applies to the GPU, or "" if none does."""
    names = () if facts.system.os == "Windows" else (own_override(facts, gpu), OVERRIDE)
    return next((name for name in names if name in facts.variables), "")


def pretended_target(facts: Facts, gpu: Gpu) -> str:
    """What an override makes of the GPU, or "" if none applies."""
    return target_for(facts.variables.get(override_for(facts, gpu), ""))


def starts(facts: Facts) -> bool:
    """One render node that is denied, or one bad override, loses every GPU, even if its own is hidden."""
    gpus = runtime_order(facts)
    if facts.system.os == "Linux":
        has_nodes = facts.system.nodes.get("/dev/kfd") == "ok" and all(gpu.kfd_node is not None for gpu in gpus)
        if not has_nodes or any(gpu.render_node not in ("ok", "") for gpu in gpus):
            return False
    elif facts.system.os != "Windows" and facts.system.nodes.get("/dev/dxg") != "ok":
        return False
    return all(pretended_target(facts, gpu) for gpu in gpus if override_for(facts, gpu))


def modelled_devices(facts: Facts) -> list[HipDevice]:
    """Predicts HIP's list of devices from the machine's GPUs and variables."""

    def is_known(gpu: Gpu) -> bool:
        return not override_for(facts, gpu) or is_known_target(pretended_target(facts, gpu))

    gpus = after_masks(facts, masks(facts), is_known) if starts(facts) else []
    return [HipDevice(_place(facts, gpu), pretended_target(facts, gpu) or gpu.target) for gpu in gpus]


def hip_devices(facts: Facts) -> list[HipDevice]:
    """HIP's own answer where there is one, since newer runtimes may differ from the model."""
    answer = next((answer for answer in facts.hip[:1] if not answer.failure), None)
    if answer is None:
        return modelled_devices(facts)
    unlisted = list(enumerate(facts.gpus))
    devices = []
    for card in answer.cards:
        same = (
            pair
            for pair in unlisted
            if (pair[1].address == card.address if pair[1].address else pair[1].name == card.name)
        )
        found = next(same, None)
        unlisted = [pair for pair in unlisted if pair is not found]
        devices.append(HipDevice(found[0] if found else None, card.target))
    return devices


def _place(facts: Facts, gpu: Gpu) -> int:
    """By identity, since two GPUs can be alike in every fact."""
    return next((index for index, other in enumerate(facts.gpus) if other is gpu), 0)
