"""The worker's side of the kernels suite."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.checks.fallback import watch_fallbacks
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.numerics.limits import HELPFUL_SPEEDUP
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.numerics.tracing import OpRecorder
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.kernels import script, sizing, slowness
from pytest_amdgpu.suites.kernels.judging import Flaw, result_forms
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.sizing import Work
from pytest_amdgpu.suites.kernels.trial import Trial
from pytest_amdgpu.workarounds.advice_trials import routes_for_speed
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.wording import ROUTE_WORDS

_CASE = ("shapes", "realistic")
"""As the ops suite calls such cases, so that a fault which both meet is one finding."""
_LONG_SECONDS, _LAGGING = 1.0, 10
"""A larger call is left out if it would take longer than this, after one that took so many times its floor."""
_BRIEF_SECONDS = 0.02
_LONG_SEARCH_SECONDS = 2.0
_TRIES_FOR_QUIET = 3


@contextlib.contextmanager
def _conditions(setting: Setting) -> Iterator[None]:
    threads = torch.get_num_threads()
    if setting.on_host:  # on a busy machine, threads that wait for one another make times erratic
        torch.set_num_threads(1)
    try:
        with without_tf32():
            yield
    finally:
        torch.set_num_threads(threads)


def plan_speed(context: Context, dtype: str, setting: Setting) -> Iterator[Step]:
    """Yields the step that measures the device's arithmetic rate and bandwidth."""

    def run() -> Outcome:
        speed = slowness.measure_speed(context, dtype, setting.memory_bytes)
        return Outcome(status="pass", metrics=msgspec.to_builtins(speed))

    with _conditions(setting):
        yield Step(run)


def plan_layer(context: Context, rungs: Sequence[Work], setting: Setting) -> Iterator[Step]:
    """Yields the steps that run a layer, judge it, and look for a workaround if it is slow."""
    layer = _Layer(context, rungs, setting)
    with _conditions(setting):
        yield Step(layer.run, *_CASE, prepare=lambda: str(rungs[-1].shape))
        yield Step(layer.verdict, *_CASE, prepare=layer.check)
        yield Step(layer.seek_remedy, prepare=lambda: "" if layer.slow_seconds else None, advisory=True)
        yield Step(partial(_trace, context, rungs[-1]), prepare=lambda: "" if layer.trial else None, advisory=True)
    layer.trial = None
    context.backend.empty_cache()


def plan_description(context: Context, work: Work) -> Iterator[Step]:
    """Yields the step that lists a layer's ops on the CPU and writes its script, without running it on the device."""

    def run() -> Outcome:
        cpu = Cpu()
        cpu.device = cpu.open(0)
        return replace(_trace(Context(cpu), work), script=script.for_incident(context.backend, work))

    yield Step(run, advisory=True)


def _trace(context: Context, work: Work) -> Outcome:
    """A separate, small run, since a dispatch mode changes which backward formulas autograd uses."""
    recorder = OpRecorder()
    with contextlib.suppress(Exception):
        trial = Trial(context, sizing.smallest(work))
        with recorder:
            trial.call()
    return Outcome(status=None, aten_ops=sorted(recorder.ops))


class _Layer:
    """The device's calls and the host's check are separate steps, so that only the former are under a short limit."""

    def __init__(self, context: Context, rungs: Sequence[Work], setting: Setting) -> None:
        self.context, self.rungs, self.setting = context, rungs, setting
        self.trial: Trial | None = None
        self.flaws: list[Flaw] = []
        self.notes: list[str] = []
        self.fallbacks = Fallbacks()
        self.slow_seconds = 0.0

    def run(self) -> Outcome:
        for work, larger in zip(self.rungs, [*self.rungs[1:], None], strict=True):
            trial = Trial(self.context, work)
            with watch_fallbacks(self.context.backend, self.fallbacks):
                trial.run_on_dirt()
            trial.run_on_dirt()
            if larger is None or self._would_take_long(trial, larger):
                break
        self.trial = trial
        notes = [sizing.shrinking_note(self.rungs[-1], work, "since this kernel takes long here")] if larger else []
        return self.fallbacks.added_to(Outcome(status=None, placement="device", notes=notes))

    def _would_take_long(self, trial: Trial, larger: Work) -> bool:
        speed, work = self.setting.speed, trial.work
        lagging = _LAGGING * max(work.flops / speed.float32_flops, work.bytes_moved / speed.bytes) if speed else 0
        return min(trial.seconds) > max(lagging, _LONG_SECONDS * work.flops / larger.flops)

    def check(self) -> str | None:
        if self.trial is None:
            return None
        self.flaws = self.trial.flaws()
        if self._sums_in_half(self.trial.work):
            self.flaws = [flaw for flaw in self.flaws if not flaw.result or flaw.cause != Cause.WRONG_VALUES]
            self.notes.append("Its parameters' gradients were not compared: the CPU sums them in half precision.")
        return str(self.trial.work.shape)

    def _sums_in_half(self, work: Work) -> bool:
        """PyTorch's own kernel for the CPU does, so over thousands of rows it is several percent off."""
        on_cpu = self.context.backend.device.type == "cpu" or bool(self.fallbacks.ops)
        return on_cpu and work.shape.op == "layer_norm" and work.backward and work.dtype != "float32"

    def verdict(self) -> Outcome:
        assert self.trial
        trial, work = self.trial, self.trial.work
        outcome = Outcome(status="pass", notes=list(self.notes), metrics={"shape": str(work.shape)})
        if self.flaws:
            flaw = self.flaws[0]
            outcome = replace(outcome, script=script.for_flaw(self.context.backend, work, flaw))
            return outcome.failed(flaw.cause, f"The {list(result_forms(work))[flaw.result]} {flaw.words}.")
        if speed := self.setting.speed:
            seconds = min(trial.seconds)
            if seconds < _BRIEF_SECONDS and not self.setting.on_host:  # one call would be mostly its launch
                seconds = min(seconds, slowness.best_seconds(self.context, lambda: trial.call()[0]))
            if seconds > slowness.slow_beyond(work, speed):
                outcome = self._judge_slowness(trial, outcome)
                seconds = min(trial.seconds)
            search = max(trial.seconds[0] - seconds, 0.0)
            floor = speed.floor(work)
            outcome = outcome.with_metrics(
                {
                    "seconds": seconds,
                    "search_seconds": search,
                    "floor_seconds": floor,
                    "share_of_floor": floor / seconds,
                }
            )
            if search > max(_LONG_SEARCH_SECONDS, seconds):
                note = f"The first call spent {search:.3g} s more, to search for a kernel or compile one."
                outcome = replace(outcome, notes=[*outcome.notes, note])
        return outcome

    def _judge_slowness(self, trial: Trial, outcome: Outcome) -> Outcome:
        speed, work = self.setting.speed, trial.work
        assert speed
        limit, floor = slowness.slow_beyond(work, speed), speed.floor(work)
        excuse = "it ran on the CPU" if self.fallbacks.ops or self.fallbacks.unnamed else self.setting.no_verdict
        excuse = excuse or self._time_in_quiet(trial, limit)
        seconds = min(trial.seconds)
        if seconds <= limit:
            return outcome
        taken = f"A call takes {seconds:.3g} s, {seconds / floor:,.0f} times this device's floor of {floor:.2g} s."
        if excuse:
            return replace(outcome, notes=[*outcome.notes, f"{taken} That is no verdict, since {excuse}."])
        self.slow_seconds = seconds
        search = max(trial.seconds[0] - seconds, 0.0)
        rates = f"{max(speed.flops, speed.float32_flops) / 1e9:,.0f} GFLOP/s and {speed.bytes / 1e9:,.1f} GB/s"
        detail = f"{taken} The floor is from its own {rates}. The first call's search, {search:.2g} s, is not counted."
        outcome = outcome.failed(Cause.TOO_SLOW, detail, "slow")
        return replace(outcome, script=script.for_slowness(self.context.backend, work, limit))

    def _time_in_quiet(self, trial: Trial, limit: float) -> str:
        """Times one more call, between two signs that nothing else is at work. Returns why it could not."""
        assert self.setting.speed
        why_disturbed = partial(slowness.why_disturbed, self.context, self.setting.speed, self.setting.memory_bytes)
        for _ in range(_TRIES_FOR_QUIET):
            if not (excuse := why_disturbed()):
                trial.timed_call()
                if trial.seconds[-1] <= limit or not (excuse := why_disturbed()):
                    break
        return excuse

    def seek_remedy(self) -> Outcome:
        """The first route that makes a slow call fast, and leaves its results right."""
        assert self.trial
        trial, device = self.trial, self.trial.context.backend.device.type
        for route, rules in routes_for_speed(trial.call, device).items():
            with contextlib.suppress(Exception), applied(rules, device, on_trial=True):  # the device may refuse it
                trial.timed_call()
                results, seconds = [result.cpu() for result in trial.timed_call()], trial.seconds[-1]
                if seconds * HELPFUL_SPEEDUP < self.slow_seconds and not trial.flaws([results]):
                    times = f"a call then took {seconds:.2g} s in place of {self.slow_seconds:.2g} s"
                    return Outcome(status=None, metrics={"workaround": f"{ROUTE_WORDS[route]}: {times}."})
        return Outcome(status=None, notes=["None of the settings that were tried made it faster."])
