"""All that the rules may know about a machine. It is saved with `--json`, so fields are only ever added."""

from typing import Literal

import msgspec

from pytest_amdgpu.backends.protocol import AMD, DeviceInfo

Access = Literal["ok", "denied", "missing"]
StepStatus = Literal["pass", "mismatch", "unsupported", "error", "crash", "timeout", "not_run"]

EXTENSIONS = {"directml": "torch-directml", "opencl": "pytorch-ocl", "vulkan": "torchvulkan"}
"""The backends that are packages of their own. No two can share a process."""
IMPORT_TORCH, LIST_DEVICES, OPEN_DEVICE = "import torch", "list devices", "open device"
CORE_STAGES = ("copy", "elementwise", "reduction", "matmul")
STAGES = (*CORE_STAGES, "convolution", "batchnorm", "backward", "float16")


class System(msgspec.Struct, frozen=True):
    """The operating system, Python, shell and device files of a machine."""

    os: str
    """Linux, WSL2, WSL1, Windows or Darwin."""
    python: str
    release: str = ""
    machine: str = ""
    container: str = ""
    shell: str = ""
    installer: Literal["pip", "uv"] = "pip"
    nodes: dict[str, Access] = {}
    """Of /dev/kfd, /dev/dri (the best of AMD's render nodes) and /dev/dxg."""
    node_groups: list[int] = []
    """The groups that own the nodes to which access is denied."""
    has_rocdxg: bool = False
    """Whether the library through which ROCm reaches a GPU on WSL2 is installed."""


class Gpu(msgspec.Struct, frozen=True):
    """A GPU as the operating system lists it, whatever torch makes of it."""

    name: str
    vendor: str
    pci_id: str = ""
    target: str = ""
    """The real gfx target, which HSA_OVERRIDE_GFX_VERSION does not change."""
    integrated: bool = False
    memory_bytes: int | None = None
    driver: str = ""
    """On Linux, the kernel module. Elsewhere, the version."""
    kfd_node: int | None = None
    problem: str = ""
    """Why the operating system can't use it."""
    address: str = ""
    """On the PCI bus."""
    render_node: Literal["", "ok", "missing", "blocked", "denied"] = ""
    """`blocked` is by a container's rules, and `denied` by the file's permissions."""
    uuid: str = ""
    """Only as much of it as a visibility variable already spells out, since it is a serial number."""


class Package(msgspec.Struct, frozen=True):
    """What an installed package's metadata says."""

    version: str
    requires: dict[str, str] = {}
    """Its version specifiers for Python and for the other collected packages."""
    device_extras: bool = False
    """Whether its GPU kernels come in a separate package for each target."""
    autoloads: bool = False
    """Whether `import torch` imports it."""


class Build(msgspec.Struct, frozen=True):
    """What torch says of itself."""

    version: str
    hip: str = ""
    rocm: str = ""
    cuda: str = ""
    targets: list[str] = []

    @property
    def kind(self) -> str:
        return "ROCm" if self.hip else "CUDA" if self.cuda else "CPU"


class Step(msgspec.Struct, frozen=True):
    """The result of one stage of a probe."""

    name: str
    status: StepStatus
    detail: str = ""
    code: str = ""
    """The backend's code for the failure, if it has one."""


class Probe(msgspec.Struct):
    """What one child process did, as far as it got."""

    steps: list[Step] = []
    devices: list[DeviceInfo] = []
    chosen: int | None = None
    cudnn: dict[str, str] = {}
    """The versions that torch was `built` with and that it `loaded`."""

    @property
    def device(self) -> DeviceInfo | None:
        return next((device for device in self.devices if device.index == self.chosen), None)

    @property
    def failure(self) -> Step | None:
        """The first step that stands in the way of training in float32."""
        tolerated = ("convolution", "batchnorm", "backward")
        for step in self.steps:
            missing_op = step.status == "unsupported" and step.name in tolerated
            if step.status != "pass" and step.name != "float16" and not missing_op:
                return step
        return None

    @property
    def works(self) -> bool:
        return not self.failure and {step.name for step in self.steps} >= set(STAGES[:-1])

    @property
    def found_no_device(self) -> bool:
        return bool(self.failure and self.failure.name == LIST_DEVICES)

    def passed(self, *names: str) -> bool:
        return {step.name for step in self.steps if step.status == "pass"} >= set(names)


class HipGpu(msgspec.Struct, frozen=True):
    """A GPU as the HIP runtime lists it."""

    name: str
    address: str
    target: str


class HipAnswer(msgspec.Struct, frozen=True):
    """What a HIP library lists, with no torch."""

    whose: str
    cards: list[HipGpu] = []
    failure: Step | None = None


class Facts(msgspec.Struct, frozen=True):
    """Everything that the doctor has collected about one machine."""

    system: System
    gpus: list[Gpu] = []
    variables: dict[str, str] = {}
    packages: dict[str, Package] = {}
    torch: Build | None = None
    torch_failure: Step | None = None
    imports_without_autoload: bool = False
    opencl: Probe | None = None
    """The devices of all OpenCL platforms, which need no torch to list."""
    probes: dict[str, Probe] = {}
    """By backend."""
    hip: list[HipAnswer] = []
    """The one that torch uses comes first."""

    @property
    def amd_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.vendor == AMD]

    @property
    def best_gpu(self) -> Gpu | None:
        """AMD's discrete GPU, or else its integrated one, from the system's list or else from a runtime's."""
        listed = [device for probe in (*self.probes.values(), self.opencl) if probe for device in probe.devices]
        gpus = self.amd_gpus or [
            Gpu(device.name, AMD, target=device.arch, integrated=device.integrated)
            for device in listed
            if device.is_amd
        ]
        return min(gpus, key=lambda gpu: (gpu.integrated, bool(gpu.problem), gpu.kfd_node is None), default=None)

    @property
    def usable(self) -> list[str]:
        """The backends that compute rightly on an AMD GPU."""
        return [name for name, probe in self.probes.items() if probe.works and probe.device and probe.device.is_amd]

    @property
    def has_extension(self) -> bool:
        return any(package in self.packages for package in EXTENSIONS.values())

    @property
    def is_rocm(self) -> bool:
        return bool(self.torch and self.torch.hip)
