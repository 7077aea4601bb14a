"""Checks a program's ops one by one, in windows that open and close as the program runs."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.compiled import eagerly
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.op_problems import distinct, kind_of, wrong_op_outcome
from pytest_amdgpu.checks.overflow import overflowing_peak
from pytest_amdgpu.checks.parity import OpChecker, OpFindings, with_op_findings
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.program.replay import FailedCall, replay_on_cpu
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.outcomes import Outcome

MOST_OPS = 100_000
_MODE_KEYS = ("Python", "PythonTLSSnapshot")


class _DeviceChecker(OpChecker):
    def __init__(self, owner: "EachOp") -> None:
        super().__init__(owner.tracker, corrects=True, locate=user_place)
        self._owner = owner

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owner, given = self._owner, list(leaves((args, kwargs or {})))
        places = (x.device if isinstance(x, torch.Tensor) else x for x in given)
        if not owner.is_on or not any(isinstance(x, torch.device) and x.type == owner.device_type for x in places):
            return func(*args, **(kwargs or {}))
        wrong_before = len(self.wrong_ops)
        try:
            with without_tf32():  # for each op, since the program sets its own flags while a window is open
                result = super().__torch_dispatch__(func, types, args, kwargs)
        except Exception as error:
            owner.failed_call = replay_on_cpu(func, args, kwargs or {}, error)
            raise
        owner.after_op(func, given, result, len(self.wrong_ops) > wrong_before)
        return result


class EachOp:
    """A dispatch mode holds for one thread, so each has its own window."""

    def __init__(self, device_type: str, on_op: Callable[[bool], None]) -> None:
        """`on_op` is told whether the op was newly found wrong."""
        self.device_type, self._on_op = device_type, on_op
        self.tracker = ModuleTracker(None)
        self.is_on = True
        self.ops_seen = 0
        self.overflow = ""
        self.failed_call: FailedCall | None = None
        """The last that raised."""
        self.births: list[tuple[weakref.ref[torch.Tensor], str]] | None = None
        """While it is a list: the results, with their lines."""
        self._checkers: list[OpChecker] = []
        self._windows: dict[int, ExitStack] = {}
        _keep_modes_past_inference_mode()

    @property
    def is_open(self) -> bool:
        return threading.get_ident() in self._windows

    @property
    def has_found_wrong_ops(self) -> bool:
        return any(checker.wrong_ops for checker in self._checkers)

    def open(self) -> None:
        if self.is_on and not self.is_open:
            self._checkers.append(_DeviceChecker(self))
            window = self._windows[threading.get_ident()] = ExitStack()
            window.enter_context(eagerly())
            window.enter_context(self._checkers[-1])

    def close(self) -> None:
        """Under a mode of the program's own it has to stay, since modes leave in order."""
        if self.is_open and isinstance(torch_private.innermost_dispatch_mode(), _DeviceChecker):
            self._windows.pop(threading.get_ident()).close()

    def after_op(self, op: OpOverload, given: list[Any], result: Any, is_wrong: bool) -> None:
        self.ops_seen += 1
        self.is_on = self.ops_seen < MOST_OPS
        made = [x for x in leaves(result) if isinstance(x, torch.Tensor) and not any(x is y for y in given)]
        if self.births is not None:
            self.births += [(weakref.ref(tensor), user_place()) for tensor in made]
        # In backward, GradScaler overflows on purpose.
        if (
            not self.overflow
            and not torch_private.current_autograd_node()
            and (peak := overflowing_peak(op, given, made))
        ):
            module = f" in {self.tracker.current}" if self.tracker.current else ""
            self.overflow = (
                f"{op.name()}{module} overflows float16, from inputs of up to {peak:,.0f}, at {user_place()}"
            )
        self._on_op(is_wrong)

    def outcomes(self) -> list[Outcome]:
        windows = [checker.findings() for checker in self._checkers]
        wrong_ops = {(w.op, w.module, w.phase): w for window in reversed(windows) for w in window.wrong_ops}
        in_order = [w for window in windows for w in window.wrong_ops if wrong_ops[w.op, w.module, w.phase] is w]
        unchecked: Counter[tuple[str, str]] = sum((window.unchecked for window in windows), Counter())
        found = OpFindings(tuple(in_order), sum(window.checked for window in windows), unchecked)
        whole = with_op_findings(Outcome(status="pass"), found)
        if not self.is_on:
            whole.notes.append(f"Not checked: the ops after the first {MOST_OPS:,}.")
        if not in_order:
            whole.detail = f"None, in {counted(found.checked, 'op')}."
            return [whole]
        outcomes = [wrong_op_outcome(wrong) for wrong in distinct(in_order)]
        for outcome in outcomes:
            if others := sum(kind_of(wrong) == outcome.kind for wrong in in_order) - 1:
                outcome.detail += f" So it is in {counted(others, 'more module')}."
        outcomes[0].notes, outcomes[0].metrics = whole.notes, whole.metrics
        return outcomes


def _keep_modes_past_inference_mode() -> None:
    """On leaving, it restores the dispatcher's keys as they were, though a window has since opened or closed."""
    leave = torch.inference_mode.__exit__

    def leave_and_mend(self: Any, *exception: Any) -> None:
        leave(self, *exception)
        for key in map(torch_private.parse_key, _MODE_KEYS):
            torch_private.include_key(key, torch_private.innermost_dispatch_mode() is not None)

    torch.inference_mode.__exit__ = leave_and_mend  # type: ignore[method-assign]
