"""A finding, and the order in which findings are shown."""

from collections.abc import Callable, Iterable

import msgspec

from pytest_amdgpu.base.advice import Severity
from pytest_amdgpu.doctor.facts import Facts, Step

COMMAND_INDENT = "    "
# Each comes before those that it can cause, or that are pointless to fix while it lasts.
MEANINGS = {
    "pytorch-directml-obsolete": "The withdrawn pytorch-directml fork is installed.",
    "python-too-new-for-directml": "torch-directml has no wheel for this Python.",
    "torch-missing": "torch is not installed.",
    "backend-breaks-import": "A backend's package makes `import torch` fail.",
    "amdsmi-without-library": "The amdsmi package lacks its library, which makes `import torch` fail.",
    "torch-import-fails": "Importing torch raises, crashes or hangs.",
    "wsl1": "This is WSL 1, which has no access to GPUs.",
    "directml-on-linux": "DirectML needs Windows or WSL2.",
    "gpu-driver-missing": "The system lists an AMD GPU, but can't use it.",
    "directml-version-mismatch": "torch-directml needs another version of torch.",
    "opencl-no-provider": "pytorch_ocl is not installed.",
    "container-no-devices": "The container was not given the GPU's device nodes.",
    "wsl-no-gpu": "WSL2 has no /dev/dxg.",
    "directml-no-adapter": "DirectML finds no hardware adapter.",
    "cuda-driver-broken": "The NVIDIA driver does not answer.",
    "cuda-driver-too-old": "The NVIDIA driver is too old for this build of torch.",
    "cuda-target-missing": "This build of torch has no kernels for the NVIDIA GPU.",
    "cudnn-mismatch": "The cuDNN that is loaded does not suit this build of torch.",
    "cuda-runtime-mismatch": "The CUDA runtime does not suit this build of torch.",
    "no-amd-gpu": "The system lists no AMD GPU.",
    "torch-wrong-build": "torch is a CPU or CUDA build, and no backend's package is installed.",
    "kfd-missing": "/dev/kfd is absent.",
    "kfd-no-access": "This user may not open the GPU's device nodes.",
    "override-malformed": "HSA_OVERRIDE_GFX_VERSION is not a valid version.",
    "override-unknown": "The override names a target that the runtime lacks, so the GPU is dropped.",
    "override-harmful": "The override names another family than the GPU's.",
    "leftover-cuda-variable": "A CUDA variable that ROCm obeys hides the GPU, or changes allocation or precision.",
    "gpu-hidden": "A visibility variable hides the GPU.",
    "visibility-conflict": "The visibility variables disagree.",
    "wsl-runtime": "The library through which WSL2 reaches the GPU is missing or turned off.",
    "igpu-selected": "Only the integrated GPU is visible.",
    "gfx-target-missing": "This build of torch has no kernels for the GPU.",
    "igpu-in-the-way": "The integrated GPU breaks the discrete one, or comes before it.",
    "torch-misses-gpu": "HIP lists the GPU, and torch does not.",
    "hip-misses-gpu": "HIP does not list the GPU, although nothing hides it.",
    "package-mismatch": "A package needs another torch or Python, or is another kind of build.",
    "pyopencl-missing": "pyopencl is not installed beside pytorch_ocl.",
    "opencl-no-platform": "There is no working OpenCL driver.",
    "software-device-only": "A backend lists only software devices.",
    "no-amd-device": "A backend lists no device of AMD's.",
    "backend-does-not-load": "A backend does not load, for no known reason.",
    "no-device": "A backend lists no device.",
    "probe-crashed": "A probe crashed, for no known reason.",
    "probe-hung": "A probe hung.",
    "probe-failed": "A probe raised an error that is not a known one.",
    "wrong-results": "A probe computed a wrong result.",
    "no-amd-backend": "Nothing is usable, and no other finding says why.",
    "override-needed": "HSA_OVERRIDE_GFX_VERSION would let this build of torch run.",
    "override-on-windows": "The override has no effect on Windows.",
    "override-risky": "The override is known to have failed on this GPU.",
    "override-needless": "The override is not needed.",
    "torch-too-old": "torch is older than the suites need.",
    "float16-fails": "The backend is usable, but not in float16.",
    "invented-setting": "A variable from a tutorial is set, and nothing reads it.",
    "dml-visible-devices": "DirectML's visibility variable loses its last item.",
    "debug-variable": "A variable that slows every kernel is set.",
    "package-not-for-rocm": "An installed package has no build for this GPU.",
    "override-in-use": "The override is what lets this build of torch run.",
    "op-missing": "The backend is usable, but lacks the op of one probe.",
    "not-amd-hardware": "The adapter is a stand-in, such as Wine's.",
    "not-listed": "A version or a target is outside the tables, which is never a fault.",
}
"""What each id means. The manual's reference is generated from it."""
ORDER = tuple(MEANINGS)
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
