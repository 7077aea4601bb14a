"""Which GPUs the visibility variables leave to ROCm, and the findings about them."""

from collections.abc import Iterator

from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.facts import Facts, Gpu
from pytest_amdgpu.doctor.findings import Finding, severity_for, with_commands

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_ORDINAL = "GPU_DEVICE_ORDINAL"


def runtime_order(facts: Facts) -> list[Gpu]:
    """On Linux it is the kernel's. Windows tends to put the integrated GPU first."""
    working = [gpu for gpu in facts.amd_gpus if not gpu.problem]
    if facts.system.os == "Linux":
        return [gpu for gpu in working if gpu.kfd_node is not None] or working
    return sorted(working, key=lambda gpu: not gpu.integrated)


def masks(facts: Facts) -> list[str]:
    """The variables in force. Each counts among the GPUs that the one before it leaves."""
    variables = facts.variables
    first = [ROCR] if ROCR in variables and facts.system.os != "Windows" else []
    second = [name for name in (HIP, CUDA) if variables.get(name)] or [
        name for name in (HIP, CUDA) if name in variables
    ]
    return first + second[:1]


def visible_gpus(facts: Facts) -> list[Gpu]:
    gpus = runtime_order(facts)
    for name in masks(facts):
        if name == ROCR or facts.variables[name]:  # the HIP runtime takes an empty value for none at all
            gpus = _select(gpus, facts.variables[name])
    return gpus


def settings(facts: Facts, *names: str) -> str:
    return " and ".join(f"{name}={facts.variables[name] or chr(34) * 2}" for name in names)


def unset(facts: Facts, sentence: str, *names: str) -> str:
    return with_commands(sentence, *(shell.unset_variable(facts.system, name) for name in names))


def hidden_gpus(facts: Facts) -> Iterator[Finding]:
    probe, gpus, names = facts.probes.get("rocm"), runtime_order(facts), masks(facts)
    if not (probe and probe.found_no_device and gpus):
        return
    count = "the one AMD GPU, whose index is 0" if len(gpus) == 1 else f"the AMD GPUs 0 to {len(gpus) - 1}"
    for name in names:
        if not _select(gpus, facts.variables[name]):
            leftover = name == CUDA
            note = " ROCm obeys NVIDIA's variable too." if leftover else ""
            message = f"{settings(facts, name)} hides {count}.{note}"
            fix = unset(facts, "Remove it:", name)
            yield Finding("leftover-cuda-variable" if leftover else "gpu-hidden", "error", message, fix)
            return


def conflicts(facts: Facts) -> Iterator[Finding]:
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


def _select(gpus: list[Gpu], value: str) -> list[Gpu]:
    """A token that names no GPU ends the list."""
    chosen = []
    for token in _tokens(value):
        if token.startswith("GPU-"):  # serial numbers are not collected, so it may be any of them
            return gpus
        if not (token.isdecimal() and len(token) < 5 and int(token) < len(gpus)):
            break
        chosen.append(gpus[int(token)])
    return chosen
