"""What an adapter must tell us. The defaults suit any backend that follows torch's conventions."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from pytest_amdgpu.backends import kfd
from pytest_amdgpu.results.document import Evidence

if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.backends.rocm_targets import RocmTarget

ErrorKind = Literal["unsupported", "out_of_memory", "device_lost", "error"]

AMD = "AMD"
PCI_VENDORS = {0x1002: AMD, 0x1022: AMD, 0x10DE: "NVIDIA", 0x8086: "Intel", 0x1414: "Microsoft"}

_ERROR_TEXTS: dict[ErrorKind, str] = {
    "device_lost": r"device[ _](was |is |has been )?(lost|removed)",
    "out_of_memory": r"out of (\w+ )?memory|can't allocate memory|OUT_OF_\w*MEMORY"
    r"|(BLAS|BLASLT|SOLVER|SPARSE|FFT|DNN|RAND)_(STATUS_)?ALLOC(ATION)?_FAILED|miopenStatusAllocFailed"
    r"|rocblas_status_memory_error",
    "error": r"INTERNAL ASSERT|DistBackendError|[NR]CCL error",  # whatever else they say
    "unsupported": r"^NotImplementedError|not (yet |currently )?(implemented|supported)|(isn't|aren't) supported"
    r"|unsupported|unimplemented|(does not|doesn't|do not) (yet |currently )?support|only support(s|ed)?\b"
    r"|No available kernel|(STATUS|FFT)_(\w+_)?NOT_(SUPPORTED|IMPLEMENTED)|miopenStatusNotImplemented",
}
_INSTINCTS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx125")
FALLBACK_TEXT = (
    r"fall(s|ing)? ?back\b.*\bCPU|CPU fallback|runs? on the CPU|fallback detected"
    r"|is not currently supported on the \w+ backend"
)
_FALLBACK = re.compile(FALLBACK_TEXT, re.IGNORECASE)
_OP_NAME = re.compile(r"\b(?:aten|torchvision)::[\w.]*\w")


@dataclass(frozen=True)
class DeviceInfo:
    """One device, as its backend describes it. What the backend can't tell is left empty."""

    index: int
    name: str
    evidence: Evidence = "unknown"
    vendor: str = ""
    software: bool = False
    integrated: bool = False
    arch: str = ""
    driver: str = ""
    memory_bytes: int | None = None
    versions: dict[str, str] = field(default_factory=dict)
    imitates: str = ""
    """For a prediction, the backend that it is about."""
    profile: str = ""
    real_arch: str = ""
    """The GPU's own target, where the runtime can be made to take it for another."""
    settings: dict[str, str] = field(default_factory=dict)
    """The variables and flags that choose kernels."""
    bus: str = ""
    """The start of its PCI address, such as 0000:03."""
    computes_nothing: bool = False
    """It accepts or refuses each call as a real device would, but leaves the results unwritten."""

    @property
    def is_amd(self) -> bool:
        return self.vendor == AMD and not self.software

    @property
    def is_rocm_radeon(self) -> bool:
        """Whether ROCm drives it as a graphics GPU, which has few hardware queues, and a watchdog for long kernels."""
        arch = self.real_arch or self.arch
        return arch.startswith("gfx") and not arch.startswith(_INSTINCTS)


def evidence_for(vendor: str, software: bool) -> Evidence:
    """Says what a device's results are evidence of: AMD hardware, other hardware, or software."""
    if software or kfd.is_pretended():
        return "software"
    if not vendor:
        return "unknown"
    return "amd-hardware" if vendor == AMD else "other-hardware"


class Backend(ABC):
    """One way of reaching a device. Creating an adapter imports nothing; `describe` is the first to."""

    amd_only = False
    """Whether other vendors' and software devices are refused without --amd-any-vendor."""
    packages: tuple[tuple[str, str], ...] = ()
    """The modules that it needs, each with the way to get it."""
    error_texts: Mapping[ErrorKind, str] = MappingProxyType({})
    """Patterns for this backend's own wording, tried before the common ones."""
    functions_take_device = False
    predicts = False
    """Whether it only imitates another device."""
    target: RocmTarget | None = None
    """The ROCm card that it imitates, whose identity the mapping of `cuda` shows."""
    deliberate_abort = ""
    """A pattern for the last words of a backend that ends the process on purpose, which need confirming only once."""
    onnx_providers: Mapping[str, str] = MappingProxyType({})
    """ONNX Runtime's execution providers for this backend, the best first, each with the package that has it."""
    runs_triton = False
    graph_module = ""
    """The module that captures graphs, with the names that `torch.cuda` has for that."""
    device: torch.device

    @abstractmethod
    def describe(self) -> list[DeviceInfo]:
        """Lists the devices. Raises SetupError, with the cause and the fix, if there are none."""

    @abstractmethod
    def open(self, index: int) -> torch.device:
        """Makes one of the described devices ready for use."""

    @property
    def modules(self) -> list[str]:
        """Those that the backend's own code is in."""
        return [module for module, _ in self.packages]

    def source(self) -> tuple[list[str], str]:
        """For reproduction scripts: the lines that load the backend, and an expression for the open device."""
        return [f"import {module}" for module in self.modules], f'torch.device("{self.device}")'

    def compiler(self) -> str:
        """The backend to give `torch.compile`, or "" if none makes code for this device."""
        # Another package gives Inductor a code generator through its device's module.
        has_generator = self.device.type in ("cpu", "cuda", "xpu", "mps") or self._module_function("Scheduling")
        return "inductor" if has_generator else ""

    def block(self, error: Exception, what: str, workaround: str) -> None:
        """The user's code has asked for `what`, which the device lacks. A prediction may note that and carry on."""
        raise error

    def surround(self, patches: ExitStack) -> None:  # noqa: B027 (only a prediction has any)
        """Stands in for the software around the device, for as long as `cuda` is mapped."""

    def note_identity_read(self, topic: Literal["version", "capability"]) -> None:  # noqa: B027 (likewise)
        """The user's code has asked for `torch.version.cuda`, or for the GPU's compute capability."""

    def distributed_libraries(self) -> tuple[str, ...]:
        """The backends of torch.distributed that take this device's tensors, the best first."""
        return ("gloo",) if self.device.type == "cpu" else ()

    def synchronize(self) -> None:
        """Waits for queued work."""
        import torch

        if self._module_function("synchronize"):
            self._call("synchronize")
        else:
            torch.zeros(1).to(self.device).cpu()

    def memory_allocated(self) -> int | None:
        """The bytes that live tensors hold, or None if that can't be measured."""
        return self._count("memory_allocated")

    def memory_reserved(self) -> int | None:
        """The bytes that the backend's allocator holds, in use or cached."""
        return self._count("memory_reserved")

    def memory_free(self) -> int | None:
        """What this process and all others have left of the device's memory."""
        free_and_total = self._call("mem_get_info")
        return int(free_and_total[0]) if free_and_total else None

    def allocations(self) -> int | None:
        """How many there have been so far, where the backend counts them."""
        count: int | None = (self._call("memory_stats") or {}).get("allocation.all.allocated")
        return count

    def peak_memory(self) -> int | None:
        return self._count("max_memory_allocated")

    def reset_peak_memory(self) -> None:
        self._call("reset_peak_memory_stats")

    def onnx_commands(self) -> list[str]:
        """Any one of them installs a provider."""
        return [f"pip install onnx {package}" for package in dict.fromkeys(self.onnx_providers.values())]

    def register_onnx_plugins(self) -> None:  # noqa: B027 (few have any)
        """Makes ONNX Runtime list the providers that come as packages of their own."""

    def late_versions(self) -> dict[str, str]:
        """Those that only the open device can tell, at a risk to the process."""
        return {}

    def onnx_options(self) -> dict[str, object]:
        return {"device_id": self.device.index or 0}

    def empty_cache(self) -> None:
        if empty := self._module_function("empty_cache"):
            empty()

    def error_text(self, error: BaseException) -> str:
        return f"{type(error).__name__}: {error}".strip()

    def classify(self, error: BaseException) -> ErrorKind:
        text = self.error_text(error)
        patterns = (*self.error_texts.items(), *_ERROR_TEXTS.items())
        return next((kind for kind, pattern in patterns if re.search(pattern, text, re.IGNORECASE)), "error")

    def fallback_in(self, message: str) -> str | None:
        """The op that a warning or log line says ran on the CPU: "" if it names none, None if it is no such line."""
        if not _FALLBACK.search(message):
            return None
        op = _OP_NAME.search(message)
        return op[0] if op else ""

    def _count(self, name: str) -> int | None:
        count = self._call(name)
        return None if count is None else int(count)

    def _call(self, name: str) -> Any:
        """Calls a function of the backend's torch module, if it has it. Not all of them take a device."""
        function = self._module_function(name)
        if not function:
            return None
        return function(self.device) if self.functions_take_device else function()

    def _module_function(self, name: str) -> Any:
        import torch

        return getattr(getattr(torch, self.device.type, None), name, None)


def package_versions(*names: str) -> dict[str, str]:
    """Returns the version of each named package that is installed, without importing it."""
    from importlib import metadata

    return {name: found.version for name in names for found in metadata.distributions(name=name)}
