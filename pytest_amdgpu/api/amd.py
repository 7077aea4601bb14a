"""The object that the `amd` fixture gives."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, cast

import torch
from msgspec.structs import replace

from pytest_amdgpu.api.half import HalfSource, in_half
from pytest_amdgpu.api.info import Info
from pytest_amdgpu.api.record import Record
from pytest_amdgpu.api.speed import Throughput
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks import placement
from pytest_amdgpu.checks.batches import replayable
from pytest_amdgpu.checks.current_device import as_current_device
from pytest_amdgpu.checks.fallback import Watcher, watcher_for
from pytest_amdgpu.checks.generators import keeping_generators
from pytest_amdgpu.checks.half_precision import ModelRun, check_half
from pytest_amdgpu.checks.leaks import measure_growth
from pytest_amdgpu.checks.model_copy import CPU, ModelSource, Subject, load
from pytest_amdgpu.checks.model_parity import compare_with_cpu
from pytest_amdgpu.checks.op_problems import further_problems
from pytest_amdgpu.checks.parity import OpFindings, check_each_op
from pytest_amdgpu.checks.parity_wording import parity_outcome
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.checks.timing import repeat_plainly, time_steps
from pytest_amdgpu.numerics.custom_kernels import custom_ops_on
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.prediction.ledger import Ledger, keeping
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome

_ROUNDS, _ROUND_SECONDS = 9, 0.1


def _each_op_aside(model: torch.nn.Module, work: Callable[[], object]) -> OpFindings:
    """Under a dispatch mode other ops run than the user's code would, so a prediction must not count them."""
    with keeping(Ledger(never_raises=True)):
        return check_each_op(model, work)


def _repeat_through(benchmark_fixture: Any, advance: Callable[[], None], rounds: int, steps: int) -> None:
    benchmark_fixture.pedantic(advance, rounds=rounds, iterations=steps)


class _WatchedBlock(ContextDecorator):
    """A class, so that a failure's traceback ends at the user's `with` and not inside contextlib."""

    def __init__(self, watcher: Watcher, conclude: Callable[[Fallbacks], None]) -> None:
        self._watcher, self._conclude = watcher, conclude
        self._watch = ExitStack()

    def __enter__(self) -> None:
        self._sightings = self._watch.enter_context(self._watcher.watching(Fallbacks()))

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self._watch.close()
        if error_type is None:
            self._conclude(self._sightings)


class Amd:
    """A device, and checks on it. They work on copies of a model, and restore the RNG and torch's flags."""

    def __init__(
        self,
        backend: Backend,
        describe: Callable[[], Info],
        record: Callable[[], Record] = Record,
        benchmark_fixture: Callable[[], Any] = lambda: None,
    ) -> None:
        self._backend, self._describe = backend, describe
        self._record, self._benchmark_fixture = record, benchmark_fixture

    def __repr__(self) -> str:
        return f"<Amd {self._backend.device}>"

    @property
    def device(self) -> torch.device:
        self._record().asked_for_device = True
        return self._backend.device

    @cached_property
    def info(self) -> Info:
        return self._describe()

    def synchronize(self) -> None:
        """Waits for the device's queued work."""
        self._backend.synchronize()

    def assert_matches_cpu(self, make_model: ModelSource, batch: Any, backward: bool = False) -> None:
        """Compares every output with the CPU's, and redoes each op there in higher precision.

        The failure names every wrong aten op, and the first one's module.
        """
        __tracebackhide__ = True
        with self._on_device(), without_tf32():
            parity = compare_with_cpu(load(make_model, "make_model"), batch, self.device, backward, _each_op_aside)
        self._record().outcomes += further_problems("matches_cpu", parity, self._backend)
        self._conclude("matches_cpu", parity_outcome(parity))

    def assert_fp16_safe(self, load_fp32: ModelSource, batch: Any, half: HalfSource | None = None) -> None:
        """Names the first module that overflows in half precision, even when the output is finite.

        `half` loads the half-precision model, or makes it from the float32 one. By default that is `.half()`.
        """
        __tracebackhide__ = True
        with self._on_device(), without_tf32(), custom_ops_on(self.device):
            model, batch = load(load_fp32, "load_fp32"), replayable(batch)
            twin, subject = Subject(model, batch, CPU, torch.float32), in_half(model, batch, self.device, half)
            runs = ModelRun(subject.model, subject.run), ModelRun(twin.model, twin.run)
            found = check_half(*runs, subject.input_dtype or torch.float16, _each_op_aside)
        outcome = found.outcome()
        if found.worst_output and math.isfinite(error := found.worst_output.difference.error):
            outcome = outcome.with_metrics({"max_output_error": error})
        self._conclude("fp16_safe", outcome)

    def check_op(
        self,
        function: Callable[..., Any],
        samples: Iterable[Sequence[Any]],
        reference: Callable[..., Any] | None = None,
    ) -> None:
        """Tests a custom op on the layouts, values, sizes and gradients that follow from `samples`, its arguments.

        `reference` runs on the CPU, and is by default the same function. The failure has the smallest failing case.
        """
        __tracebackhide__ = True
        from pytest_amdgpu.api.custom_op import check_custom_op

        with self._on_device(), without_tf32(), self._watcher.without_profiler():
            whole, *others = check_custom_op(self._backend, function, samples, reference)
        self._record().outcomes += [replace(outcome, family="check_op") for outcome in others]
        self._conclude("check_op", whole)

    def no_cpu_fallback(self, allow: str | Iterable[str] = ()) -> AbstractContextManager[None]:
        """Fails at the end of the block if an op ran on the CPU, unless `allow` or the baseline lists it."""
        self._record().asked_for_device = True
        allowed = [*placement.patterns(allow), *self._record().allowed_fallbacks]

        def conclude(sightings: Fallbacks) -> None:
            __tracebackhide__ = True
            self._record().used_device |= sightings.used_device
            self._conclude("no_cpu_fallback", placement.judge(sightings, allowed))

        return _WatchedBlock(self._watcher, conclude)

    def assert_no_leak(self, step: Callable[[], object], warmup: int = 20, steps: int = 80) -> None:
        """Fails if memory keeps growing after `warmup` steps. Growth has to last for seven times `steps`."""
        __tracebackhide__ = True
        with self._on_device(), self._watcher.without_profiler():
            growth = measure_growth(self._backend, step, warmup, steps)
        self._conclude("no_leak", growth.outcome().with_metrics({"growth_per_step": growth.growth_per_step}))

    def benchmark(self, step: Callable[[], object], items: float = 1) -> Throughput | None:
        """Times `step`, which handles `items` samples. Returns None where a time would mean nothing."""
        if not (isinstance(items, int | float) and 0 < items < math.inf):
            raise ValueError(f"items={items!r} is not the number of samples in a step. Give a number above 0.")
        fixture = self._benchmark_fixture()
        with self._on_device(), self._watcher.without_profiler():
            if self._backend.predicts or (fixture and fixture.disabled):
                if fixture:
                    fixture.skipped = True
                step()
                why = "a prediction has no throughput" if self._backend.predicts else "pytest-benchmark is disabled"
                self._conclude("benchmark", Outcome(status="pass", notes=[f"Not timed: {why}."]))
                return None
            fixture = None if fixture and fixture.stats else fixture  # it can be used once in a test
            repeat = partial(_repeat_through, fixture) if fixture else repeat_plainly
            timing = time_steps(self._backend, step, _ROUNDS, _ROUND_SECONDS, repeat=repeat)
        speed = Throughput(items / timing.median, timing.median, timing.step_seconds)
        figures = {"samples_per_second": speed.items_per_second, "batch_size": items}
        if fixture:
            fixture.extra_info.update(figures, device=self.info.name, evidence=self.info.evidence)
        metrics = cast(Metrics, {**figures, "step_seconds": speed.step_seconds, "round_seconds": speed.round_seconds})
        # The figures are right all the same, so it does not fail the user's test.
        notes = [timing.early_return] if timing.unfinished_share else []
        self._conclude("benchmark", Outcome(status="pass", metrics=metrics, notes=notes))
        return speed

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with as_current_device(self.device), keeping_generators(self.device):
            yield

    @property
    def _watcher(self) -> Watcher:
        return watcher_for(self._backend)

    def _conclude(self, check: str, outcome: Outcome) -> None:
        __tracebackhide__ = True
        self._record().used_device |= check != "no_cpu_fallback"  # which knows whether its block did anything
        self._record().add(check, outcome, self._backend.predicts)
