"""From facts to findings, as a pure function, so that saved facts get the same diagnosis anywhere."""

import os
import re
from pathlib import Path

import msgspec

from pytest_amdgpu.backends.directml import NO_ADAPTER
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_document, read_text
from pytest_amdgpu.doctor import (
    overrides,
    rules_cuda,
    rules_extensions,
    rules_machine,
    rules_packages,
    rules_probes,
    rules_rocm,
    visibility,
)
from pytest_amdgpu.doctor.advice import Recommendation, install_fix, recommend
from pytest_amdgpu.doctor.facts import EXTENSIONS, Facts
from pytest_amdgpu.doctor.findings import Finding, Rule, importance
from pytest_amdgpu.doctor.hip_model import HipDevice, hip_devices

FORMAT_VERSION, KIND = 1, "diagnosis"

_MACHINE: list[Rule] = [
    rules_machine.no_gpu,
    rules_machine.driver,
    rules_machine.wsl_device,
    rules_machine.linux_devices,
]
_GENERAL: list[Rule] = [
    rules_packages.absent_torch,
    rules_packages.failed_import,
    rules_packages.wrong_build,
    rules_packages.mismatches,
    rules_packages.outside_the_tables,
    rules_machine.invented,
    rules_machine.leftovers,
]
_BY_BACKEND: dict[str, list[Rule]] = {
    "rocm": [
        overrides.bad_values,
        overrides.effects,
        visibility.hidden_gpus,
        visibility.conflicts,
        rules_rocm.wsl_runtime,
        rules_rocm.integrated_gpu,
        rules_rocm.missing_target,
        rules_packages.not_for_rocm,
    ],
    "directml": [rules_extensions.directml],
    "opencl": [rules_extensions.opencl],
    "vulkan": [],
    "cuda": [rules_cuda.driver, rules_cuda.kernels],
}


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """The doctor's whole report: the usable backends, what is wrong, what to install, and the facts."""

    format_version: int = FORMAT_VERSION
    kind: str = KIND
    usable: list[str]
    findings: list[Finding]
    recommendation: Recommendation | None
    hip_devices: list[HipDevice] = []
    facts: Facts


class _Saved(msgspec.Struct):
    """The saved findings are ignored: this release may know better."""

    format_version: int
    facts: Facts


def read_facts(path: Path) -> Facts:
    """Loads the facts from what `--json` prints, or from the block of JSON in what `--markdown` prints."""
    report = read_text(path, KIND) if os.path.isfile(path) else ""  # a pipe can be read only once
    if block := re.search(r"(?ms)^`{3,}json\r?\n(.*?)(?:^`{3}|\Z)", report):
        try:
            saved = msgspec.json.decode(block[1], type=_Saved)
        except (msgspec.DecodeError, RecursionError) as error:
            raise SetupError(f"{path}: its JSON block is not a valid {KIND}: {error}. Copy the whole report.") from None
        if saved.format_version > FORMAT_VERSION:
            raise SetupError(f"{path} has format_version {saved.format_version}. Upgrade pytest-amdgpu.")
        return _with_codes(saved.facts)
    return _with_codes(read_document(path, KIND, _Saved, FORMAT_VERSION).facts)


def _with_codes(facts: Facts) -> Facts:
    """Reports that were saved before steps had codes say it only in words."""
    if probe := facts.probes.get("directml"):
        for index, step in enumerate(probe.steps):
            if not step.code and "lists no adapter" in step.detail:
                probe.steps[index] = msgspec.structs.replace(step, code=NO_ADAPTER)
    return facts


def diagnose(facts: Facts) -> Diagnosis:
    """Applies every rule to a machine's facts, and orders what they find."""
    machine, general = _apply(_MACHINE, facts), _apply(_GENERAL, facts)
    findings = machine + general
    for backend, rules in _BY_BACKEND.items():
        causes = _apply(rules, facts)
        findings += causes
        if not (probe := facts.probes.get(backend)):
            continue
        # The table of probes shows a symptom whose cause is known; a finding for it would offer a second fix.
        no_way_in = backend != "cuda" and probe.failure and probe.failure.status == "error" and probe.found_no_device
        mismatched = any(found.id.startswith(f"{backend}-") for found in general if found.severity == "error")
        if not (mismatched or _has_error(causes)) and not (no_way_in and _has_error(machine)):
            by_hip = list(rules_rocm.torch_or_rocm(facts)) if backend == "rocm" else []
            findings += by_hip or rules_probes.failure(facts, backend)
        findings += rules_probes.remarks(facts, backend)
        if backend in EXTENSIONS:
            findings += rules_extensions.foreign_devices(facts, backend, probe.devices, "error")
    if facts.usable:
        findings = [_no_longer_blocking(finding) for finding in findings]
    elif not _has_error(findings):
        findings.append(Finding("no-amd-backend", "error", "No backend computes on an AMD GPU.", install_fix(facts)))
    ordered = sorted(dict.fromkeys(findings), key=importance)
    return Diagnosis(
        usable=facts.usable,
        findings=ordered,
        recommendation=recommend(facts),
        hip_devices=hip_devices(facts),
        facts=facts,
    )


def _apply(rules: list[Rule], facts: Facts) -> list[Finding]:
    return [finding for rule in rules for finding in rule(facts)]


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _no_longer_blocking(finding: Finding) -> Finding:
    return msgspec.structs.replace(finding, severity="warning") if finding.severity == "error" else finding
