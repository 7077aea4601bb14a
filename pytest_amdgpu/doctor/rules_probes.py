"""Findings from the probes alone, for failures that no other rule accounts for."""

import re
from collections.abc import Iterator

from pytest_amdgpu.base.advice import Severity, explanations
from pytest_amdgpu.doctor.advice import install_fix
from pytest_amdgpu.doctor.explaining import traits_of, worded
from pytest_amdgpu.doctor.facts import EXTENSIONS, STAGES, Facts, Step
from pytest_amdgpu.doctor.findings import Finding, first_line
from pytest_amdgpu.doctor.rules_extensions import driver_fix

_IDS = {"crash": "probe-crashed", "timeout": "probe-hung", "mismatch": "wrong-results"}
_LOAD_FAILURE = re.compile(r"ImportError|ModuleNotFoundError|OSError|undefined symbol")


def failure(facts: Facts, backend: str) -> Iterator[Finding]:
    """Reports the stage at which a backend's probe failed."""
    probe = facts.probes[backend]
    if not (step := probe.failure):
        return
    has_nvidia = any(gpu.vendor == "NVIDIA" for gpu in facts.gpus)
    if backend == "cuda" and not has_nvidia and not probe.device:
        return
    device = probe.device
    ours = device.is_amd or backend == "cuda" if device else backend != "cuda" or not facts.best_gpu
    severity: Severity = "error" if ours else "warning"
    message = f"{backend}: `{step.name}` failed{f' on {device.name}' if device else ''}: {first_line(step)}."
    known = next((found for found in explanations(step.detail) if found.severity == "error"), None)
    if known and step.status != "mismatch":
        cause, fix = worded(known, traits_of(facts))
        if backend == "rocm" and known.id.endswith("-target-missing"):
            cause, fix = known.cause, install_fix(facts)
        yield Finding(known.id, severity, f"{message} {cause}", fix)
    elif step.name not in STAGES and backend in EXTENSIONS and _LOAD_FAILURE.search(step.detail):
        fix = f"Install the release of {EXTENSIONS[backend]} that was built for this torch and Python."
        yield Finding("backend-does-not-load", severity, message, fix)
    elif probe.found_no_device and step.status == "error":
        fix = (
            "Install NVIDIA's driver; a container needs `--gpus all`."
            if backend == "cuda"
            else driver_fix(facts, backend)
        )
        yield Finding("no-device", severity, message, fix)
    else:
        yield Finding(_IDS.get(step.status, "probe-failed"), severity, message, _fix(backend, step))


def remarks(facts: Facts, backend: str) -> Iterator[Finding]:
    """What is worth knowing about a backend even if it works."""
    probe = facts.probes[backend]
    if not (device := probe.device):
        return
    if device.is_amd and device.evidence != "amd-hardware":
        message = f"{device.name} is a stand-in, such as Wine's, so its results say nothing about AMD hardware."
        yield Finding("not-amd-hardware", "info", message, "None is needed.")
    for step in probe.steps if probe.works else []:
        message = f"{backend}: `{step.name}` failed on {device.name}: {first_line(step)}."
        # pytorch_ocl computes only in float32.
        if step.status == "unsupported" or (step.status, backend) == ("error", "opencl"):
            yield Finding(
                "op-missing", "info", message, f"`pytest-amdgpu run --amd-backend={backend}` lists what works."
            )
        elif step.status != "pass":
            yield Finding("float16-fails", "warning", message, "Use float32 on this device.")


def _fix(backend: str, step: Step) -> str:
    report = (
        "Update the driver and the backend. If that is not enough, report it with `pytest-amdgpu doctor --markdown`."
    )
    if step.status == "timeout":
        return f"A first use may only be compiling kernels, so try a larger --timeout. {report}"
    if step.status == "mismatch":
        return f"Don't trust its results: `pytest-amdgpu run --amd-backend={backend}` lists the wrong ops. {report}"
    return report
