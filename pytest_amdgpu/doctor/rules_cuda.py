"""Findings about a CUDA build on an NVIDIA GPU, which people keep as the reference for their AMD results."""

import re
from collections.abc import Iterator

from pytest_amdgpu.backends.tables import RELEASES, numbers, series
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.facts import CORE_STAGES, Facts
from pytest_amdgpu.doctor.findings import Finding, severity_for, with_commands
from pytest_amdgpu.report.text import printable


def driver(facts: Facts) -> Iterator[Finding]:
    """Reports why torch can't reach an NVIDIA GPU, such as an old driver or a variable that hides it."""
    gpu = next((gpu for gpu in facts.gpus if gpu.vendor == "NVIDIA"), None)
    probe = facts.probes.get("cuda")
    if not (gpu and probe and facts.torch) or probe.passed(*CORE_STAGES):
        return
    # Windows counts NVIDIA's drivers differently, as in 32.0.15.6094.
    version = numbers(gpu.driver) if re.fullmatch(r"[0-9]{3}\.[0-9.]+", gpu.driver) else ()
    needed = RELEASES.nvidia_drivers.get((numbers(facts.torch.cuda) or (0,))[0], 0)
    hiding = facts.variables.get("CUDA_VISIBLE_DEVICES")
    if "version mismatch" in gpu.problem:
        fix = "Restart the machine, so that the kernel module matches the updated libraries."
        yield Finding("cuda-driver-broken", "error", f"The NVIDIA driver does not answer: {gpu.problem}.", fix)
    elif version and version[0] < needed:
        message = (
            f"torch {facts.torch.version} is built for CUDA {facts.torch.cuda}, which needs driver {needed} or newer, "
            f"and the driver is {gpu.driver}."
        )
        yield Finding("cuda-driver-too-old", "error", message, _older_build(facts, version[0], needed))
    elif probe.found_no_device and hiding is not None and hiding.strip() in ("", "-1"):
        fix = with_commands("Remove it:", shell.unset_variable(facts.system, "CUDA_VISIBLE_DEVICES"))
        yield Finding("gpu-hidden", "error", f"CUDA_VISIBLE_DEVICES={hiding!r} hides {gpu.name}.", fix)


def kernels(facts: Facts) -> Iterator[Finding]:
    """Reports a torch that has no kernels for the NVIDIA GPU, or that loads the wrong cuDNN."""
    probe = facts.probes.get("cuda")
    if not (probe and probe.device and facts.torch):
        return
    if probe.failure and "no kernel image is available" in probe.failure.detail:
        message = f"{probe.device.name} is {probe.device.arch}, and torch has {', '.join(facts.torch.targets)}."
        fix = "Install a build for a newer CUDA if the card is newer than these, and for an older one if it is older."
        yield Finding("cuda-target-missing", "error", message, fix)
    built, loaded = (numbers(probe.cudnn.get(key, ""))[:2] for key in ("built", "loaded"))
    if built and loaded and (loaded[0] != built[0] or loaded < built):
        message = f"torch was built with cuDNN {probe.cudnn['built']}, and loads {probe.cudnn['loaded']}."
        fix = "Take the other cuDNN's folder out of PATH." if facts.system.os == "Windows" else "Reinstall torch."
        if folders := facts.variables.get("LD_LIBRARY_PATH"):
            fix = f"Take {printable(folders)} out of LD_LIBRARY_PATH: the wheel brings its own CUDA and cuDNN."
        yield Finding("cudnn-mismatch", severity_for(facts, "cuda"), message, fix)


def _older_build(facts: Facts, driver: int, needed: int) -> str:
    update = f"Update the driver to {needed} or newer; a CUDA toolkit does not help."
    torch = series(facts.torch.version) if facts.torch else ""
    listed = RELEASES.torch[torch].cuda if torch in RELEASES.torch else []
    fitting = [cuda for cuda in listed if RELEASES.nvidia_drivers[numbers(cuda)[0]] <= driver]
    if not fitting:
        return update
    index = f"https://download.pytorch.org/whl/cu{fitting[0].replace('.', '')}"
    command = shell.install(facts.system, "--force-reinstall", "--index-url", index, f"torch=={torch}.*", "torchvision")
    return with_commands(f"{update} Or install the build for CUDA {fitting[0]}:", command)
