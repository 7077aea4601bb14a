"""Saves the calls that fail while a program runs, and lets it carry on with the CPU's results."""

import itertools
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker
from pytest_amdgpu.checks.parity.findings import WrongOp
from pytest_amdgpu.checks.parity.results import host_copy
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.custom_kernels import has_cpu_kernel
from pytest_amdgpu.numerics.host_call import HostCall
from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.results.secrets import masked
from pytest_amdgpu.workarounds.guards import cause_of
from pytest_amdgpu.workarounds.matching import operands_of
from pytest_amdgpu.workarounds.routes import on_cpu
from pytest_amdgpu.workarounds.rules import Symptom

_MOST_OF_A_KIND = 8
_MOST_BYTES = 256 << 20
_PROGRAMS_OWN = "Expected all tensors to be on the same device"
_RUNNING = ".running"
_numbers = itertools.count()


class Failure(msgspec.Struct, frozen=True):
    """A call that needs a workaround."""

    call: Call
    symptom: Symptom
    detail: str
    error: str = ""
    """For one that raises, the cause as a rule would name it."""
    values: str = ""
    """The name of the file with its tensors, in the same temporary folder. Empty if they were not kept."""
    place: str = ""


def failures_in(folder: Path) -> list[Failure]:
    """Loads the failing calls that a program's processes have saved, in the order in which they happened."""
    found = []
    for file in sorted(folder.glob("*.json")):
        with suppress(msgspec.DecodeError):  # its process was stopped as it wrote
            found.append(msgspec.json.decode(file.read_bytes(), type=Failure))
    return found


def fatal_call_in(folder: Path) -> list[Failure]:
    """The calls that were running when their workers died."""
    calls = [msgspec.json.decode(file.read_bytes(), type=Call) for file in sorted(folder.glob(f"*{_RUNNING}"))]
    return [Failure(call, "dies", f"In {call.name}, the process died") for call in calls]


class Collector(OpChecker):
    """The per-op check, which also writes each failing call into a folder."""

    def __init__(self, folder: Path, backend: Backend, cpu_is_device: bool, notes_running: bool = False) -> None:
        """With `notes_running`, each call is on the disk while it runs, for `fatal_call_in`."""
        super().__init__(ModuleTracker(None), corrects=True, locate=user_place)
        self._folder, self._backend, self._cpu_is_device = folder, backend, cpu_is_device
        self._running = folder / f"{os.getpid()}{_RUNNING}" if notes_running else None
        self._saved: set[tuple[Call, Symptom]] = set()
        self._kinds: Counter[tuple[object, ...]] = Counter()
        self._wrong_indices: dict[str, tuple[Call, WrongOp]] = {}

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Before it runs, since a kernel may change even its inputs' shapes, as DirectML's cdist does.
        self._call = Call.of(func, args, kwargs, cpu_is_device=self._cpu_is_device)
        if self._running:
            self._running.write_bytes(msgspec.json.encode(self._call))
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            if self._running:
                self._running.unlink(missing_ok=True)

    def _check(self, real: HostCall, call: HostCall, returned: list[Any]) -> WrongOp | None:
        wrong = super()._check(real, call, returned)
        if wrong and wrong.is_in_indices:  # they count only once the program reads them
            self._wrong_indices[wrong.op] = self._call, wrong
        elif wrong:
            self._save(self._call, "wrong", _described(wrong), call)
        else:  # the parent learns which of these ops fell back
            self._save(self._call, "fallback", f"{real.op.name()} falls back to the CPU")
        return wrong

    def _check_inputs(self, real: HostCall, before: HostCall) -> WrongOp | None:
        if wrong := super()._check_inputs(real, before):
            self._save(self._call, "wrong", _described(wrong), before)
        for read in (each for each in self.wrong_ops if each.is_in_indices and each.op in self._wrong_indices):
            pooling, its_fault = self._wrong_indices.pop(read.op)
            self._save(pooling, "wrong", _described(its_fault))
        return wrong

    def _stand_in(self, real: HostCall, error: Exception) -> Any:
        kind, text = self._backend.classify(error), self._backend.error_text(error)
        detail = f"{real.op.name()} raises {text.partition(chr(10))[0].partition(' This could be because')[0]:.200}"
        if kind == "device_lost" or gpu_faults.fault_in(text):
            self._save(self._call, "hangs", detail)
        elif kind != "out_of_memory" and _PROGRAMS_OWN not in text and has_cpu_kernel(real.op):
            try:
                before = HostCall(real.op, {name: host_copy(value) for name, value in real.arguments.items()})
                with torch_private.without_autocast():
                    result = on_cpu(real.op, *_split(real))
            except NotImplementedError:  # a library's own op, which has a route only as the op that chose it
                self._save(self._call, "raises", detail, error=cause_of(error))
            except Exception:  # the CPU refuses it too, so the error is the program's to see
                pass
            else:
                self._save(self._call, "raises", detail, before, cause_of(error))
                self.wrong_calls += 1  # so that its repeats come here too
                return result
        return super()._stand_in(real, error)

    def _save(self, call: Call, symptom: Symptom, detail: str, before: HostCall | None = None, error: str = "") -> None:
        kind = (call.name, symptom, error, *((x.dtype, len(x.shape), x.is_contiguous) for x in call.specs[:4]))
        if self._kinds[kind] >= (1 if symptom == "fallback" else _MOST_OF_A_KIND):
            return
        if (call, symptom) in self._saved:
            return
        self._saved.add((call, symptom))
        self._kinds[kind] += 1
        name = f"{time.time_ns()}-{os.getpid()}-{next(_numbers):06}"
        failure = Failure(call, symptom, without_paths(masked(detail)), error, place=user_place())
        tensors = operands_of(before.arguments[name] for name in call.named) if before else []
        with suppress(OSError):  # `fix` has ended, and left this process running
            self._folder.mkdir(exist_ok=True)
            if tensors and sum(x.numel() * x.element_size() for x in tensors) <= _MOST_BYTES:
                torch.save(tensors, self._folder / f"{name}.pt")
                failure = msgspec.structs.replace(failure, values=f"{name}.pt")
            (self._folder / f"{name}.json").write_bytes(msgspec.json.encode(failure))


def _described(wrong: WrongOp) -> str:
    return str(wrong).replace("(, ", "(", 1)  # its phase is not known yet


def _split(call: HostCall) -> tuple[list[Any], dict[str, Any]]:
    kwargs = dict(call.arguments)
    return [kwargs.pop(a.name) for a in call.op._schema.arguments if not a.kwarg_only and a.name in kwargs], kwargs
