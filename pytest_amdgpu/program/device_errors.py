"""The calls that raised on the device: whose failure each was, and whether the program got over it.

A program is never run again to find that out. The one call is, on the CPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.parity.results import host_copy
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.custom_kernels import has_cpu_kernel
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.program.each_call import EachCall, Thread
from pytest_amdgpu.program.messages import Culprit
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, general_cause

# It would fail on CUDA too.
LEFT_ON_THE_CPU = ("Expected all tensors to be on the same device", "to numpy. Use Tensor.cpu()")
_HABIT = 3
"""A program may try an op once or twice to see whether the device has it."""
_MOST_REPLAYS = 200


@dataclass(frozen=True)
class FailedCall:
    """A call that raised on the device, with whose failure that is and a script that repeats it."""

    call: Call
    message: str
    culprit: Culprit | None
    script: str

    @property
    def evidence(self) -> str:
        if self.culprit == "program":
            return f"The same call fails on the CPU: {self.call}."
        if self.culprit == "device":
            return f"The same call works on the CPU: {self.call}."
        return f"The failing call is {self.call}. It could not be tried on the CPU."


@dataclass
class _Repeated:
    """One error, however often it was raised. It keeps no exception, whose frames would keep tensors alive."""

    outcome: Outcome
    place: str
    latest: FailedCall | None = None
    count: int = 0
    thread: Thread | None = None
    calls_then: int = 0
    cut_a_pass_short: bool = False
    """And no model's call, backward pass or step has been completed since."""


class DeviceErrors:
    """Keeps track of the calls that raise on the device, including those whose errors the program catches."""

    def __init__(self, each_call: EachCall) -> None:
        self._each_call = each_call
        self._calls: dict[Call, FailedCall] = {}
        self._errors: dict[tuple[object, ...], _Repeated] = {}
        self._latest: _Repeated | None = None

    def note_call(self, op: OpOverload, args: Any, kwargs: Any, error: Exception, thread: Thread) -> bool:
        """Returns whether the error is of a new kind."""
        backend, call = self._each_call.audience.backend, self._each_call.describe(op, args, kwargs)
        kind = (op.name(), general_cause(str(error)), *(x.dtype for x in tensors_in([args, kwargs])))
        repeated = self._latest = self._count(kind, backend, error)
        if call not in self._calls and (len(self._calls) < _MOST_REPLAYS or not repeated.latest):
            culprit = _culprit(op, args, kwargs, error, backend)
            script = "" if culprit == "program" else self._each_call.script(call, compares=False)
            self._calls[call] = FailedCall(call, str(error), culprit, script)
        if failed := self._calls.get(call, repeated.latest):
            repeated.latest = FailedCall(failed.call, str(error), failed.culprit, failed.script)
        repeated.thread, repeated.calls_then = thread, thread.calls
        return repeated.count == 1

    def note_broken_pass(self, error: BaseException, backend: Backend) -> None:
        """An exception has left a model or a backward pass. Hooks raise other kinds on purpose, to stop one early."""
        if self._latest and self._latest.latest and _stems_from(error, self._latest.latest):
            self._latest.cut_a_pass_short = True
        elif isinstance(error, RuntimeError):
            self._count((general_cause(str(error)),), backend, error).cut_a_pass_short = True

    def note_step(self) -> None:
        for repeated in list(self._errors.values()):
            repeated.cut_a_pass_short = False

    def _count(self, kind: tuple[object, ...], backend: Backend, error: BaseException) -> _Repeated:
        if kind not in self._errors:
            self._errors[kind] = _Repeated(raised(backend, error), user_place())
        self._errors[kind].count += 1
        return self._errors[kind]

    def call_behind(self, error: BaseException) -> FailedCall | None:
        calls = (each.latest for each in (self._latest, *self._errors.values()) if each and each.latest)
        return next((call for call in calls if _stems_from(error, call)), None)

    def caught(self, fatal: list[FailedCall | None]) -> list[Outcome]:
        """The errors that did not end the program. One fails if it keeps coming, or if the work went no further."""
        outcomes = []
        for each in list(self._errors.values()):
            call = each.latest
            is_last = each.cut_a_pass_short or (each.thread is not None and each.thread.calls == each.calls_then)
            if call and call.culprit != "program":
                # Programs find their batch size by running out of memory.
                fails = is_last or (each.count >= _HABIT and each.outcome.code != Cause.OUT_OF_MEMORY.code)
                fails &= each.count > (call in fatal)
            else:
                fails = each.cut_a_pass_short and each.count >= _HABIT
            how = f"At {each.place}, {counted(each.count, 'time')}. The program caught it."
            if fails:
                detail = "\n".join([each.outcome.detail.rstrip(), how, *([call.evidence] if call else [])])
                about: dict[str, Any] = {"kind": call.call.name, "script": call.script} if call else {}
                outcomes.append(replace(each.outcome, status="error", detail=detail, **about))
            elif call and call.culprit != "program" and call not in fatal:
                first_line = each.outcome.detail.partition("\n")[0][:200]
                outcomes.append(Outcome(status=None, notes=[f"{call.call} raised {first_line.rstrip('.')}. {how}"]))
        return outcomes


def chain_of(error: BaseException | None) -> list[BaseException]:
    """Libraries wrap an error in one of their own."""
    links: list[BaseException] = []
    while error and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def _stems_from(error: BaseException, call: FailedCall) -> bool:
    return bool(call.message) and any(call.message in str(link) for link in chain_of(error))


def _culprit(op: OpOverload, args: Any, kwargs: dict[str, Any], error: Exception, backend: Backend) -> Culprit | None:
    if isinstance(error, ToolLimit):
        return "tool"
    if any(text in str(error) for text in LEFT_ON_THE_CPU):
        return "program"
    # What does not fit the device might exhaust the host.
    if not has_cpu_kernel(op) or backend.classify(error) == "out_of_memory":
        return None
    try:
        args, kwargs = host_copy(args), {name: host_copy(value) for name, value in kwargs.items()}
    except Exception:  # the device may be lost
        return None
    try:
        with torch.random.fork_rng(devices=[]):
            op(*args, **kwargs)
    except Exception as refusal:
        return None if isinstance(refusal, NotImplementedError) or "not implemented for" in str(refusal) else "program"
    return "device"
