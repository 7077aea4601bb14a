"""Follows one process of a running program: hands its calls and passes to the checks, and gathers what they find."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import leaves, tensors_in
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.fallback import watcher_for
from pytest_amdgpu.checks.leaks import tensor_kind
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.checks.streams import is_capturing
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.call_log import CallLog
from pytest_amdgpu.program.compiled_graphs import CompiledGraphs
from pytest_amdgpu.program.device_errors import DeviceErrors, FailedCall
from pytest_amdgpu.program.each_call import EachCall, Thread
from pytest_amdgpu.program.interception import paused
from pytest_amdgpu.program.later_steps import FIRST_STEPS, LaterSteps
from pytest_amdgpu.program.non_finite import NonFinite
from pytest_amdgpu.program.steps import StepCount, Work
from pytest_amdgpu.results.outcomes import Outcome

_INSPECTED_CALLS, _MOST_HUNTS = 20_000, 3
"""Overflow depends on the values, so repeats are inspected for it too: in a model's first calls, and after a NaN."""


class Process(Protocol):
    """What the observer needs of the process around it."""

    @property
    def backend(self) -> Backend: ...
    def open_log(self) -> CallLog: ...
    def note_use(self) -> None: ...
    def save(self) -> None: ...
    def stop(self) -> NoReturn: ...


class _Here(threading.local):
    thread: Thread | None = None


HERE = _Here()
"""Its `thread` is None in a prediction, which needs no dispatch mode, and in autograd's own threads."""


class Observer:
    """Connects the checks to the calls and passes of one process, and gathers their outcomes."""

    def __init__(self, request: m.Request, process: Process) -> None:
        self._request, self._process, self.open_log = request, process, process.open_log
        self.calls = EachCall(self, request.device == "cpu", request.checks_values)
        self.errors = DeviceErrors(self.calls)
        self.graphs = CompiledGraphs(process.save)
        self.count = StepCount()
        self.fallbacks = Fallbacks(wants_names=False)
        self._non_finite = NonFinite()
        self._later: LaterSteps | None = None
        self._measurements: dict[str, list[Outcome]] = {}
        self._pass_numbers, self._passes = itertools.count(1), 0
        self._uses: Counter[tuple[object, ...]] = Counter()
        self._names: dict[int, str] = {}
        self._phases: dict[str, None] = {}
        self._models: dict[str, None] = {}
        self._host_models: dict[str, None] = {}
        self._kinds_on_device: set[str] = set()
        self._host_backwards = self._hunts = 0
        self.is_inspecting, self._inspections = True, _INSPECTED_CALLS
        self._births: list[tuple[Callable[[], object], str]] = []
        self._is_noting_births = False
        self._checks_at_step = self._checks_at_backward = 0
        self._last_backward: Counter[tuple[str, str]] | None = None
        """The fallbacks of the last backward pass, until one has run without our mode."""
        self._has_run_a_plain_backward = False
        self._spurious_fallbacks: set[tuple[str, str]] = set()

    @property
    def backend(self) -> Backend:
        return self._process.backend

    # The program's calls

    def inspect(self, op: OpOverload, args: Any, kwargs: Any, result: Any, thread: Thread) -> None:
        if self.is_inspecting:
            self._inspect_next(self._inspections - 1)
        results = [result] if isinstance(result, Tensor) else tensors_in(result if result is not None else args[:1])
        has_half = self._request.checks_values and any(x.dtype == torch.float16 for x in results)
        given = list(leaves((args, kwargs))) if has_half or self._is_noting_births else []
        if has_half:
            self._non_finite.after_call(op, given, results, thread.modules.current)
        if self._is_noting_births and (made := [x for x in results if not any(x is y for y in given)]):
            place = user_place()
            self._births += [(weakref.ref(x), place) for x in made]

    def _inspect_next(self, calls: int) -> None:
        self._inspections = calls
        self._is_noting_births &= calls > 0
        self.is_inspecting = calls > 0

    def _hunt(self) -> None:
        self._hunts += 1
        if self._hunts <= _MOST_HUNTS:
            self._inspect_next(_INSPECTED_CALLS)
            self.calls.check_all_again()

    def after_check(self, is_wrong: bool) -> None:
        if is_wrong or self.calls.checks.bit_count() == 1:  # a pool's worker may be ended at any time
            self._process.save()

    def after_error(self, op: OpOverload, args: Any, kwargs: Any, error: Exception, thread: Thread) -> None:
        if self.errors.note_call(op, args, kwargs, error, thread):
            self._process.save()

    # The program's passes

    def layer(self, module: nn.Module, work: Work) -> Any:
        if not (thread := HERE.thread):
            return work()
        thread.modules.enter(self._names.get(id(module)) or type(module).__name__)
        try:
            return work()
        finally:
            thread.modules.leave()

    def model(self, model: nn.Module, inputs: object, on_device: bool, work: Work) -> Any:
        name = type(model).__name__
        if not on_device:
            self._host_models[name] = None
            self._passes += 1
            return work()
        self._process.note_use()
        self._note_model(model, name)
        output = self._run_pass(lambda: self.layer(model, work))
        self._phases.update({} if _is_training(model) and torch.is_grad_enabled() else {m.EVALUATION: None})
        if self._non_finite.has_float16:
            with paused():
                if self._non_finite.after_model(name, inputs, output):
                    self._hunt()
        if self._later:
            self._later.note_inputs(inputs)
        if self.count.unit == m.CALL and self.count.leads(model):
            self._step()
        return output

    def _note_model(self, model: nn.Module, name: str) -> None:
        self._models[name] = None
        if id(model) not in self._names:
            for path, module in nn.Module.named_modules(model, prefix=name):
                self._names.setdefault(id(module), path)
                self._kinds_on_device.add(type(module).__name__)
        use = type(model), len(model._modules), _is_training(model), torch.is_grad_enabled()
        self._uses[use] += 1
        if self._uses[use] == 1:
            self.calls.distinct.renew_allowances()
        if self._uses[use] < FIRST_STEPS:
            self._inspect_next(_INSPECTED_CALLS)
        elif not self._is_noting_births and not self._hunts:
            self._inspect_next(0)

    def backward(self, roots: object, on_device: bool, work: Work) -> Any:
        if not on_device and not self._models:
            self._host_backwards += 1
            self._passes += 1
            return work()
        self._count_in(m.BACKWARD)
        # Under a dispatch mode torch takes other formulas for some gradients, so one pass runs with the program's own.
        is_plain = self._last_backward is not None and self.calls.checks == self._checks_at_backward
        is_plain &= not self._request.collects_failures  # a failing call would end it there
        watcher, before = watcher_for(self.backend), self._fallbacks_so_far()
        with ExitStack() as around:
            if is_plain:
                around.enter_context(paused())
                around.enter_context(watcher.naming())
            self._run_pass(work)
        self._note_fallbacks_of_backward(self._fallbacks_so_far() - before, is_plain)
        self._phases[m.TRAINING] = None
        with paused():
            if self._request.checks_values and self._non_finite.after_backward(roots):
                self._hunt()
                self._process.save()
        self._checks_at_backward = self.calls.checks
        if self.count.unit == m.BACKWARD:
            self._step()
        return None

    def _note_fallbacks_of_backward(self, found: Counter[tuple[str, str]], is_plain: bool) -> None:
        if is_plain:
            self._spurious_fallbacks = (self._last_backward or Counter()).keys() - found.keys()
            self._has_run_a_plain_backward = True
        self._last_backward = None if self._has_run_a_plain_backward or not HERE.thread else found

    def _fallbacks_so_far(self) -> Counter[tuple[str, str]]:
        watcher_for(self.backend).hand_out()
        return self.fallbacks.calls.copy()

    def _run_pass(self, work: Work) -> Any:
        self._passes += 1
        self._mark_pass(next(self._pass_numbers))
        try:
            return work()
        except Exception as error:
            self.errors.note_broken_pass(error, self.backend)
            raise
        finally:
            self._mark_pass(0)

    def _mark_pass(self, number: int) -> None:
        if HERE.thread:
            HERE.thread.current_pass = number

    def optimizer_made(self) -> None:
        self._count_in(m.UPDATE)

    def before_update(self) -> None:
        self._passes += 1
        self._mark_pass(next(self._pass_numbers))

    def after_update(self, optimizer: object) -> None:
        self._mark_pass(0)
        self._non_finite.after_step()
        if self.count.leads(optimizer):
            self._step()
        self._checks_at_backward = self.calls.checks

    def after_scaler_update(self) -> None:
        self._non_finite.after_scaler_update()

    # Its steps

    def _count_in(self, unit: str) -> None:
        if self.count.count_in(unit):
            self._later = None

    def _step(self) -> None:
        self.count.steps += 1
        self.calls.step += 1
        self.errors.note_step()
        if HERE.thread:
            HERE.thread.modules.forget_older_nodes()
        # What the second step makes and keeps is what piles up. The first also makes an optimizer's state.
        if self.count.steps == 1:
            self._births = []
            self._inspect_next(_INSPECTED_CALLS)
        self._is_noting_births = self.count.steps == 1
        if (self._models or self.calls.calls) and not is_capturing(self.backend.device):
            self._measure()
        if self.count.steps == self._request.program.steps:
            self._process.stop()

    def _measure(self) -> None:
        watcher_for(self.backend).hand_out()
        has_checked, self._checks_at_step = self.calls.checks != self._checks_at_step, self.calls.checks
        if has_checked and (self.count.unit != m.CALL or not torch.is_grad_enabled() or self._later):
            self.calls.settle()
        with paused():
            if self._later and self._later.step(has_checked):
                self.conclude_measurements(has_ended=False)
            elif not self._later and self.count.steps >= FIRST_STEPS:
                self._later = LaterSteps(self.backend)

    # What came of it

    def conclude_measurements(self, has_ended: bool) -> None:
        """Only in one of the program's own threads, since it asks the backend."""
        later = self._later or LaterSteps(self.backend, freezes=False)
        alive = [(tensor_kind(x), line) for born, line in self._births for x in tensors_in(born())]
        self._measurements = {
            m.LEAKS: [later.leaks(alive, has_ended, self.calls.most_joined)],
            m.MEMORY: [later.memory()],
        }
        if self._request.checks_values:
            self._measurements[m.SPEED] = [later.speed(self.count.unit)]

    @property
    def memory_is_growing(self) -> bool:
        return bool(self._later and self._later.is_growing)

    def coverage(self) -> m.Coverage:
        calls, graphs = self.calls.coverage(), self.graphs
        return replace(
            calls,
            unchecked=[*calls.unchecked, *(("torch.compile", *gap) for gap in graphs.unchecked.items())],
            compiled_calls=graphs.calls,
            compared_graphs=graphs.compared,
            passes=self._passes,
            news=calls.distinct + len(self._uses) + graphs.compared,
            phases=list(self._phases),
            models=list(self._models),
            host_models=[name for name in self._host_models if name not in self._kinds_on_device],
            host_backwards=self._host_backwards,
        )

    def seen_fallbacks(self) -> list[tuple[str, str, int]]:
        calls = self.fallbacks.calls.items()
        return [(*site, count) for site, count in calls if site not in self._spurious_fallbacks]

    def outcomes(self, fatal: list[FailedCall | None]) -> list[Outcome]:
        """`fatal` has the calls whose errors are reported as endings."""
        sections = {
            m.WRONG_OPS: self.calls.wrong_ops(),
            m.COMPILED: list(self.graphs.wrong.values()),
            m.ERRORS: self.errors.caught(fatal),
            **(self._non_finite.outcomes() if self._request.checks_values else {}),
            **self._measurements,
        }
        return [replace(outcome, family=family) for family, outcomes in sections.items() for outcome in outcomes]


def _is_training(model: nn.Module) -> bool:
    return getattr(model, "training", False)  # a frozen TorchScript module has no such flag
