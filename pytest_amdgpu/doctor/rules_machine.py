"""Findings about what lies below torch: the GPU, its driver, the way to it, and variables that mislead."""

from collections.abc import Iterator

from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.advice import recommend
from pytest_amdgpu.doctor.facts import Facts
from pytest_amdgpu.doctor.findings import Finding, with_commands
from pytest_amdgpu.doctor.variables import VARIABLES
from pytest_amdgpu.doctor.visibility import settings, unset

DRIVER_PAGE = "https://www.amd.com/en/support/download/drivers.html"
_LINUX_FLAGS = "--device /dev/kfd --device /dev/dri --security-opt seccomp=unconfined --group-add video"
_WSL_FLAGS = "--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl -e LD_LIBRARY_PATH=/usr/lib/wsl/lib"


def no_gpu(facts: Facts) -> Iterator[Finding]:
    """Reports a system that lists no AMD GPU."""
    system = facts.system
    if facts.best_gpu or (system.os.startswith("WSL") and system.nodes.get("/dev/dxg") != "ok"):
        return
    others = ", ".join(dict.fromkeys(gpu.name for gpu in facts.gpus))
    message = f"The system lists no AMD GPU{f', only {others}' if others else ''}."
    fix = "If the machine has one, check that the firmware enables it, and that a virtual machine is given it. "
    fix += f"A container also needs `{_LINUX_FLAGS}`. " if system.container and system.os == "Linux" else ""
    works = "cuda" in facts.probes and facts.probes["cuda"].works
    fix += f"Without one, `--amd-backend={'cuda' if works else 'sim'}` runs the suites on "
    yield Finding("no-amd-gpu", "error", message, fix + ("this GPU." if works else "a simulated device."))


def driver(facts: Facts) -> Iterator[Finding]:
    """Reports each AMD GPU whose driver is missing or not working."""
    best = facts.best_gpu
    for gpu in (gpu for gpu in facts.amd_gpus if gpu.problem):
        if facts.system.os != "Linux":
            fix = f"In Windows, enable it in Device Manager and install AMD's driver from {DRIVER_PAGE}."
        elif gpu.driver:
            fix = "Unbind it from that driver, so that amdgpu can take it."
        else:
            fix = with_commands(
                f"Load the amdgpu module{' on the host' if facts.system.container else ''}, and read why it fails. "
                "A new card needs a new kernel and firmware:",
                "sudo modprobe amdgpu",
                "sudo dmesg | grep amdgpu",
            )
        # A spare GPU is often disabled, or kept for a virtual machine, on purpose.
        message = f"{gpu.name} ({gpu.pci_id}) can't be used: {gpu.problem}."
        yield Finding("gpu-driver-missing", "error" if gpu is best else "info", message, fix)


def wsl_device(facts: Facts) -> Iterator[Finding]:
    """Reports a WSL distribution that has no access to GPUs."""
    system = facts.system
    if system.os == "WSL1":
        fix = with_commands("In Windows, convert the distribution:", "wsl --list", "wsl --set-version NAME 2")
        yield Finding("wsl1", "error", "This is WSL 1, which has no access to GPUs.", fix)
    elif system.os == "WSL2" and system.nodes.get("/dev/dxg") != "ok" and not facts.usable:
        state = "may not be opened" if system.nodes.get("/dev/dxg") == "denied" else "is missing"
        message = f"/dev/dxg, WSL2's way to the GPU, {state}"
        if system.container:
            fix = with_commands("Start the container with:", _WSL_FLAGS)
            yield Finding("container-no-devices", "error", f"{message} in this {system.container} container.", fix)
        else:
            fix = with_commands(f"In Windows, install AMD's driver from {DRIVER_PAGE}, then:", "wsl --update")
            yield Finding("wsl-no-gpu", "error", f"{message}.", fix)


def linux_devices(facts: Facts) -> Iterator[Finding]:
    """Reports device files of the GPU that are missing, or that this user may not open."""
    system, gpu, best = facts.system, facts.best_gpu, recommend(facts)
    if system.os != "Linux" or not facts.amd_gpus or not gpu or gpu.problem:
        return
    if "rocm" in facts.usable or (facts.usable and not facts.is_rocm):
        return
    needs_kfd = facts.is_rocm or facts.hip or (best and best.backend == "rocm" and not facts.has_extension)
    nodes = ("/dev/kfd", "/dev/dri") if needs_kfd else ("/dev/dri",)
    states = dict(system.nodes)
    if needs_kfd and any(card.render_node == "denied" for card in facts.gpus):
        states["/dev/dri"] = "denied"  # ROCm gives up on all GPUs
    elif facts.gpus and all(card.render_node in ("blocked", "missing") for card in facts.amd_gpus) and system.container:
        states["/dev/dri"] = "missing"
    missing, denied = (
        " and ".join(node.replace("dri", "dri/renderD*") for node in nodes if states.get(node) == state)
        for state in ("missing", "denied")
    )
    if missing and system.container:
        message = f"The host has {gpu.name}, but this {system.container} container was not given {missing}."
        fix = with_commands("Start the container with:", _LINUX_FLAGS)
        if system.container in ("Kubernetes", "Apptainer", "LXC"):
            fix = f"Give the container /dev/kfd and /dev/dri, through {system.container}'s own GPU settings."
        yield Finding("container-no-devices", "error", message, fix)
    elif missing:
        message = f"amdgpu drives {gpu.name}, but there is no {missing}."
        fix = with_commands("Read why the kernel did not make it:", "sudo dmesg | grep -i -e kfd -e amdgpu")
        yield Finding("kfd-missing", "error", message, fix)
    elif denied:
        yield Finding("kfd-no-access", "error", f"This user may not read and write {denied}.", _access_fix(facts))


def _access_fix(facts: Facts) -> str:
    if not facts.system.container:
        return with_commands("Join the owning groups, then log in again:", "sudo usermod -a -G render,video $LOGNAME")
    # The image's groups of the same names may have other numbers than the host's.
    flags = " ".join(f"--group-add {group}" for group in facts.system.node_groups) or "--group-add video"
    flags = "--group-add keep-groups" if facts.system.container == "Podman" else flags
    selinux = with_commands("On a host with SELinux, also:", "sudo setsebool container_use_devices=1")
    return f"{with_commands('Start the container with:', flags)}\n{selinux}"


_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set wins
_TF32 = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


def invented(facts: Facts) -> Iterator[Finding]:
    """Reports DirectML variables that nothing reads, or whose value is written wrongly."""
    if names := [name for name in VARIABLES.invented if name in facts.variables]:
        message = f"No DirectML package reads {' or '.join(names)}, whatever tutorials say."
        yield Finding(
            "invented-setting", "warning", message, unset(facts, f"Remove {'them' if names[1:] else 'it'}:", *names)
        )
    value = facts.variables.get("DML_VISIBLE_DEVICES", "")
    if value and not value.endswith(",") and "torch-directml" in facts.packages:
        message = f"torch-directml drops the last item of DML_VISIBLE_DEVICES={value}."
        fix = unset(facts, "Choose with `torch_directml.device(index)`, and remove it:", "DML_VISIBLE_DEVICES")
        if value.replace(",", "").isdecimal():
            command = shell.set_variable(facts.system, "DML_VISIBLE_DEVICES", f"{value},")
            fix = with_commands("End it with a comma:", command)
        yield Finding("dml-visible-devices", "warning", message, fix)


def leftovers(facts: Facts) -> Iterator[Finding]:
    """Those that ROCm ignores, such as CUDA_HOME, are left alone."""
    if not facts.is_rocm:
        return
    variables = facts.variables
    allocator = [name for name in _ALLOCATOR if name in variables]
    if allocator[:1] == [_ALLOCATOR[0]]:
        fix = unset(facts, "Remove it:", allocator[0])
        if len({variables[name] for name in allocator}) > 1:
            message = f"{settings(facts, allocator[0])} wins over {settings(facts, *allocator[1:])}, on ROCm too."
            yield Finding("leftover-cuda-variable", "warning", message, fix)
        elif "expandable_segments:True" in variables[allocator[0]].replace(" ", ""):
            message = f"{settings(facts, allocator[0])} applies to ROCm too, where it has caused a hang."
            yield Finding("leftover-cuda-variable", "warning", message, fix)
    if variables.get(_TF32) == "1" and any(gpu.target.startswith(("gfx94", "gfx95")) for gpu in facts.amd_gpus):
        message = (
            f"{_TF32}=1 turns TF32 on here too, and this card truncates where NVIDIA's round, so errors are larger."
        )
        yield Finding("leftover-cuda-variable", "warning", message, unset(facts, "Remove it:", _TF32))
    if names := [name for name in ("HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL") if variables.get(name, "0") != "0"]:
        message = f"{settings(facts, *names)} makes the host wait for every kernel, which is meant for debugging."
        yield Finding("debug-variable", "info", message, unset(facts, "Before you measure speed:", *names))
