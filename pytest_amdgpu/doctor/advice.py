"""Which backend suits the GPU and the system, and how to install it."""

import msgspec

from pytest_amdgpu.backends.tables import RELEASES, TARGETS, numbers
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.facts import EXTENSIONS, Facts, Gpu
from pytest_amdgpu.doctor.findings import with_commands

_TIED_TO_THE_OLD_TORCH = ("torchaudio", "torch-directml")


class Recommendation(msgspec.Struct, frozen=True):
    """The backend that suits a machine best, with the reason and the commands that install it."""

    backend: str
    reason: str
    installed: bool
    commands: list[str]
    """Those that install it, whether or not it is installed."""


def recommend(facts: Facts) -> Recommendation | None:
    """Chooses a backend for the machine. Returns None without an AMD GPU, or on a system that has no backend."""
    gpu = facts.best_gpu
    if not gpu or facts.system.os not in ("Linux", "Windows", "WSL2", "WSL1"):
        return None
    system = "WSL2" if facts.system.os == "WSL1" else facts.system.os
    if has_rocm_wheel(facts, gpu):
        reason = f"AMD publishes torch for {gpu.target} on {system}, and ROCm has the most of PyTorch"
        installed = facts.is_rocm and has_kernels(facts, gpu.target)
        return Recommendation("rocm", reason, installed or "rocm" in facts.usable, rocm_commands(facts, gpu))
    if "rocm" in facts.usable or (system == "Linux" and gpu.target in (built_targets(facts) or [])):
        return Recommendation("rocm", "this build can run on the card, and ROCm has the most of PyTorch", True, [])
    lack = f"no ROCm build of torch is listed for {gpu.target or 'this card'} on {system}"
    if system != "Linux":
        backend, reason = "directml", f"{lack}, and DirectML runs on any DirectX 12 card"
        commands = directml_commands(facts)
    else:
        backend, reason = "vulkan", f"{lack}, and torchvulkan needs only Mesa's Vulkan 1.3 driver"
        commands = [*_own_environment(facts, backend), shell.install(facts.system, "torchvulkan")]
        if "torch-directml" in facts.packages:  # which pins an older torch
            commands = _replacing_torch(facts, backend, "torchvulkan", "torchvision")
    return Recommendation(
        backend, reason, EXTENSIONS[backend] in facts.packages and "torch" in facts.packages, commands
    )


def install_fix(facts: Facts) -> str:
    """The fix for any finding that comes down to not having the right backend."""
    if not (best := recommend(facts)):
        return "On a machine with an AMD GPU, `pytest-amdgpu doctor` prints the install command for its card."
    if best.backend == "rocm" and not best.commands:
        return "Install the newest ROCm build of torch from where this one came."
    if best.backend == "rocm":
        return with_commands("Install AMD's build of torch for this card:", *best.commands)
    if best.backend in facts.usable:
        return f"Use the {best.backend} backend, which works here."
    return with_commands(f"Install {EXTENSIONS[best.backend]}, which suits this card and system:", *best.commands)


def has_rocm_wheel(facts: Facts, gpu: Gpu) -> bool:
    """Whether AMD publishes torch for this GPU on this system."""
    system = "WSL2" if facts.system.os == "WSL1" else facts.system.os
    return gpu.target in TARGETS and system in TARGETS[gpu.target].wheels


def built_targets(facts: Facts) -> list[str] | None:
    """The targets whose kernels are installed, or None if torch does not say."""
    prefix = "amd-torch-device-"
    packs = [name.removeprefix(prefix) for name in facts.packages if name.startswith(prefix)]
    if packs or ("torch" in facts.packages and facts.packages["torch"].device_extras):
        return [name for name in packs if not name.endswith("x")]  # gfx110x holds only what a family shares
    return facts.torch.targets or None if facts.torch else None


def has_kernels(facts: Facts, target: str) -> bool:
    """True unless the build is known to lack them."""
    built = built_targets(facts)
    if built is None or not target:
        return True
    generic = tuple(name.removesuffix("-generic").replace("-", "") for name in built if name.endswith("-generic"))
    return target in built or target.startswith(generic)


def rocm_commands(facts: Facts, gpu: Gpu) -> list[str]:
    """Kernels for every GPU that has some, since an integrated GPU without them can crash the runtime."""
    is_nightly = TARGETS[gpu.target].is_nightly
    others = (other.target for other in facts.amd_gpus if has_rocm_wheel(facts, other))
    targets = dict.fromkeys([gpu.target, *(name for name in others if is_nightly or not TARGETS[name].is_nightly)])
    extras = ",".join(f"device-{target}" for target in targets)
    index = (
        ("--pre", "--index-url", RELEASES.rocm_nightly_index) if is_nightly else ("--index-url", RELEASES.rocm_index)
    )
    return _replacing_torch(
        facts, "rocm", *index, f"torch[{extras}]", f"torchvision[{extras}]{RELEASES.rocm_torchvision}"
    )


def directml_commands(facts: Facts) -> list[str]:
    """Lists the commands that install torch-directml, in a new environment if this Python is too new."""
    if not python_too_new_for_directml(facts):
        return _replacing_torch(facts, "directml", "torch-directml")
    start = shell.new_environment(facts.system, ".venv-directml", RELEASES.directml_newest_python)
    return [*start, shell.install(facts.system, "torch-directml")]


def python_too_new_for_directml(facts: Facts) -> bool:
    """Whether torch-directml is absent and has no wheel for this Python."""
    too_new = numbers(facts.system.python)[:2] > numbers(RELEASES.directml_newest_python)
    return too_new and "torch-directml" not in facts.packages


def _own_environment(facts: Facts, backend: str) -> list[str]:
    """Never replaces a torch that works on some GPU."""
    working = [
        name for name, probe in facts.probes.items() if probe.works and probe.device and not probe.device.software
    ]
    # The withdrawn fork owns torch's files, so it could be removed only before its replacement is known to exist.
    is_taken = (working and backend not in working) or "pytorch-directml" in facts.packages
    return shell.new_environment(facts.system, f".venv-{backend}") if is_taken else []


def _replacing_torch(facts: Facts, backend: str, *arguments: str) -> list[str]:
    """An installer fetches everything before it removes anything, so if that fails, the torch that is there stays."""
    if (fresh := _own_environment(facts, backend)) or "torch" not in facts.packages:
        return [*fresh, shell.install(facts.system, *arguments)]
    install = shell.install(
        facts.system, "--reinstall" if facts.system.installer == "uv" else "--force-reinstall", *arguments
    )
    stale = [name for name in _TIED_TO_THE_OLD_TORCH if name in facts.packages and name not in arguments]
    return [shell.if_it_succeeds(facts.system, install, shell.uninstall(facts.system, *stale)) if stale else install]
