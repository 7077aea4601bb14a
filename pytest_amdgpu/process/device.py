"""A device as the parent knows it: found and probed in a worker, never touched directly."""

import platform
import sys
from collections.abc import Sequence

import msgspec

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.gpu_faults import RESET_METRIC
from pytest_amdgpu.process.messages import Open, Opened
from pytest_amdgpu.process.probe_tasks import AskFreeMemory, AskVersions, CopyDtype, Probe, TryCapability
from pytest_amdgpu.process.shared_answers import SharedAnswers
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.process.supervisor import Supervisor
from pytest_amdgpu.process.worker import Worker
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Environment, Status
from pytest_amdgpu.results.outcomes import Outcome, deciding_case
from pytest_amdgpu.results.privacy import without_paths

CAPABILITIES = ("float16", "bfloat16", "float64", "autocast", "inference_mode", "flash_attention")
_COMPUTE_PROBES = ("elementwise", "reduction", "matmul")


class Detection(msgspec.Struct, frozen=True):
    """What probing found, in a form that other processes of the run can take over."""

    request: Open
    opened: Opened
    health: dict[str, Status]
    late_versions: dict[str, str] = {}

    def environment(self) -> Environment:
        info = self.opened.info
        wsl = "microsoft" in platform.release().lower() and sys.platform == "linux"
        return Environment(
            backend=self.request.backend,
            device_name=info.name,
            torch=self.opened.torch,
            device=self.opened.device,
            vendor=info.vendor,
            arch=info.arch,
            driver=info.driver,
            memory_bytes=info.memory_bytes,
            os="WSL2" if wsl else platform.system(),
            python=platform.python_version(),
            versions=info.versions | self.late_versions,
            real_arch=info.real_arch,
            settings={name: without_paths(value) for name, value in info.settings.items()},
            profile=info.profile,
            computes_nothing=info.computes_nothing,
        )

    def for_slot(self, slot: int) -> "Detection":
        """The same, for another of several identical GPUs."""
        info = self.opened.peers[slot % len(self.opened.peers)]
        request = msgspec.structs.replace(self.request, index=info.index)
        return Detection(request, msgspec.structs.replace(self.opened, info=info), self.health, self.late_versions)


class Device:
    """The parent's handle on one device: what was detected about it, and the supervisor that runs its tasks."""

    def __init__(self, detection: Detection, supervisor: Supervisor) -> None:
        self.detection = detection
        self.supervisor = supervisor
        self.shared = SharedAnswers(None)
        self._dtypes: dict[str, Outcome] = {}

    @classmethod
    def detect(cls, request: Open, timeout: float, preload: Sequence[str]) -> "Device":
        """Opens and probes a device. A half-broken one is what we measure, so only a useless one is refused."""
        registry.require_packages(request.backend)
        supervisor = Supervisor(Worker(request, timeout, preload))
        try:
            opened = supervisor.start()
            request.index = opened.info.index
            _probe(supervisor, opened.info.name)
            asked = supervisor.run(AskVersions(), confirm=False).outcomes
        except BaseException:
            supervisor.worker.close()
            raise
        versions = asked[0].metrics.get("versions", {}) if asked else {}
        return cls(Detection(request, opened, supervisor.health, versions), supervisor)

    @classmethod
    def adopt(cls, detection: Detection, timeout: float, preload: Sequence[str]) -> "Device":
        return cls(detection, Supervisor(Worker(detection.request, timeout, preload), detection.health))

    @property
    def backend(self) -> str:
        return self.detection.request.backend

    @property
    def names(self) -> tuple[str, str]:
        """The backends that fixtures and markers may ask for: its own, and the one that it imitates."""
        return self.backend, self.detection.opened.info.imitates

    def open_here(self) -> Backend:
        """Opens the device in this process, now that a worker has shown that to be safe."""
        adapter = registry.create(self.backend, self.detection.request.profile)
        adapter.describe()
        adapter.device = adapter.open(self.detection.opened.info.index)
        self.detection.request.apply_workarounds(self.detection.opened.info, str(adapter.device))
        return adapter

    def capabilities(self) -> dict[str, bool]:
        was_running = self.supervisor.worker.running
        found = {name: _outcome(self.supervisor, TryCapability(name)).status == "pass" for name in CAPABILITIES}
        if not was_running:
            self.close()
        return found

    def free_memory(self) -> int | None:
        answers = self.supervisor.run(AskFreeMemory(), confirm=False).outcomes
        return answers[0].metrics.get("bytes") if answers else None

    def dtype_outcome(self, dtype: str) -> Outcome:
        """How a copy of a tensor of this dtype goes. Found out once in a run."""
        if dtype not in self._dtypes:
            with self.shared.answer(f"{self.backend} copy of {dtype}") as answer:
                if not answer.known:
                    resets = self.supervisor.resets
                    answer.known = msgspec.json.encode(_outcome(self.supervisor, CopyDtype(dtype)))
                    self.supervisor.resets = resets  # it is the dtype's doing, and not that of the cell that asked
            self._dtypes[dtype] = msgspec.json.decode(answer.known, type=Outcome)
        return self._dtypes[dtype]

    def fatal_dtype(self, dtype: str) -> Outcome | None:
        """The outcome for all cells of a dtype, if merely having such a tensor kills or hangs the process."""
        outcome = self.dtype_outcome(dtype)
        has_reset = RESET_METRIC in outcome.metrics and outcome.code != Cause.SHARED_GPU_RESET.code
        if outcome.status not in ("crash", "timeout") and not has_reset:
            return None
        detail = f"Every {dtype} tensor does this, so the cell itself was not run. {outcome.detail}"
        return msgspec.structs.replace(outcome, code=Cause.FATAL_DTYPE.code, detail=detail, metrics={})

    def close(self) -> None:
        self.supervisor.worker.close()


def _outcome(supervisor: Supervisor, task: Task) -> Outcome:
    return deciding_case(supervisor.run(task).outcomes) or Outcome(status="not_run")


def _probe(supervisor: Supervisor, name: str) -> None:
    fix = "Check that the driver and this build of torch support the GPU."
    copy = _outcome(supervisor, Probe("copy"))
    if copy.status != "pass":
        raise SetupError(f"{name} is unusable: a copy to it and back failed. {fix}\n{copy.detail}")
    supervisor.health["copy"] = "pass"
    outcomes = {probe: _outcome(supervisor, Probe(probe)) for probe in _COMPUTE_PROBES}
    if not any(outcome.status in ("pass", "mismatch") for outcome in outcomes.values()):
        raise SetupError(f"{name} is unusable: every computation failed. {fix}\n{outcomes['elementwise'].detail}")
    supervisor.health.update({probe: outcome.status or "not_run" for probe, outcome in outcomes.items()})
