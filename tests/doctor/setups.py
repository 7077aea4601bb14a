"""Broken and healthy set-ups. Their cards, containers and device nodes go through the real collectors."""

# ruff: noqa: E501
from dataclasses import dataclass, field

import machines as m
from machines import device, probe
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.doctor import listings, sysfs, system
from pytest_amdgpu.doctor.facts import IMPORT_TORCH, LIST_DEVICES, Build, Facts, Package, Probe, Step, System


@dataclass
class Setup:
    os: str
    cards: list
    torch: Build | None
    probes: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    packages: dict = field(default_factory=dict)
    tree: dict = field(default_factory=dict)
    controller: dict = field(default_factory=dict)
    system: dict = field(default_factory=dict)
    nvidia_smi: str = ""
    other: dict = field(default_factory=dict)

    def facts(self, root):
        if self.os == "Windows":
            described = System("Windows", "3.12.7", "10.0.26100", "AMD64", shell="powershell")
        else:
            wsl = {"kernel": "5.15.167.4-microsoft-standard-WSL2", "nodes": ["dxg"]} if self.os == "WSL2" else {}
            m.linux_tree(root, [] if wsl else self.cards, **{"docker": self.os == "Docker", **wsl, **self.tree})
            described = replace(system.describe_system(root, {}), python="3.12.3", shell="bash", installer="pip")
        if self.os in ("Windows", "WSL2"):
            gpus = listings.parse_video_controllers(m.video_controllers(self.cards, **self.controller))
        else:
            gpus = sysfs.linux_gpus(root)
        packages = ({"torch": Package(self.torch.version)} if self.torch else {}) | self.packages
        return Facts(
            replace(described, **self.system),
            gpus + listings.parse_nvidia_smi(self.nvidia_smi),
            system.relevant_variables(self.variables),
            packages,
            self.torch,
            probes=self.probes,
            **self.other,
        )


def rocm(*devices, **failure):
    return {"rocm": probe(*devices, **failure)}


def sees_nothing(backend="rocm", detail="torch 2.5.1 sees no GPU", code=""):
    return {backend: probe(fails=LIST_DEVICES, detail=detail, code=code)}


NO_ADAPTER = sees_nothing("directml", "DirectML lists no adapter", "no_adapter")


def first_kernel_fails(*devices, text="RuntimeError: HIP error: invalid device function", **more):
    return rocm(*devices, fails="elementwise", detail=text, **more)


def override(value):
    return {"HSA_OVERRIDE_GFX_VERSION": value}


def import_fails(detail, **more):
    return {"torch_failure": Step(IMPORT_TORCH, "error", detail), **more}


DIRECTML = {"torch-directml": Package("0.2.5.dev240914", {"torch": "==2.4.1", "torchvision": "==0.19.1"})}
OCL = {"pytorch-ocl": Package("0.2.0"), "pyopencl": Package("2025.1")}
VULKAN = {"torchvulkan": Package("0.2.1", {"torch": ">=2.10"})}
NO_D3D12 = "OSError: libd3d12.so: cannot open shared object file: No such file or directory"
ACCESS_VIOLATION = "the process died with 0xC0000005 (STATUS_ACCESS_VIOLATION)"
DENIED = {"nodes": {"/dev/kfd": "denied", "/dev/dri": "denied"}, "node_groups": [992]}
LAVAPIPE = DeviceInfo(0, "llvmpipe (LLVM 19.1.7, 256 bits)", "software", "vendor 0x10005", software=True)
RTX = DeviceInfo(0, "NVIDIA GeForce RTX 3090", "other-hardware", "NVIDIA", arch="sm_86")
GTX = DeviceInfo(0, "NVIDIA GeForce GTX 1080", "other-hardware", "NVIDIA", arch="sm_61")
AMD_RADEON = {"directml": probe(device(m.RX_6750_XT, arch=""))}
NOT_LAUNCHED = {"rocm": Probe([Step(IMPORT_TORCH, "pass"), Step(LIST_DEVICES, "pass")], [device(m.RX_6600)], 0)}


def device_packs(*targets):
    packs = {f"amd-torch-device-{target}": Package("2.14.0") for target in targets}
    return {"torch": Package(m.MULTI_ARCH.version, device_extras=True), **packs}


# fmt: off
# The name, the first finding, words of its fix, and the set-up.
BROKEN = [
    ("RX 6600, a wheel without gfx1032", "gfx-target-missing", '"torch[device-gfx1032]"',
     Setup("Linux", [m.RX_6600], m.ROCM_62, first_kernel_fails(device(m.RX_6600)))),
    ("RX 6750 XT, abort inside is_available", "gfx-target-missing", "device-gfx1031",
     Setup("Docker", [m.RX_6750_XT], m.ROCM_62, rocm(fails=LIST_DEVICES, status="crash", detail="SIGABRT"))),
    ("RX 5700, a wheel without gfx1010", "gfx-target-missing", "device-gfx1010",
     Setup("Linux", [m.RX_5700], m.ROCM_63, first_kernel_fails(device(m.RX_5700)))),
    ("RX 580, a silent segfault", "gfx-target-missing", "install torchvulkan",
     Setup("Linux", [m.RX_580], m.ROCM_62, first_kernel_fails(device(m.RX_580), text="SIGSEGV", status="crash"))),
    ("RX 6750 XT, another card's device package", "gfx-target-missing", "device-gfx1031",
     Setup("Windows", [m.RX_6750_XT], m.MULTI_ARCH, packages=device_packs("gfx1100", "gfx110x"),
           probes=first_kernel_fails(device(m.RX_6750_XT), text="CUDA error: device kernel image is invalid"))),
    ("RX 6600, no device package at all", "gfx-target-missing", "device-gfx1032",
     Setup("Linux", [m.RX_6600], m.MULTI_ARCH, first_kernel_fails(device(m.RX_6600)), packages=device_packs())),
    ("RX 6750 XT, the tutorial's override on Windows", "gfx-target-missing", "device-gfx1031",
     Setup("Windows", [m.RX_6750_XT], m.ROCM_72, first_kernel_fails(device(m.RX_6750_XT)), override("10.3.0"))),
    ("Vega 8, posing as a gfx900 that the wheel dropped", "gfx-target-missing", "torchvulkan",
     Setup("Linux", [m.VEGA_8_CEZANNE], m.ROCM_72, first_kernel_fails(device(m.VEGA_8_CEZANNE, arch="gfx900")),
           override("9.0.0"))),
    ("Vega 8, gfx902 posing as gfx900", "override-risky", "unset HSA_OVERRIDE_GFX_VERSION",
     Setup("Linux", [m.VEGA_8_PICASSO], m.ROCM_62, variables=override("9.0.0"), probes=first_kernel_fails(
         device(m.VEGA_8_PICASSO, arch="gfx900"), text="HIP error: shared object initialization failed"))),
    ("RX 5700 posing as gfx1030", "override-harmful", "device-gfx1010",
     Setup("Linux", [m.RX_5700], m.ROCM_62, NOT_LAUNCHED, override("10.3.0"))),
    ("MI210, a leftover override", "override-harmful", "unset HSA_OVERRIDE_GFX_VERSION",
     Setup("Docker", [m.MI210], m.ROCM_DOCKER, NOT_LAUNCHED, override("10.3.0"))),
    ("MI300X, a leftover override", "override-harmful", "unset HSA_OVERRIDE_GFX_VERSION",
     Setup("Linux", [m.MI300X] * 8, m.ROCM_63, NOT_LAUNCHED, override("11.0.0"))),
    ("RX 9070 posing as its sibling", "override-harmful", "set -e HSA_OVERRIDE_GFX_VERSION",
     Setup("Linux", [m.RX_9070], m.ROCM_63, NOT_LAUNCHED, override("12.0.0"), system={"shell": "fish"})),
    ("RX 6600, a target's name as the override", "override-malformed", "export HSA_OVERRIDE_GFX_VERSION=10.3.0",
     Setup("Linux", [m.RX_6600], m.ROCM_62, sees_nothing(), override("gfx1030"))),
    ("RX 7900 XT, an empty override", "override-malformed", "unset HSA_OVERRIDE_GFX_VERSION",
     Setup("Docker", [m.RX_7900_XT], m.ROCM_62, sees_nothing(), override(""))),
    ("RX 7900 XT behind an iGPU, first kernel", "igpu-in-the-way", '$env:HIP_VISIBLE_DEVICES = "1"',
     Setup("Windows", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_72, first_kernel_fails(
         device(m.RAPHAEL), device(m.RX_7900_XT, 1), chosen=1, text="HIP error: device kernel image is invalid"))),
    ("RX 7900 XT behind an iGPU, crash in is_available", "igpu-in-the-way", 'set "HIP_VISIBLE_DEVICES=1"',
     Setup("Windows", [m.RAPHAEL, m.RX_7900_XT], m.ROCM_72, system={"shell": "cmd"},
           probes=rocm(fails=LIST_DEVICES, status="crash", detail=ACCESS_VIOLATION))),
    ("RX 7900 XT before an iGPU, rocBLAS aborts", "igpu-in-the-way", "export HIP_VISIBLE_DEVICES=0",
     Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_62, rocm(
         device(m.RX_7900_XT), device(m.RAPHAEL, 1), fails="matmul", status="crash",
         detail="SIGABRT\nrocBLAS error: Cannot read /x/TensileLibrary.dat: Illegal seek for GPU arch : gfx1036"))),
    ("RX 7900 XT hidden, its iGPU chosen", "igpu-selected", "unset HIP_VISIBLE_DEVICES",
     Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_62, first_kernel_fails(device(m.RAPHAEL)),
           {"HIP_VISIBLE_DEVICES": "1"})),
    ("MI300X, both variables set to 1", "visibility-conflict", "unset HIP_VISIBLE_DEVICES",
     Setup("Linux", [m.MI300X] * 2, m.ROCM_63, sees_nothing(), {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"})),
    ("MI300X, more HIP devices than ROCR devices", "visibility-conflict", "unset HIP_VISIBLE_DEVICES",
     Setup("Docker", [m.MI300X] * 4, m.ROCM_DOCKER, variables={"ROCR_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0,1"},
           probes=sees_nothing(detail="RuntimeError: HIP_VISIBLE_DEVICES contains more devices than ROCR_VISIBLE_DEVICES"))),
    ("RX 7900 XT, CUDA_VISIBLE_DEVICES from an older card", "leftover-cuda-variable", "unset CUDA_VISIBLE_DEVICES",
     Setup("Linux", [m.RX_7900_XT], m.ROCM_62, sees_nothing(), {"CUDA_VISIBLE_DEVICES": "1"})),
    ("RX 7900 XT, an empty ROCR_VISIBLE_DEVICES", "gpu-hidden", "unset ROCR_VISIBLE_DEVICES",
     Setup("Linux", [m.RX_7900_XT], m.ROCM_62, sees_nothing(), {"ROCR_VISIBLE_DEVICES": ""})),
    ("RX 6600, not in the render group", "kfd-no-access", "usermod -a -G render,video",
     Setup("Linux", [m.RX_6600], m.ROCM_62, sees_nothing(), override("10.3.0"), system=DENIED)),
    ("MI300X, a container's user outside the group", "kfd-no-access", "--group-add 992",
     Setup("Docker", [m.MI300X], m.ROCM_DOCKER, sees_nothing(), system=DENIED)),
    ("MI300X, a container without devices", "container-no-devices", "--device /dev/kfd --device /dev/dri",
     Setup("Docker", [m.MI300X] * 8, m.ROCM_DOCKER, sees_nothing(), tree={"nodes": []})),
    ("RX 7900 XT, the tutorial's container with only /dev/dri", "container-no-devices", "--device /dev/kfd",
     Setup("Docker", [m.RX_7900_XT], m.ROCM_62, sees_nothing(), tree={"nodes": ["dri"]})),
    ("RX 7900 XT, Docker Desktop without /dev/dxg", "container-no-devices", "--device /dev/dxg",
     Setup("WSL2", [], m.ROCM_72, sees_nothing(), tree={"nodes": [], "docker": True})),
    ("RX 6600, a kernel without KFD", "kfd-missing", "dmesg",
     Setup("Linux", [m.RX_6600], m.ROCM_62, sees_nothing(), tree={"nodes": ["dri"]})),
    ("MI300X, amdgpu not loaded", "gpu-driver-missing", "modprobe amdgpu",
     Setup("Linux", [m.MI300X], m.ROCM_63, sees_nothing(), tree={"driver": "", "nodes": []})),
    ("RX 7900 XT, the wheel's own HSA runtime on WSL2", "wsl-runtime", "libhsa-runtime64.so",
     Setup("WSL2", [m.RX_7900_XT], m.ROCM_62, sees_nothing())),
    ("RX 7900 XT, no librocdxg", "wsl-runtime", "ROCm/librocdxg",
     Setup("WSL2", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_72, sees_nothing())),
    ("RX 7900 XT, DXG detection off", "wsl-runtime", "export HSA_ENABLE_DXG_DETECTION=1",
     Setup("WSL2", [m.RX_7900_XT], m.ROCM_72, sees_nothing(), system={"has_rocdxg": True})),
    ("RX 6600, ROCm on WSL2", "wsl-runtime", "install torch-directml",
     Setup("WSL2", [m.RX_6600], m.ROCM_62, sees_nothing(), override("10.3.0"))),
    ("RX 6600, WSL 1", "wsl1", "--set-version",
     Setup("WSL2", [m.RX_6600], m.CUDA_121, sees_nothing("directml", NO_D3D12), packages=DIRECTML,
           tree={"kernel": "4.4.0-19041-Microsoft", "nodes": []})),
    ("RX 5700, WSL2 without /dev/dxg", "wsl-no-gpu", "wsl --update",
     Setup("WSL2", [m.RX_5700], m.CUDA_121, sees_nothing("directml", NO_D3D12), packages=DIRECTML, tree={"nodes": []})),
    ("RX 7900 XT, PyPI's CUDA wheel", "torch-wrong-build", "install --force-reinstall",
     Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], m.CUDA_13, sees_nothing("cuda"))),
    ("RX 6750 XT, the CPU wheel", "torch-wrong-build", "device-gfx1031", Setup("Windows", [m.RX_6750_XT], m.CPU)),
    ("RX 6600, no torch", "torch-missing", "install torch-directml", Setup("WSL2", [m.RX_6600], None)),
    ("RX 5700, torch uninstalled as the tutorial says", "torch-missing", "install torch-directml",
     Setup("Windows", [m.RX_5700], None, packages=DIRECTML)),
    ("Vega 8, Python 3.13", "python-too-new-for-directml", "py -3.12 -m venv",
     Setup("Windows", [m.VEGA_8_PICASSO], Build("2.7.1+cpu"), system={"python": "3.13.2"})),
    ("RX 5700, the withdrawn fork", "pytorch-directml-obsolete", "venv",
     Setup("Windows", [m.RX_5700], Build("1.8.0a0"), packages={"pytorch-directml": Package("1.8.0a0.dev220506")})),
    ("RX 6750 XT, torch upgraded under torch-directml", "directml-version-mismatch", "install torch-directml",
     Setup("Windows", [m.RX_6750_XT], Build("2.7.1+cpu"), packages=DIRECTML, probes=sees_nothing(
         "directml", "ImportError: DLL load failed while importing torch_directml_native"))),
    ("RX 6600, torch-directml on plain Linux", "directml-on-linux", "device-gfx1032",
     Setup("Linux", [m.RX_6600], m.CUDA_121, sees_nothing("directml", NO_D3D12), packages=DIRECTML)),
    ("RX 6600, only the basic display driver", "gpu-driver-missing", "amd.com",
     Setup("Windows", [m.RX_6600], m.CPU, NO_ADAPTER, packages=DIRECTML,
           controller={"Name": "Microsoft Basic Display Adapter"})),
    ("Vega 8, DirectML lists no adapter", "directml-no-adapter", "amd.com",
     Setup("WSL2", [m.VEGA_8_CEZANNE], m.CUDA_121, NO_ADAPTER,
           packages=DIRECTML)),
    ("Vega 8, the tutorial's CPU wheel and pyopencl", "opencl-no-provider", "pytorch_dlprim",
     Setup("Linux", [m.VEGA_8_CEZANNE], Build("2.3.0+cpu"), packages={"pyopencl": Package("2024.1")},
           other={"opencl": Probe(devices=[device(m.VEGA_8_CEZANNE)])})),
    ("RX 5700, pytorch_ocl without a driver", "opencl-no-platform", "mesa-opencl-icd",
     Setup("Linux", [m.RX_5700], m.CPU, sees_nothing("opencl", "PLATFORM_NOT_FOUND_KHR"), packages=OCL,
           other={"opencl": Probe()})),
    ("RX 580, Vulkan has only lavapipe", "software-device-only", "mesa-vulkan-drivers",
     Setup("Linux", [m.RX_580], m.CUDA_13, {"vulkan": probe(LAVAPIPE)}, packages=VULKAN)),
    ("RX 6600, torch-opencl breaks the import", "backend-breaks-import", "uninstall -y torch-opencl",
     Setup("Linux", [m.RX_6600], m.CUDA_13, packages={"torch-opencl": Package("0.1.0.dev23", autoloads=True)},
           other=import_fails("RuntimeError: Failed to load the backend extension: torch_opencl.",
                              imports_without_autoload=True))),
    ("MI300X, amdsmi from PyPI", "amdsmi-without-library", "uninstall -y amdsmi",
     Setup("Docker", [m.MI300X], None, packages={"torch": Package("2.4.1+rocm6.0"), "amdsmi": Package("7.0.2")},
           other=import_fails("KeyError: 'libamd_smi.so'"))),
    ("RX 7900 XT in a slot without atomics", "pcie-atomics", "slot",
     Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_62, first_kernel_fails(device(m.RX_7900_XT), device(m.RAPHAEL, 1),
           text="RuntimeError: HIP error: the operation cannot be performed in the present state"))),
    ("RX 7900 XT, MIOpen can't compile", "miopen-compile", "cudnn.enabled",
     Setup("Windows", [m.RX_7900_XT], m.ROCM_72,
           rocm(device(m.RX_7900_XT), fails="batchnorm", detail="RuntimeError: miopenStatusUnknownError"))),
    ("RX 6600, a wrong sum under the override", "wrong-results", "pytest-amdgpu run",
     Setup("Linux", [m.RX_6600], m.ROCM_62, variables=override("10.3.0"),
           probes=rocm(device(m.RX_6600, arch="gfx1030"), fails="reduction", status="mismatch"))),
    ("NVIDIA, a driver for CUDA 12", "cuda-driver-too-old", "whl/cu126",
     Setup("Linux", [], m.CUDA_13, sees_nothing("cuda"), nvidia_smi="NVIDIA GeForce RTX 3090, 550.120, 24576\n")),
    ("NVIDIA, a card that the wheel dropped", "cuda-target-missing", "older",
     Setup("Linux", [], m.CUDA_13, nvidia_smi="NVIDIA GeForce GTX 1080, 580.95.05, 8192\n", probes={"cuda": probe(
         GTX, fails="elementwise", detail="CUDA error: no kernel image is available for execution on the device")})),
    ("NVIDIA, a toolkit's cuDNN comes first", "cudnn-mismatch", "Take /usr/local/cuda/lib64 out",
     Setup("Linux", [], m.CUDA_13, variables={"LD_LIBRARY_PATH": "/opt/lib:/usr/local/cuda/lib64"},
           nvidia_smi="NVIDIA GeForce RTX 3090, 580.95.05, 24576\n", probes={"cuda": replace(
               probe(RTX, fails="convolution"), cudnn={"built": "9.24.0", "loaded": "9.1.0"})})),
    ("NVIDIA, another CUDA runtime than torch pins", "cuda-runtime-mismatch", "nvidia-cuda-runtime-cu12==12.1.105",
     Setup("Linux", [], m.CUDA_121, {"cuda": probe(RTX, fails="matmul")}, nvidia_smi="NVIDIA L4, 550.120, 23034\n",
           packages={"torch": Package("2.4.1", {"nvidia-cuda-runtime-cu12": "==12.1.105"}),
                     "nvidia-cuda-runtime-cu12": Package("12.9.79")})),
]

# These work, and deserve one warning.
FLAWED = [
    ("override-on-windows", Setup("Windows", [m.RX_6750_XT], m.CPU, AMD_RADEON, override("10.3.0"), DIRECTML)),
    ("invented-setting", Setup("Windows", [m.RX_6750_XT], m.CPU, AMD_RADEON, {"DML_GRAPH_COMPILER": "1"}, DIRECTML)),
    ("dml-visible-devices", Setup("WSL2", [m.RX_6750_XT], m.CPU, AMD_RADEON, {"DML_VISIBLE_DEVICES": "1"}, DIRECTML)),
    ("override-needless", Setup("Linux", [m.RX_7900_XT], m.ROCM_62, rocm(device(m.RX_7900_XT)), override("11.0.0"))),
    ("override-needless", Setup("Linux", [m.RX_7600], m.ROCM_63, rocm(device(m.RX_7900_XT)), override("11.0.0"))),
    ("override-risky", Setup("Linux", [m.RX_7600], m.ROCM_62, rocm(device(m.RX_7900_XT)), override("11.0.0"))),
    ("igpu-in-the-way", Setup("Windows", [m.RAPHAEL, m.RX_7900_XT], m.ROCM_72,
                              rocm(device(m.RAPHAEL), device(m.RX_7900_XT, 1), chosen=1))),
    ("leftover-cuda-variable", Setup("Linux", [m.MI300X], m.ROCM_63, rocm(device(m.MI300X)),
                                     {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"})),
    ("leftover-cuda-variable", Setup("Linux", [m.RX_7900_XT], m.ROCM_63, rocm(device(m.RX_7900_XT)),
                                     {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})),
    ("package-mismatch", Setup("Linux", [m.MI300X], m.ROCM_63, rocm(device(m.MI300X)),
                               packages={"torchvision": Package("0.20.1+rocm6.2")})),
    ("package-mismatch", Setup("Linux", [m.MI300X], m.ROCM_63, rocm(device(m.MI300X)),
                               packages={"torchvision": Package("0.22.1+cu126", {"torch": "==2.7.1"})})),
    ("package-not-for-rocm", Setup("Linux", [m.MI300X], m.ROCM_63, rocm(device(m.MI300X)),
                                   packages={"tensorrt": Package("10.9.0")})),
    ("float16-fails", Setup("Linux", [m.MI300X], m.ROCM_63, rocm(device(m.MI300X), fails="float16", status="mismatch"))),
]

HEALTHY = {
    "RX 6600 with the usual override":
        Setup("Linux", [m.RX_6600], m.ROCM_62, rocm(device(m.RX_6600, arch="gfx1030")), override("10.3.0"),
              {"torchvision": Package("0.20.1+rocm6.2", {"torch": "==2.5.1"})}),
    "RX 6750 XT on DirectML":
        Setup("Windows", [m.RX_6750_XT], m.CPU, AMD_RADEON, {"CUDA_PATH": r"C:\CUDA", "CUDA_VISIBLE_DEVICES": "1"},
              {**DIRECTML, "torchvision": Package("0.19.1+cpu"), "pyopencl": Package("2025.1")}),
    "RX 5700 with its device package":
        Setup("Windows", [m.RX_5700], m.MULTI_ARCH, rocm(device(m.RX_5700)), packages=device_packs("gfx1010")),
    "RX 7900 XT before an iGPU":
        Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_62, rocm(device(m.RX_7900_XT), device(m.RAPHAEL, 1))),
    "RX 7900 XT with its iGPU hidden":
        Setup("Windows", [m.RAPHAEL, m.RX_7900_XT], m.ROCM_72, rocm(device(m.RX_7900_XT)), {"HIP_VISIBLE_DEVICES": "1"}),
    "RX 7900 XT on WSL2":
        Setup("WSL2", [m.RX_7900_XT, m.RAPHAEL], m.ROCM_72, rocm(device(m.RX_7900_XT)), {"HSA_ENABLE_DXG_DETECTION": "1"}),
    "Vega 8 on DirectML in WSL2, where torch is a CUDA build":
        Setup("WSL2", [m.VEGA_8_CEZANNE], m.CUDA_121, {"directml": probe(device(m.VEGA_8_CEZANNE))}, packages=DIRECTML),
    "Vega 8 on OpenCL, which has no float16":
        Setup("Linux", [m.VEGA_8_PICASSO], m.CPU, {"opencl": probe(device(m.VEGA_8_PICASSO), fails="float16")}, packages=OCL),
    "RX 580 on Vulkan, in a container with only /dev/dri":
        Setup("Docker", [m.RX_580], m.CUDA_13, {"vulkan": probe(device(m.RX_580))}, packages=VULKAN, tree={"nodes": ["dri"]}),
    "MI300X in AMD's image, masked by a scheduler":
        Setup("Docker", [m.MI300X] * 8, m.ROCM_DOCKER, rocm(device(m.MI300X), device(m.MI300X, 1)),
              {"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}),
    "a distribution's build":
        Setup("Linux", [m.RX_9070], Build("2.8.0a0", "6.4.43484", targets=["gfx12-generic"]), rocm(device(m.RX_9070)),
              packages={"torchvision": Package("0.23.0a0", {"torch": ">=2.8.0"})}),
    "a card, a torch and a Python newer than the tables":
        Setup("Linux", [m.FUTURE], Build("3.1.0+rocm11.0", "11.0.1", targets=["gfx1300"]), rocm(device(m.FUTURE)),
              packages={"torchvision": Package("0.29.2", {"torch": ">=2.14.0"})}, system={"python": "3.18.0"}),
}
# fmt: on
