"""A finding, and the order in which findings are shown."""

from collections.abc import Callable, Iterable

import msgspec

from pytest_amdgpu.base.advice import Severity
from pytest_amdgpu.doctor.facts import Facts, Step

COMMAND_INDENT = "    "
# Each comes before those that it can cause, or that are pointless to fix while it lasts.
ORDER = (
    *("pytorch-directml-obsolete", "python-too-new-for-directml", "torch-missing"),
    *("backend-breaks-import", "amdsmi-without-library", "torch-import-fails"),
    *("wsl1", "directml-on-linux", "gpu-driver-missing", "directml-version-mismatch", "opencl-no-provider"),
    *("container-no-devices", "wsl-no-gpu", "directml-no-adapter"),
    *("cuda-driver-broken", "cuda-driver-too-old", "cuda-target-missing", "cudnn-mismatch", "cuda-runtime-mismatch"),
    *("no-amd-gpu", "torch-wrong-build", "kfd-missing", "kfd-no-access", "override-malformed", "override-unknown"),
    *("override-harmful", "leftover-cuda-variable", "gpu-hidden", "visibility-conflict", "wsl-runtime"),
    *("igpu-selected", "gfx-target-missing", "igpu-in-the-way", "torch-misses-gpu", "hip-misses-gpu"),
    *("package-mismatch", "pyopencl-missing", "opencl-no-platform", "software-device-only", "no-amd-device"),
    *("backend-does-not-load", "no-device", "probe-crashed", "probe-hung", "probe-failed", "wrong-results"),
    *("no-amd-backend", "override-needed", "override-on-windows", "override-risky", "override-needless"),
    *("torch-too-old", "float16-fails", "invented-setting", "dml-visible-devices", "debug-variable"),
    *("package-not-for-rocm", "override-in-use", "op-missing", "not-amd-hardware", "not-listed"),
)
_SEVERITIES = ("error", "warning", "info")


class Finding(msgspec.Struct, frozen=True):
    """One thing that is wrong with a machine's setup, and its fix."""

    id: str
    severity: Severity
    message: str
    """What is wrong, with the evidence."""
    fix: str
    """Sentences, and commands on indented lines of their own."""


Rule = Callable[[Facts], Iterable[Finding]]


def importance(finding: Finding) -> tuple[int, int]:
    """An id that is not in the order belongs to a known error text, which a probe ran into."""
    return _SEVERITIES.index(finding.severity), ORDER.index(finding.id if finding.id in ORDER else "probe-failed")


def with_commands(sentence: str, *commands: str) -> str:
    """Words a fix as a sentence, followed by commands on indented lines."""
    return "\n".join([sentence, *(COMMAND_INDENT + command for command in commands)])


def severity_for(facts: Facts, backend: str) -> Severity:
    """What the probes show outweighs what the tables expect."""
    return "error" if backend in facts.probes and not facts.probes[backend].works else "warning"


def first_line(step: Step) -> str:
    """Returns the start of a failed step's error, short enough to quote in a sentence."""
    return step.detail.partition("\n")[0][:300].rstrip(". ") or step.status
