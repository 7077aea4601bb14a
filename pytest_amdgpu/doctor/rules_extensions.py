"""Findings about DirectML and OpenCL, and about any backend that lists no AMD device."""

from collections.abc import Iterator

from pytest_amdgpu.backends.directml import NO_ADAPTER
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base.advice import Severity
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.advice import install_fix
from pytest_amdgpu.doctor.facts import Facts
from pytest_amdgpu.doctor.findings import Finding, first_line, with_commands
from pytest_amdgpu.doctor.rules_machine import DRIVER_PAGE

_PROVIDER = "Install the pytorch_ocl wheel for your Python and torch from "
_PROVIDER += "https://github.com/artyom-beilis/pytorch_dlprim/releases."
_LINUX_DRIVERS = {
    "opencl": "Install ROCm's OpenCL runtime, or Mesa's (mesa-opencl-icd on Debian) with RUSTICL_ENABLE=radeonsi.",
    "vulkan": "Install Mesa's Vulkan driver (mesa-vulkan-drivers on Debian and Fedora).",
}
_LOADER_VARIABLES = {
    "opencl": ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "GPU_DEVICE_ORDINAL"),
    "vulkan": ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"),
    "directml": ("DML_VISIBLE_DEVICES",),
}


def directml(facts: Facts) -> Iterator[Finding]:
    """Reports why DirectML finds no device."""
    probe = facts.probes.get("directml")
    if not (probe and probe.failure and probe.found_no_device):
        return
    detail, system = probe.failure.detail, facts.system
    if probe.failure.code == NO_ADAPTER:
        message = "DirectML lists no adapter. It skips software ones, such as Microsoft's Basic Render Driver."
        yield Finding("directml-no-adapter", "error", message, driver_fix(facts, "directml"))
    elif system.os == "Linux":
        message = f"torch-directml needs Windows or WSL2, and this is plain Linux: {first_line(probe.failure)}."
        fix = with_commands("Use ROCm or Vulkan here, and remove it:", shell.uninstall(system, "torch-directml"))
        if facts.best_gpu and not facts.usable:
            fix = install_fix(facts)
        yield Finding("directml-on-linux", "error", message, fix)
    elif system.nodes.get("/dev/dxg") == "ok" and ("libd3d12" in detail or "libdxcore" in detail):
        message = f"torch-directml does not find WSL2's DirectX libraries: {first_line(probe.failure)}."
        mount = " (start the container with -v /usr/lib/wsl:/usr/lib/wsl)" if system.container else ""
        command = shell.set_variable(system, "LD_LIBRARY_PATH", "/usr/lib/wsl/lib")
        yield Finding("wsl-runtime", "error", message, with_commands(f"They are in /usr/lib/wsl/lib{mount}:", command))


def opencl(facts: Facts) -> Iterator[Finding]:
    """Reports what OpenCL lacks: its torch backend, or a driver for the AMD GPU."""
    has_provider = "pytorch-ocl" in facts.packages
    if not has_provider and (facts.usable or not {"pyopencl", "torch-opencl"} & set(facts.packages)):
        return
    # pyopencl has other uses. Beside a CPU build and no backend, it is what tutorials say to install.
    only_hope = facts.best_gpu and facts.torch and facts.torch.kind == "CPU" and not facts.has_extension
    severity: Severity = "error" if has_provider or only_hope else "info"
    if not has_provider:
        message = "torch can't use OpenCL without pytorch_ocl: no torch wheel contains it, and pyopencl adds nothing."
        fix = f"{install_fix(facts)}\nOr keep to OpenCL. {_PROVIDER}" if only_hope else _PROVIDER
        yield Finding("opencl-no-provider", severity, message, fix)
    elif "pyopencl" not in facts.packages:
        message = "pytorch_ocl can't name its devices, so pytest-amdgpu needs pyopencl for that."
        yield Finding(
            "pyopencl-missing", "error", message, with_commands("Add it:", shell.install(facts.system, "pyopencl"))
        )
    if not facts.opencl or ("opencl" in facts.probes and facts.probes["opencl"].devices):
        return
    if facts.opencl.failure:
        message = f"An OpenCL driver fails when asked for its devices: {first_line(facts.opencl.failure)}."
        yield Finding("opencl-no-platform", severity, message, driver_fix(facts, "opencl"))
    elif not facts.opencl.devices:
        yield Finding("opencl-no-platform", severity, "No OpenCL platform has a device.", driver_fix(facts, "opencl"))
    else:
        yield from foreign_devices(facts, "opencl", facts.opencl.devices, severity)


def foreign_devices(facts: Facts, backend: str, devices: list[DeviceInfo], severity: Severity) -> Iterator[Finding]:
    """Reports a backend that lists only software devices or other vendors' GPUs."""
    if not devices or any(device.is_amd for device in devices):
        return
    software = all(device.software for device in devices)
    names = ", ".join(device.name for device in devices)
    message = f"{backend} lists {'only software devices' if software else 'no AMD device, only'}: {names}."
    id = "software-device-only" if software else "no-amd-device"
    if facts.best_gpu:
        yield Finding(id, severity, message, driver_fix(facts, backend))
    else:
        yield Finding(id, "info", message, "`--amd-any-vendor` lets the suites use them.")


def driver_fix(facts: Facts, backend: str) -> str:
    """Words how to make a backend see the AMD GPU on this system."""
    if restricting := [name for name in _LOADER_VARIABLES.get(backend, ()) if name in facts.variables]:
        commands = (shell.unset_variable(facts.system, name) for name in restricting)
        return with_commands("Remove what limits the list:", *commands)
    if facts.system.os == "Linux" and backend in _LINUX_DRIVERS:
        return _LINUX_DRIVERS[backend]
    if facts.system.os == "Linux" and backend == "rocm":
        return with_commands("Read what the kernel says of the card:", "sudo dmesg | grep -i -e kfd -e amdgpu")
    return f"Install AMD's current Windows driver from {DRIVER_PAGE}."
