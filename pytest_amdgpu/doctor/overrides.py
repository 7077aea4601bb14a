"""HSA_OVERRIDE_GFX_VERSION, which makes ROCm take a GPU for another."""

import re
from collections.abc import Iterator

from pytest_amdgpu.backends.tables import TARGETS
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.advice import built_targets, has_kernels, has_rocm_wheel, install_fix
from pytest_amdgpu.doctor.facts import Facts, Gpu
from pytest_amdgpu.doctor.findings import Finding, severity_for, with_commands
from pytest_amdgpu.doctor.hip_model import (
    OVERRIDE,
    is_known_target,
    override_for,
    own_override,
    pretended_target,
    runtime_order,
    target_for,
)
from pytest_amdgpu.doctor.visibility import settings, unset, visible_gpus


def working_gpus(facts: Facts) -> list[Gpu]:
    """The visible GPUs that work would go to."""
    visible = visible_gpus(facts)
    return [gpu for gpu in visible if not gpu.integrated] or visible


def endangers_the_gpu(facts: Facts) -> bool:
    """Kernels of another family have reset GPUs and hung machines, so none may be launched."""
    return any(_crosses_families(gpu.target, pretended_target(facts, gpu)) for gpu in working_gpus(facts))


def dangers(facts: Facts) -> Iterator[str]:
    """What a run should say before it starts."""
    for gpu in (gpu for gpu in working_gpus(facts) if gpu.target and pretended_target(facts, gpu)):
        if danger := _danger(facts, gpu):
            yield f"{danger}. `pytest-amdgpu doctor` says how to do without it."


def _danger(facts: Facts, gpu: Gpu) -> str:
    pretended, known = pretended_target(facts, gpu), TARGETS[gpu.target].override if gpu.target in TARGETS else None
    if _crosses_families(gpu.target, pretended):
        return f"{_effect(facts, gpu)}. Across families that gives wrong results, GPU resets and hangs"
    if known and known.verdict != "usual" and target_for(known.value) == pretended:
        return f"{_effect(facts, gpu)}: {known.note or 'that has failed with PyTorch'}"
    return ""


def _effect(facts: Facts, gpu: Gpu) -> str:
    name, pretended = override_for(facts, gpu), pretended_target(facts, gpu)
    return f"{settings(facts, name)} runs {pretended} kernels on {gpu.name}, which is {gpu.target}"


def bad_values(facts: Facts) -> Iterator[Finding]:
    """Reports an override that is malformed, or that can't work on this system."""
    in_force = {override_for(facts, gpu) for gpu in runtime_order(facts)}
    for name in (name for name in facts.variables if re.fullmatch(rf"{OVERRIDE}(_[0-9]+)?", name)):
        if facts.system.os == "Windows":
            message = f"{settings(facts, name)} does nothing on Windows, where ROCm has no HSA layer."
            yield Finding("override-on-windows", "warning", message, unset(facts, "Remove it:", name))
        elif name not in in_force and name != OVERRIDE and facts.system.os == "Linux" and in_force:
            names = ", ".join(f"{own_override(facts, gpu)} is {gpu.name}" for gpu in runtime_order(facts))
            message = f"{settings(facts, name)} applies to no card: {names}."
            yield Finding("override-needless", "warning", message, unset(facts, "Remove it:", name))
        elif in_force and name not in in_force:
            continue
        elif (target := target_for(facts.variables[name])) and not is_known_target(target):
            message = f"{settings(facts, name)} names {target}, which is no known target, so ROCm drops the card."
            yield Finding("override-unknown", severity_for(facts, "rocm"), message, unset(facts, "Remove it:", name))
        elif not target:
            message = f"{settings(facts, name)} is not three decimal numbers, so the ROCm runtime does not start."
            fix = unset(facts, "Remove it:", name)
            if facts.is_rocm and facts.best_gpu and (value := useful_override(facts, facts.best_gpu)):
                fix = with_commands("For this card and build, write:", shell.set_variable(facts.system, name, value))
            yield Finding("override-malformed", severity_for(facts, "rocm"), message, fix)


def effects(facts: Facts) -> Iterator[Finding]:
    """Reports what the override does to each GPU, and whether it is needed or harmful."""
    if "rocm" not in facts.probes:
        return
    overridden = [gpu for gpu in working_gpus(facts) if gpu.target and is_known_target(pretended_target(facts, gpu))]
    needed = {
        override_for(facts, gpu)
        for gpu in overridden
        if gpu.target != pretended_target(facts, gpu) and gpu.target not in (built_targets(facts) or [])
    }
    for gpu in overridden:
        name, pretended = override_for(facts, gpu), pretended_target(facts, gpu)
        effect, danger = _effect(facts, gpu), _danger(facts, gpu)
        if _crosses_families(gpu.target, pretended):
            message = f"{danger}, so no kernel was launched."
            yield Finding("override-harmful", "error", message, remove_override(facts, gpu))
        elif name not in needed:
            message = f"{settings(facts, name)} is needless: {gpu.name} is {gpu.target}"
            message += " already." if gpu.target == pretended else ", and this build has kernels for that."
            yield Finding("override-needless", "warning", message, unset(facts, "Remove it:", name))
        elif danger:
            yield Finding("override-risky", severity_for(facts, "rocm"), f"{danger}.", remove_override(facts, gpu))
        elif gpu.target != pretended and has_kernels(facts, pretended) and facts.probes["rocm"].device:
            native = f"AMD also publishes torch for {gpu.target}." if has_rocm_wheel(facts, gpu) else ""
            fix = f"`pytest-amdgpu run --amd-backend=rocm` checks the results op by op. {native}".strip()
            yield Finding("override-in-use", "info", f"{effect}. AMD does not support that.", fix)


def remove_override(facts: Facts, gpu: Gpu) -> str:
    """Words the fix that unsets the override, and installs another torch if this one lacks the GPU's kernels."""
    fix = unset(facts, "Remove the override:", override_for(facts, gpu) or OVERRIDE)
    return fix if has_kernels(facts, gpu.target) else f"{fix}\n{install_fix(facts)}"


def useful_override(facts: Facts, gpu: Gpu) -> str:
    """The value that would let this build run on the GPU, if one is known to be safe."""
    known = TARGETS[gpu.target].override if gpu.target in TARGETS else None
    if facts.system.os != "Linux" or not known or known.verdict != "usual" or has_kernels(facts, gpu.target):
        return ""
    return known.value if has_kernels(facts, target_for(known.value)) else ""


def override_command(facts: Facts, gpu: Gpu, value: str) -> str:
    """The plain variable applies to every GPU, so beside one of another family it names the GPU's node."""
    alone = not any(_crosses_families(other.target, target_for(value)) for other in visible_gpus(facts))
    return shell.set_variable(
        facts.system, OVERRIDE if alone or gpu.kfd_node is None else own_override(facts, gpu), value
    )


def _crosses_families(real: str, pretended: str) -> bool:
    if real in TARGETS and pretended in TARGETS:
        return TARGETS[real].family != TARGETS[pretended].family
    return bool(real and pretended) and real[:-2] != pretended[:-2]  # unlisted targets go by their major version
