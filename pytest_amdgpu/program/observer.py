"""Follows a running program: checks its first steps op by op, measures the later ones, and stops it."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import NoReturn

from torch import nn

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks import placement
from pytest_amdgpu.checks.fallback import Fallbacks, watcher_for
from pytest_amdgpu.checks.leaks import tensor_kind
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.each_op import EachOp
from pytest_amdgpu.program.later_steps import LaterSteps
from pytest_amdgpu.program.pacing import BACKWARD, CALL, UPDATE, Pacing
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome

_LONGER_WHILE_GROWING = 4
_MOST_CALLS_FOR_A_STEP = 5000
_HEARTBEAT_SECONDS = 0.5


class Observer:
    def __init__(
        self, request: m.Request, backend: Backend, save: Callable[[], None], stop: Callable[[], NoReturn]
    ) -> None:
        self._request, self._backend, self._save, self._stop = request, backend, save, stop
        self._pacing = Pacing()
        self.ops = EachOp(backend.device.type, self._after_op)
        self.ops.is_on = request.checks_ops
        self._later: LaterSteps | None = None
        self._watcher, self._sightings, self._watch = watcher_for(backend), Fallbacks(), ExitStack()
        self._names: dict[int, str] = {}
        self._births: list[tuple[Callable[[], object], str]] = []
        self._overflow_shows = self._has_watched_backward = self._is_forked = False
        self._saved_at = 0.0
        self.is_naming_modules = False
        self.has_run_a_model = False

    def start(self) -> None:
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._leave_to_the_parent)
        self._watch.enter_context(self._watcher.watching(self._sightings, may_relay=False))
        self._check(True)
        self._save()

    def _leave_to_the_parent(self) -> None:
        """A DataLoader's worker."""
        self._is_forked, self.ops.is_on = True, False

    # What the program does

    def inside(self, module: nn.Module) -> AbstractContextManager[None]:
        return self.ops.tracker.inside(self._names.get(id(module)) or type(module).__name__)

    def before_call(self, model: nn.Module) -> None:
        self.has_run_a_model = True
        if self._pacing.is_new_call(model):
            self._check(True)
            for name, module in model.named_modules(prefix=type(model).__name__):
                self._names.setdefault(id(module), name)
        elif not self._pacing.is_within_a_first_step:
            self._check(False)
        if self._pacing.calls_since_step > _MOST_CALLS_FOR_A_STEP:
            self._stop()

    def after_call(self, inputs: object, output: object) -> None:
        if self.ops.overflow and self.ops.is_open:
            with self._unchecked():
                values = (x.detach().cpu() for x in tensors_in(output) if x.is_floating_point())
                self._overflow_shows |= any(bool((x.isnan() | x.isposinf()).any()) for x in values)
        if self._later:
            self._later.note_inputs(inputs)
        if self._pacing.unit == CALL:
            self._step()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self._count_in(BACKWARD)
        self._check(self._pacing.is_new_backward())
        self._has_watched_backward |= not self.ops.is_open
        # Under a dispatch mode, other backward formulas run than the program's own would.
        with self._watcher.looking_away() if self.ops.is_open else contextlib.nullcontext():
            yield
        if self._pacing.unit == BACKWARD:
            self._step()

    def optimizer_made(self) -> None:
        self._count_in(UPDATE)

    def before_update(self, optimizer: object) -> None:
        self._check(self._pacing.is_new_update(optimizer))

    def after_update(self, optimizer: object) -> None:
        if self._pacing.leads(optimizer):
            self._step()
        if self._pacing.has_checked(optimizer):
            self._check(False)

    # What is done about it

    def _check(self, wanted: bool) -> None:
        if wanted == self.ops.is_open or self._is_forked:
            return
        (self.ops.open if wanted else self.ops.close)()
        self.is_naming_modules = self.ops.is_open
        if self._later and self.ops.is_open:
            self._later.spoil_timing()
        if self._request.checks_ops:
            self._save()

    @contextlib.contextmanager
    def _unchecked(self) -> Iterator[None]:
        was_on, self.ops.is_on = self.ops.is_on, False
        try:
            yield
        finally:
            self.ops.is_on = was_on

    def _count_in(self, unit: str) -> None:
        if self._pacing.count_in(unit):
            self._later = None

    def _after_op(self, is_wrong: bool) -> None:
        if not self.ops.is_on and not self.has_run_a_model and not self._pacing.steps:
            self._stop()  # it has no steps to count
        self._beat(is_wrong)

    def _beat(self, has_news: bool) -> None:
        if has_news or time.monotonic() > self._saved_at + _HEARTBEAT_SECONDS:
            self._save()
            self._saved_at = time.monotonic()

    def _step(self) -> None:
        if self._is_forked:
            return
        self._pacing.step()
        # What the second step makes and keeps is what piles up. The first also makes an optimizer's state.
        self._births = list(self.ops.births or self._births)
        self.ops.births = [] if self._pacing.steps == 1 else None
        if not self.ops.is_open:
            self._measure()
        self._beat(False)
        limit = self._request.program.steps or m.USUAL_STEPS
        may_go_on = not self._request.program.steps and self._pacing.steps < _LONGER_WHILE_GROWING * limit
        if self._pacing.steps >= limit and not (may_go_on and self._later and self._later.is_growing):
            self._stop()

    def _measure(self) -> None:
        if self._later:
            self._later.step()
            return
        # The profiler has named this step's silent fallbacks. From here on its records would look like a leak.
        self._watch.enter_context(self._watcher.without_profiler())
        self._later = LaterSteps(self._backend)

    # What came of it

    def finish(self) -> None:
        self.ops.close()
        self._sightings.wants_names = False
        self._watch.close()

    def seen(self, ending: m.Ending | None, was_stopped: bool) -> m.Seen:
        pacing = self._pacing
        sections = {
            m.WRONG_OPS: self.ops.outcomes() if self._request.checks_ops else [],
            m.OVERFLOW: [self._overflow()] if self._request.checks_ops else [],
            m.FALLBACKS: [self._fallbacks(is_cut_short=bool(ending and ending.failure))],
            **(self._measurements(was_stopped) if ending else {}),
        }
        for family, outcomes in sections.items():
            for outcome in outcomes:
                outcome.family = family
        used = self.has_run_a_model or self.ops.ops_seen > 0 or self._sightings.used_device
        outcomes = [outcome for section in sections.values() for outcome in section]
        return m.Seen(used, pacing.steps, pacing.unit, outcomes, ending=ending, was_stopped=was_stopped)

    def _overflow(self) -> Outcome:
        if not self.ops.overflow:
            return Outcome(status="pass", detail="None.")
        outcome = Outcome(status="pass", detail=f"{self.ops.overflow}. The model's output does not show it.")
        if self._overflow_shows:
            outcome.fail(Cause.OVERFLOW, f"{self.ops.overflow}, and so does the output. Keep that part in float32.")
        return outcome

    def _fallbacks(self, is_cut_short: bool) -> Outcome:
        outcome, none = placement.placement_of(self._sightings), "None before it failed." if is_cut_short else "None."
        outcome.detail, outcome.notes = placement.judge(self._sightings, []).detail or none, []
        if self._pacing.unit != CALL and self._pacing.steps and not self._has_watched_backward:
            outcome.notes.append("Not checked: fallbacks in backward, which takes a third step.")
        return outcome

    def _measurements(self, was_stopped: bool) -> dict[str, list[Outcome]]:
        later = self._later or LaterSteps(self._backend)
        alive = [(tensor_kind(x), line) for born, line in self._births for x in tensors_in(born())]
        peak = later.peak_bytes or self._backend.peak_memory()
        memory = Outcome(status=None, detail="Not measured: the backend has no counter.")
        if peak:
            size = f"{peak / 2**20:,.1f} MiB" if peak >= 2**20 else f"{peak / 2**10:,.0f} KiB"
            memory = Outcome(status=None, detail=f"A peak of {size}.", metrics={"peak_bytes": peak})
        speed = later.speed(self._pacing.unit)
        return {m.LEAKS: [later.leaks(alive, not was_stopped)], m.MEMORY: [memory], m.SPEED: [speed]}
