"""Findings about a ROCm build and the GPUs that it meets, and about what HIP itself answers."""

from collections.abc import Iterator

from pytest_amdgpu.backends.tables import numbers
from pytest_amdgpu.base.advice import explanations
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.advice import built_targets, has_kernels, has_rocm_wheel, install_fix
from pytest_amdgpu.doctor.facts import CORE_STAGES, Facts, Gpu, HipAnswer, Probe
from pytest_amdgpu.doctor.findings import Finding, first_line, severity_for, with_commands
from pytest_amdgpu.doctor.hip_model import (
    HIP,
    is_known_target,
    masks,
    modelled_devices,
    pretended_target,
    runtime_order,
)
from pytest_amdgpu.doctor.hip_runtime import TORCHS
from pytest_amdgpu.doctor.overrides import (
    endangers_the_gpu,
    override_command,
    remove_override,
    useful_override,
    working_gpus,
)
from pytest_amdgpu.doctor.visibility import settings, unset, visible_gpus
from pytest_amdgpu.report.text import counted

_DXG_DETECTION = "HSA_ENABLE_DXG_DETECTION"
_MISSING_KERNELS = {
    *("gfx-target-missing", "rocblas-target-missing", "hip-runtime-crash"),
    *("hipblaslt-unsupported", "hipblaslt-fails", "gpu-invalid-isa"),
}


def missing_target(facts: Facts) -> Iterator[Finding]:
    """Reports a GPU that this build of torch has no kernels for."""
    probe = facts.probes.get("rocm")
    if not (facts.torch and probe) or endangers_the_gpu(facts):
        return
    computes = probe.passed(*CORE_STAGES)
    for gpu, target in _cards_in_use(facts, probe):
        if pretended_target(facts, gpu) and not is_known_target(target):
            continue  # the runtime drops such a GPU
        if has_kernels(facts, target) or (computes and (not probe.device or probe.device.arch in ("", target))):
            continue
        posing = f"poses as {target}" if target != gpu.target else f"is {target}"
        built = ", ".join(built_targets(facts) or ["no target"])
        message = f"{gpu.name} {posing}, and torch {facts.torch.version} has kernels for {built}."
        if probe.failure and (probe.failure.status == "crash" or probe.device):
            message += f" `{probe.failure.name}` failed: {first_line(probe.failure)}."
        fix = install_fix(facts)
        if pretended_target(facts, gpu):
            fix = remove_override(facts, gpu)
        yield Finding("gfx-target-missing", severity_for(facts, "rocm"), message, fix)
        if not computes and (value := useful_override(facts, gpu)):
            message = f"This build can run on {gpu.target} only through an override, which AMD does not support."
            fix = with_commands("If you must keep the build:", override_command(facts, gpu, value))
            yield Finding("override-needed", "warning", message, fix)
        return


def integrated_gpu(facts: Facts) -> Iterator[Finding]:
    """Reports an integrated GPU that gets in the way of a discrete one."""
    probe = facts.probes.get("rocm")
    discrete = next((gpu for gpu in runtime_order(facts) if not gpu.integrated), None)
    integrated = next((gpu for gpu in runtime_order(facts) if gpu.integrated), None)
    if not (probe and discrete and integrated):
        return
    kinds = _kinds_by_index(facts, probe)
    if kinds and all(kinds):
        if masks(facts):
            message = f"{settings(facts, *masks(facts))} leaves only the integrated GPU, and hides {discrete.name}."
            fix = unset(facts, "Remove it, and run the doctor again for the right index:", *masks(facts))
            yield Finding("igpu-selected", severity_for(facts, "rocm"), message, fix)
        return
    if not any(kinds):
        return
    lacks_kernels = not has_kernels(facts, pretended_target(facts, integrated) or integrated.target)
    if lacks_kernels and _failed_for_kernels(probe):
        message = (
            f"The integrated {integrated.name} is {integrated.target}, for which this build has no kernels. While it "
            f"is visible, work on {discrete.name} can fail too, as it did here."
        )
        yield Finding("igpu-in-the-way", "error", message, _hide_integrated(facts, kinds))
    elif kinds[0] and probe.devices:
        outcome = "where this build has no kernels" if lacks_kernels else f"not on {discrete.name}"
        message = f'The integrated {integrated.name} is cuda:0, so code that says "cuda" runs there, {outcome}.'
        yield Finding("igpu-in-the-way", "warning", message, _hide_integrated(facts, kinds))


def wsl_runtime(facts: Facts) -> Iterator[Finding]:
    """Reports why ROCm's runtime sees no GPU on WSL2."""
    probe, gpu, system = facts.probes.get("rocm"), facts.best_gpu, facts.system
    if not (facts.torch and probe and probe.found_no_device and system.os == "WSL2"):
        return
    if system.nodes.get("/dev/dxg") != "ok" or (masks(facts) and not visible_gpus(facts)):
        return
    rocm = numbers(facts.torch.rocm or facts.torch.hip)[:2]
    detection = facts.variables.get(_DXG_DETECTION, "1" if rocm >= (7, 13) else "0")
    if gpu and gpu.target and not has_rocm_wheel(facts, gpu):
        cause, fix = f"{gpu.name} ({gpu.target}) is not listed for ROCm on WSL2", install_fix(facts)
    elif rocm < (7, 1):
        cause = "this build's own libhsa-runtime64.so looks for /dev/kfd, which WSL2 does not have"
        fix = "Replace torch/lib/libhsa-runtime64.so with the one from AMD's ROCm for WSL, in /opt/rocm/lib. "
        fix += "Builds for ROCm 7.1 and newer need librocdxg instead."
    elif not system.has_rocdxg:
        cause = "librocdxg.so, through which ROCm reaches the GPU there, was not found"
        fix = "Install it from https://github.com/ROCm/librocdxg."
        if system.container:
            fix = with_commands("Start the container with:", "-v /opt/rocm/lib/librocdxg.so:/usr/lib/librocdxg.so")
    elif detection != "1":
        cause = f"librocdxg.so is installed, but {_DXG_DETECTION} is not 1"
        fix = with_commands("Set it:", shell.set_variable(system, _DXG_DETECTION, "1"))
    else:
        return
    yield Finding("wsl-runtime", "error", f"torch sees no GPU on WSL2: {cause}.", fix)


def _cards_in_use(facts: Facts, probe: Probe) -> list[tuple[Gpu, str]]:
    """Each with the target whose kernels it will ask for."""
    cards = [(gpu, pretended_target(facts, gpu) or gpu.target) for gpu in working_gpus(facts)]
    if probe.device and probe.device.arch and probe.device.arch not in (target for _, target in cards):
        # The runtime knows better than a table of names, and than a guess at Windows' order.
        return [(Gpu(probe.device.name, probe.device.vendor, target=probe.device.arch), probe.device.arch)]
    listed = {device.arch for device in probe.devices} - {""}
    return [(gpu, target) for gpu, target in cards if target in listed or not listed]


def _kinds_by_index(facts: Facts, probe: Probe) -> list[bool]:
    """Whether each of torch's devices is integrated. An override hides that from torch, but not from the kernel."""
    visible = visible_gpus(facts)
    if probe.devices and (facts.system.os != "Linux" or len(visible) != len(probe.devices)):
        return [device.integrated for device in probe.devices]
    return [gpu.integrated for gpu in visible]


def _failed_for_kernels(probe: Probe) -> bool:
    if not probe.failure:
        return False
    known = {explanation.id for explanation in explanations(probe.failure.detail)}
    return bool(known & _MISSING_KERNELS) or (probe.failure.status == "crash" and not known)


def _hide_integrated(facts: Facts, kinds: list[bool]) -> str:
    if masks(facts):
        return f"Take the integrated GPU out of {' and '.join(masks(facts))}, or disable it in the firmware."
    indices = ",".join(str(index) for index, integrated in enumerate(kinds) if not integrated)
    return with_commands("Hide it, or else disable it in the firmware:", shell.set_variable(facts.system, HIP, indices))


def torch_or_rocm(facts: Facts) -> Iterator[Finding]:
    """Reports whether torch or ROCm is to blame, when torch sees no GPU and nothing else says why."""
    probe = facts.probes.get("rocm")
    if not (probe and probe.found_no_device and facts.hip):
        return
    if working := next((answer for answer in facts.hip if answer.cards), None):
        message = f"{_said(working)}, and torch sees none. So the card and its driver work, and this torch is at fault."
        yield Finding("torch-misses-gpu", "error", message, install_fix(facts))
    elif modelled_devices(facts):
        message = f"{_said(facts.hip[0])}, though nothing hides the card. So the fault is below torch."
        fix = "This ROCm may be too old for the card, or too new for the driver: see `sudo dmesg | grep amdgpu`."
        yield Finding(
            "hip-misses-gpu", "error", message, f"{fix}\n{install_fix(facts)}" if facts.hip[0].whose == TORCHS else fix
        )


def _said(answer: HipAnswer) -> str:
    whose = (
        f"{answer.whose[0].upper()}{answer.whose[1:]} HIP" if answer.whose != TORCHS else "The HIP that torch brings"
    )
    return (
        f"{whose} fails ({first_line(answer.failure)})"
        if answer.failure
        else f"{whose} lists {counted(len(answer.cards), 'GPU')}"
    )
