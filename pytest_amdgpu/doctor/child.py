"""The child process, which alone loads torch and drivers."""

import contextlib
import faulthandler
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from pytest_amdgpu.backends import tables
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import NoDevice, SetupError
from pytest_amdgpu.doctor import hip_runtime, runtimes
from pytest_amdgpu.doctor.facts import IMPORT_TORCH, LIST_DEVICES, OPEN_DEVICE, STAGES, Build, Step, StepStatus
from pytest_amdgpu.doctor.messages import Proceed, Report
from pytest_amdgpu.process.lifetime import become_disposable
from pytest_amdgpu.process.protocol import Channel

_DETAIL_LENGTH = 1500


def main() -> NoReturn:
    """Runs the probe that the command line names, and reports each step to the doctor."""
    parent, task, spare_rocm = int(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"
    del sys.argv[1:]
    become_disposable(parent)
    faulthandler.enable(all_threads=False)
    gc.disable()  # a good part of torch's import time
    child = _Child()
    if task == "opencl-devices":
        child.attempt(LIST_DEVICES, lambda: child.send(Report(devices=runtimes.opencl_devices())))
    elif task.startswith("hip:"):
        child.attempt(LIST_DEVICES, lambda: child.send(Report(hip_gpus=hip_runtime.gpus(task.removeprefix("hip:")))))
    elif task == "dxcore-adapters":
        child.attempt(LIST_DEVICES, lambda: child.send(Report(adapters=runtimes.dxcore_gpus())))
    elif child.attempt(IMPORT_TORCH, child.import_torch) and task != "build":
        child.probe(task, spare_rocm)
    child.send(Report(done=True))
    os._exit(0)  # some backends crash or hang in their exit handlers


class _Child:
    def __init__(self) -> None:
        self._channel = Channel[Proceed](Proceed)
        self._backend: Backend | None = None

    def send(self, report: Report) -> None:
        self._channel.send(report)

    def attempt(self, name: str, action: Callable[[], str | None]) -> bool:
        """Runs one step. An action that gets a wrong answer returns its description."""
        self.send(Report(starting=name))
        self._channel.receive()
        status: StepStatus
        code = ""
        try:
            detail = action() or ""
            status = "mismatch" if detail else "pass"
        except BaseException as error:  # a package may call sys.exit() as it loads
            lacking = name in STAGES and self._backend and self._backend.classify(error) == "unsupported"
            status, detail = "unsupported" if lacking else "error", self._describe(error)
            if isinstance(error, NoDevice):
                code = error.code
        detail = detail[:_DETAIL_LENGTH].encode(errors="replace").decode()
        self.send(Report(finished=Step(name, status, detail, code)))
        return status == "pass"

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, SetupError):  # its advice is for pytest's options, so only its cause is of use here
            if error.__cause__:
                return self._describe(error.__cause__)
            return error.problem if isinstance(error, NoDevice) else str(error)
        text = self._backend.error_text(error) if self._backend else traceback.format_exception_only(error)[-1].strip()
        text = text.partition(" This could be because")[0]  # torch goes on with a table of every backend's kernels
        return f"{text}\nCaused by {error.__cause__!r}" if error.__cause__ else text

    def import_torch(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torch

        targets = ""
        with contextlib.suppress(AttributeError, RuntimeError):
            targets = torch._C._cuda_getArchFlags() or ""  # get_arch_list() is empty unless a GPU works, before 2.14
        hip, rocm, cuda = (str(getattr(torch.version, name, None) or "") for name in ("hip", "rocm", "cuda"))
        names = [name.partition(":")[0] for name in targets.replace(";", " ").split()]
        self.send(Report(build=Build(str(torch.__version__), hip, rocm, cuda, names)))

    def probe(self, name: str, spare_rocm: bool) -> None:
        import torch

        from pytest_amdgpu.backends import registry

        if name == "built-in":
            if not (torch.version.hip or torch.version.cuda):
                return
            name = "rocm" if torch.version.hip else "cuda"
        backend = self._backend = registry.create(name)
        chosen: list[int] = []
        if not self.attempt(LIST_DEVICES, lambda: chosen.append(self._choose(backend))) or (
            spare_rocm and name == "rocm"
        ):
            return
        if self.attempt(OPEN_DEVICE, partial(self._open, backend, name, chosen[0])):
            for stage in STAGES:
                if not self.attempt(stage, partial(_check, stage, backend)) and stage == "copy":
                    return

    def _choose(self, backend: Backend) -> int:
        from pytest_amdgpu.backends.selection import choose_device

        # Older ROCm builds do not say which device is integrated.
        devices = [replace(d, integrated=d.integrated or tables.is_integrated(d.arch)) for d in backend.describe()]
        index = choose_device(devices, None, require_amd=False).index
        self.send(Report(devices=devices, chosen=index))
        return index

    def _open(self, backend: Backend, name: str, index: int) -> None:
        import torch

        backend.device = backend.open(index)
        if name == "cuda":
            with contextlib.suppress(AttributeError, RuntimeError):
                cudnn = torch._C._cudnn  # the public call raises when the two differ
                versions = {"built": cudnn.getCompileVersion(), "loaded": cudnn.getRuntimeVersion()}
                self.send(Report(cudnn={key: ".".join(map(str, parts)) for key, parts in versions.items()}))


def _check(stage: str, backend: Backend) -> str:
    from pytest_amdgpu.doctor.stages import wrong_answer

    return wrong_answer(stage, backend.device)
