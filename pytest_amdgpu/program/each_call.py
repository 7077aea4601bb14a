"""Sees every call of a program, and checks each distinct one against the CPU."""

import itertools
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, Protocol

import torch
from msgspec.structs import replace
from torch.nn.parameter import is_lazy

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.torch_private import OpOverload, call_op
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.fallback import watcher_for
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.op_problems import distinct, kind_of, wrong_op_outcome
from pytest_amdgpu.checks.parity import OpChecker, OpFindings, with_op_findings
from pytest_amdgpu.checks.parity.saved import NO_FORWARD
from pytest_amdgpu.numerics.call import Call, NotRepeatable
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.numerics.scripts import script_for
from pytest_amdgpu.numerics.wrapped_numbers import rewrapped
from pytest_amdgpu.program.call_log import SLOTS, CallLog, LoggedCall
from pytest_amdgpu.program.distinct import Distinct, DistinctCalls, signature_of
from pytest_amdgpu.program.interception import ThreadMode, paused
from pytest_amdgpu.program.messages import Coverage
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.outcomes import Outcome

_CHECKS = 2
"""A call's first values are often too plain to show a bug, as an optimizer's state is zero."""
_MOST_TRIES = 256
"""A backward op needs the one layer whose forward op was checked, among all that have its shape."""
_BOOKKEEPING = ("prim", "profiler")


class Audience(Protocol):
    """Who is told of the calls."""

    is_inspecting: bool
    """Whether `inspect` wants repeats too."""

    @property
    def backend(self) -> Backend: ...
    def open_log(self) -> CallLog: ...
    def inspect(self, op: OpOverload, args: Any, kwargs: Any, result: Any, thread: "Thread") -> None: ...
    def after_check(self, is_wrong: bool) -> None: ...
    def after_error(self, op: OpOverload, args: Any, kwargs: Any, error: Exception, thread: "Thread") -> None: ...


class Thread(ThreadMode):
    """One thread of the program. Every op passes through `__torch_dispatch__`, so a repeat does little there."""

    each_call: ClassVar["EachCall"]
    _numbers = itertools.count()

    def __init__(self) -> None:
        super().__init__()
        self.slot = next(self._numbers) % SLOTS
        self.modules = ModuleTracker(None)
        self.calls = 0
        self.current_pass = 0
        """The number of the model's call, backward pass or optimizer's step that is running. Zero between them."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, owner = kwargs or {}, self.each_call
        if torch_private.count_dispatch_modes() or not isinstance(func, OpOverload):  # being traced, or a whole graph
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and we see the ops that it turns this one into
        args = rewrapped(func, args)
        signature, on_device = signature_of(func, args, kwargs)
        if not (on_device or owner.cpu_is_device):
            owner.host_calls += 1
            return func(*args, **kwargs)
        call = owner.distinct.exact.get(signature) or owner.distinct.add(signature, owner.step)
        if not call.number:
            if func.namespace in _BOOKKEEPING or any(map(is_lazy, args)):
                return func(*args, **kwargs)
            owner.log(call, func, args, kwargs, self)
        self.calls += 1
        owner.calls += 1
        running = owner.running
        running[self.slot] = call.number
        try:
            if call.is_due:
                return owner.attend(call, func, args, kwargs, self)
            result = call_op(func, args, kwargs)
            if owner.audience.is_inspecting:
                owner.audience.inspect(func, args, kwargs, result, self)
            return result
        except Exception as error:
            owner.audience.after_error(func, args, kwargs, error, self)
            raise
        finally:
            running[self.slot] = 0


class EachCall:
    """The calls of one process. A forked child makes its own."""

    running: memoryview

    def __init__(self, audience: Audience, cpu_is_device: bool, checks_values: bool) -> None:
        self.audience, self.cpu_is_device, self._checks_values = audience, cpu_is_device, checks_values
        self.distinct = DistinctCalls()
        self.step = self.calls = self.host_calls = self.checks = 0
        self.most_joined = 0
        """The most tensors that one `cat` or `stack` has taken."""
        self._log: CallLog | None = None
        self.checker = OpChecker(ModuleTracker(None), corrects=True, locate=user_place)
        self._checked = self._similar = 0
        self._unchecked: dict[Distinct, list[tuple[str, str]]] = {}
        self._scripts: dict[str, str] = {}
        self._lock = threading.RLock()
        """One check at a time, since each switches TF32 off for the whole process."""
        Thread.each_call = self

    def log(self, call: Distinct, op: OpOverload, args: Any, kwargs: Any, thread: Thread) -> None:
        with self._lock:
            if not self._log:
                self._log = self.audience.open_log()
                self.running = self._log.running
            described = self.describe(op, args, kwargs)
            call.number = self._log.add(LoggedCall(described, user_place(), thread.modules.current, call.is_exact))
            self._similar += not call.is_exact
            if op.name() in ("aten::cat", "aten::stack"):
                self.most_joined = max(self.most_joined, len(args[0]))

    def describe(self, op: OpOverload, args: Any, kwargs: Any) -> Call:
        return Call.of(op, args, kwargs, cpu_is_device=self.cpu_is_device)

    def attend(self, call: Distinct, op: OpOverload, args: Any, kwargs: Any, thread: Thread) -> Any:
        """Runs a call that is new, or is to be checked again, or has been seen to go wrong or to fall back."""
        # Layers of one shape repeat a call within a pass, so its second check waits for another.
        is_waiting = call.checks and call.last_pass == thread.current_pass != 0
        wants_check = call.is_wrong or (call.checks < _CHECKS and not is_waiting)
        with ExitStack() as around:
            if wants_check or call.falls_back:
                fallbacks = around.enter_context(watcher_for(self.audience.backend).naming())
            if wants_check and self._checks_values and "c10d" not in op.namespace:  # a collective waits for others
                result = self._check(call, op, args, kwargs, thread)
            else:
                result = call_op(op, args, kwargs)
                call.checks = _CHECKS if wants_check else call.checks
        if wants_check:
            call.falls_back |= bool(fallbacks)
            call.is_due = call.checks < _CHECKS or call.is_wrong or call.falls_back
        if wants_check or self.audience.is_inspecting:
            self.audience.inspect(op, args, kwargs, result, thread)
        return result

    def _check(self, call: Distinct, op: OpOverload, args: Any, kwargs: Any, thread: Thread) -> Any:
        with self._lock:
            checker = self.checker
            checker.tracker, checker.has_raised = thread.modules, False
            checker.unchecked.clear()
            checked, wrong_calls, known = checker.checked, checker.wrong_calls, len(checker.wrong_ops)
            try:
                with without_tf32():
                    result = checker.__torch_dispatch__(op, (), args, kwargs)
            except Exception as error:
                if checker.has_raised or self.audience.backend.classify(error) == "device_lost":
                    raise
                raise CheckFailed(op, error) from error
            # A wrong call stays due, so that it is corrected each time and can't hide the bugs behind it.
            call.is_wrong |= checker.wrong_calls > wrong_calls
            self._count(call, checker.checked > checked, list(checker.unchecked), thread)
            for wrong in checker.wrong_ops[known:]:
                if kind_of(wrong) not in self._scripts:
                    self._scripts[kind_of(wrong)] = self.script(self.describe(op, args, kwargs), compares=True)
        if checker.checked > checked or len(checker.wrong_ops) > known:
            self.checks += 1
            self.audience.after_check(len(checker.wrong_ops) > known)
        return result

    def _count(self, call: Distinct, was_checked: bool, gaps: list[tuple[str, str]], thread: Thread) -> None:
        call.tries, call.last_pass = call.tries + 1, thread.current_pass
        if not call.checks:
            self._checked += was_checked
            if gaps:
                self._unchecked[call] = gaps
            else:
                self._unchecked.pop(call, None)
        if was_checked:
            call.checks += 1
        elif call.checks or call.tries > _MOST_TRIES or all(reason != NO_FORWARD for _, reason in gaps):
            call.checks = _CHECKS

    def check_all_again(self) -> None:
        """For when the values have changed their nature."""
        for call in list(self.distinct.exact.values()):
            call.checks, call.is_due = min(call.checks, _CHECKS - 1), True

    def script(self, call: Call, compares: bool) -> str:
        """With made-up values, since the program's data must not end up in a report."""
        with suppress(NotRepeatable):
            return script_for(call, self.audience.backend, compares=compares)
        return ""

    def settle(self) -> None:
        """For between two steps."""
        with self._lock, paused():
            self.checker.settle()

    @property
    def has_found_wrong_ops(self) -> bool:
        return bool(self.checker.wrong_ops)

    def coverage(self) -> Coverage:
        gaps = Counter(gap for gaps in list(self._unchecked.values()) for gap in gaps)
        return Coverage(
            calls=self.calls,
            host_calls=self.host_calls,
            distinct=self._log.count if self._log else 0,
            checked=self._checked,
            similar=self._similar,
            unchecked=[(op, reason, count) for (op, reason), count in gaps.items()],
        )

    def wrong_ops(self) -> list[Outcome]:
        found = tuple(self.checker.wrong_ops)
        outcomes = []
        for wrong in distinct(found):
            outcome = wrong_op_outcome(wrong)
            others = sum(kind_of(other) == outcome.kind for other in found) - 1
            detail = outcome.detail + (f" So it is in {counted(others, 'more module')}." if others else "")
            outcomes.append(replace(outcome, detail=detail, script=self._scripts.get(outcome.kind, "")))
        if outcomes:
            whole = with_op_findings(Outcome(status="pass"), OpFindings(found, 0, Counter()))
            outcomes[0] = outcomes[0].with_metrics(whole.metrics)
        return outcomes


class CheckFailed(ToolLimit):
    """Our own work around a call has raised, and not the call."""

    def __init__(self, op: OpOverload, error: Exception) -> None:
        super().__init__(f"The check of {op.name()} failed: {error!r:.300}.", "Please report it.")
