"""Findings from HIP's own answer, which tell a broken torch from a broken ROCm."""

from collections.abc import Iterator

from pytest_amdgpu.doctor.advice import install_fix
from pytest_amdgpu.doctor.facts import Facts, HipAnswer
from pytest_amdgpu.doctor.findings import Finding, first_line
from pytest_amdgpu.doctor.hip_model import modelled_devices
from pytest_amdgpu.doctor.hip_runtime import TORCHS
from pytest_amdgpu.report.text import counted


def torch_or_rocm(facts: Facts) -> Iterator[Finding]:
    """For a torch that sees no GPU, where nothing else says why."""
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
