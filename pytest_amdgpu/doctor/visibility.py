"""Which GPUs the visibility variables leave to ROCm, and the findings about them."""

from collections.abc import Iterator

from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.facts import Facts, Gpu
from pytest_amdgpu.doctor.findings import Finding, severity_for, with_commands
from pytest_amdgpu.doctor.hip_model import CUDA, HIP, ROCR, after_masks, hip_devices, masks, runtime_order

_ORDINAL = "GPU_DEVICE_ORDINAL"


def visible_gpus(facts: Facts) -> list[Gpu]:
    """Lists the GPUs that HIP shows. If it shows none, lists those that it would once it could reach them."""
    listed = [facts.gpus[device.gpu] for device in hip_devices(facts) if device.gpu is not None]
    return listed or after_masks(facts, masks(facts))


def settings(facts: Facts, *names: str) -> str:
    """Words the named variables with their values, for a message."""
    return " and ".join(f"{name}={facts.variables[name] or chr(34) * 2}" for name in names)


def unset(facts: Facts, sentence: str, *names: str) -> str:
    """Words a fix that removes the named variables."""
    return with_commands(sentence, *(shell.unset_variable(facts.system, name) for name in names))


def hidden_gpus(facts: Facts) -> Iterator[Finding]:
    """Reports a visibility variable that hides every GPU from ROCm."""
    probe, gpus, names = facts.probes.get("rocm"), runtime_order(facts), masks(facts)
    if not (probe and probe.found_no_device and gpus) or hip_devices(facts):
        return
    count = "the one AMD GPU, whose index is 0" if len(gpus) == 1 else f"the AMD GPUs 0 to {len(gpus) - 1}"
    for name in names:
        if not after_masks(facts, [name]):
            leftover = name == CUDA
            note = " ROCm obeys NVIDIA's variable too." if leftover else ""
            message = f"{settings(facts, name)} hides {count}.{note}"
            fix = unset(facts, "Remove it:", name)
            yield Finding("leftover-cuda-variable" if leftover else "gpu-hidden", "error", message, fix)
            return


def conflicts(facts: Facts) -> Iterator[Finding]:
    """Reports visibility variables that contradict each other."""
    if facts.usable and not facts.is_rocm:
        return
    values, names = {name: _tokens(value) for name, value in facts.variables.items()}, masks(facts)
    left = [str(index) for index in range(len(values.get(ROCR, [])))]
    if len(names) == 2 and left and any(token.isdecimal() and token not in left for token in values[names[1]]):
        message = (
            f"{settings(facts, *names)} conflict: the second counts from 0 among the GPUs that the first leaves, "
            "so it names one that is not there."
        )
        fix = unset(facts, "Keep only the first:", names[1])
        yield Finding("visibility-conflict", severity_for(facts, "rocm"), message, fix)
    elif HIP not in values:
        return
    elif _ORDINAL in values and values[_ORDINAL] != values[HIP]:
        message = f"{settings(facts, HIP, _ORDINAL)} differ, and newer HIP runtimes abort on that."
        fix = unset(facts, "Keep only the first:", _ORDINAL)
        yield Finding("visibility-conflict", severity_for(facts, "rocm"), message, fix)
    elif CUDA in values and values[HIP] and values[CUDA] != values[HIP]:
        message = f"{settings(facts, HIP, CUDA)} differ. ROCm obeys the first, and launchers may read the second."
        yield Finding("visibility-conflict", "warning", message, unset(facts, "Keep only the first:", CUDA))


def _tokens(value: str) -> list[str]:
    return [token.strip() for token in value.split(",") if token.strip()]
