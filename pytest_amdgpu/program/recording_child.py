"""What goes on inside each of a program's Python processes under `record`. `child.py` is the same for `check`."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
from torch import nn

from pytest_amdgpu.as_cuda.installing import map_cuda
from pytest_amdgpu.as_cuda.mapping import Card
from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.checks.recorder import Recorder, RecordingMode
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program import steps
from pytest_amdgpu.program.distinct import DistinctCalls, signature_of
from pytest_amdgpu.program.interception import Interception, ThreadMode, leave_this_thread

_SAVING_SECONDS = 0.5


class _Thread(RecordingMode, ThreadMode):
    """One thread of the program."""


class RecordedProcess:
    """Lists this process's distinct calls in a file as they come, and counts its steps, so that it can be stopped."""

    def __init__(self, folder: Path, is_first: bool, stop: Callable[[], NoReturn]) -> None:
        self._folder, self._first_id, self._stop = folder, os.getpid() if is_first else None, stop
        request = self._request = msgspec.json.decode((folder / m.REQUEST).read_bytes(), type=m.Request)
        self._distinct, self._count = DistinctCalls(), steps.StepCount()
        self._calls = self._news = 0
        self._phases: set[str] = set()
        self._saved_at = 0.0
        self._mapping = map_cuda(lambda: Card(self.backend, request.info, lambda: True)) if request.maps_cuda else None
        on_cpu, fakes = request.device == "cpu", request.program.fakes_values
        recorder = Recorder(self._write, cpu_is_device=on_cpu, fakes_values=fakes, is_wanted=self._is_new)
        self._watch = contextlib.ExitStack()
        self._watch.enter_context(recorder.watching_whole_ops())
        Interception(lambda: _Thread(recorder))
        steps.listen(lambda: self, on_cpu)

    @cached_property
    def backend(self) -> Backend:
        """It starts no GPU's runtime, since the program may yet set its variables."""
        backend = registry.create(self._request.backend)
        backend.device = torch.device(self._request.device)
        return backend

    def _is_new(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
        """By the rules of `check`, under which a changing learning rate or length does not make endless new calls."""
        self._calls += 1
        if time.monotonic() > self._saved_at + _SAVING_SECONDS:
            self._save()
        try:
            signature, _ = signature_of(op, args, kwargs)
            call = self._distinct.exact.get(signature) or self._distinct.add(signature, self._count.steps)
        except TypeError:  # a tracer's symbolic sizes have no hash
            return False
        is_new, call.is_due = call.is_due, False
        return is_new

    def _write(self, call: Call) -> None:
        self._news += 1
        with contextlib.suppress(FileNotFoundError), (self._folder / m.RECORDED / str(os.getpid())).open("ab") as file:
            file.write(msgspec.json.encode(call) + b"\n")  # the folder is gone if the program left this one running

    def _save(self) -> None:
        self._saved_at, pid = time.monotonic(), os.getpid()
        coverage = m.Coverage(calls=self._calls, news=self._news, phases=sorted(self._phases))
        seen = m.Seen(pid, pid == self._first_id, True, self._count.steps, self._count.unit, coverage)
        with contextlib.suppress(OSError):  # the next save makes up for it
            write_atomically(m.seen_file(self._folder, pid), msgspec.json.encode(seen))

    def finish(self) -> None:
        """The process is ending by itself."""
        leave_this_thread()
        self._watch.close()
        self._save()

    # The program's passes, as `steps.Listener` describes them

    def model(self, model: nn.Module, inputs: object, on_device: bool, work: steps.Work) -> Any:
        output = work()
        if not (model.training and torch.is_grad_enabled()):
            self._phases.add(m.EVALUATION)
        if self._count.unit == m.CALL and self._count.leads(model):
            self._step(m.CALL)
        return output

    def layer(self, module: nn.Module, work: steps.Work) -> Any:
        return work()

    def backward(self, roots: object, on_device: bool, work: steps.Work) -> Any:
        self._count.count_in(m.BACKWARD)
        work()
        self._phases.add(m.TRAINING)
        self._step(m.BACKWARD)

    def optimizer_made(self) -> None:
        self._count.count_in(m.UPDATE)

    def before_update(self) -> None:
        pass

    def after_update(self, optimizer: object) -> None:
        if self._count.leads(optimizer):
            self._step(m.UPDATE)

    def after_scaler_update(self) -> None:
        pass

    def _step(self, unit: str) -> None:
        if unit == self._count.unit:
            self._count.steps += 1
            if self._count.steps == self._request.program.steps:
                self._save()
                self._stop()
