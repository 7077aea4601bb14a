"""The fallback suite: which aten ops of a workload or an optimizer run on the CPU, where, and at what cost."""

import inspect
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, TypedDict

import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.advice import advice_for
from pytest_amdgpu.checks.fallback import generic_fallbacks, watch_fallbacks
from pytest_amdgpu.checks.modules import RANGE_PREFIX, ModuleTracker
from pytest_amdgpu.checks.placement import Fallbacks, Span, kernel_name
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import MUON, OPTIMIZER
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Status
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.workload import Workload
from pytest_amdgpu.workarounds import advice_trials

_OPTIMIZER_STEPS = 3
# At the usual rate these move a weight by so little that rounding the weight would be much of the update.
_RATES = {"Adadelta": 1.0, "LBFGS": 0.2}
# torch's own refusal, before the device is asked; as for Adagrad on ROCm and CUDA in older versions.
_NOT_FUSED_HERE = "`fused=True` requires all the params to be floating point Tensors of supported devices"
_PATHS: dict[str, dict[str, bool]] = {
    "": {},
    "foreach": {"foreach": True},
    "for_loop": {"foreach": False},
    "fused": {"fused": True},
}


UNNAMED = "(not named by the backend)"


class Site(TypedDict):
    op: str
    module: str
    calls: int
    seconds: float


class Watch:
    """Watches one phase of the steps that it is told to count, and times the rest."""

    def __init__(self, backend: Backend, phase: str, model: torch.nn.Module | None = None) -> None:
        self.backend, self.phase = backend, phase
        self.found, self.earlier, self.tracker = Fallbacks(), Fallbacks(), ModuleTracker(model)
        self.seconds = 0.0

    def run(self, phase: str, work: Callable[[], Any]) -> Any:
        with watch_fallbacks(self.backend, self.found) if phase == self.phase else nullcontext():
            start = time.perf_counter()
            result = work()
            self.backend.synchronize()
            self.seconds += time.perf_counter() - start
        return result

    def restart_clock(self) -> None:
        """The first step compiles kernels and makes state. Its fallbacks count, but its times would mislead."""
        self.earlier, self.found, self.seconds = self.found, Fallbacks(), 0.0

    def outcome(self, work: Callable[[], Outcome | None], detailed: bool) -> Outcome:
        try:
            with self.tracker.attached(ranges=True):
                outcome = work() or Outcome(status="pass")
            outcome = replace(outcome, placement="device")
        except Exception as error:
            outcome = raised(self.backend, error)
        outcome = self.found.added_to(outcome)
        outcome = self.earlier.added_to(outcome)
        if detailed and outcome.status in ("pass", "mismatch"):
            sites = fallback_sites(self.found, self.tracker)
            share = min(sum(site["seconds"] for site in sites) / self.seconds, 1.0)
            detail = outcome.detail or "\n".join(map(_describe, sites[:10]))
            outcome = replace(outcome, detail=detail, metrics={"fallbacks": sites, "fallback_share": share})
        return outcome


def _describe(site: Site) -> str:
    where = f", in {site['module']}" if site["module"] else ""
    return f"{site['op']} ran on the CPU {site['calls']} times a step{where}"


def plan_workload(context: Context, workload: Workload, phase: str) -> Iterator[Step]:
    """Yields the steps that watch one phase of a workload for ops that run on the CPU."""

    def case(shrinks: tuple[int, ...], mode: str, detailed: bool) -> Outcome:
        runner = Runner(workload, context.backend.device)
        watch = Watch(context.backend, phase, runner.model)

        def steps() -> None:
            for number, shrink in enumerate(shrinks):
                context.alive()
                if number == 1:
                    watch.restart_clock()
                batch = runner.place(workload.batch(shrink=shrink))
                if phase == "inference":
                    watch.run(phase, partial(runner.infer, batch, getattr(torch, mode)))
                else:
                    _training_step(watch, runner, batch)

        return watch.outcome(steps, detailed)

    mode = "no_grad" if phase == "inference" else "enable_grad"
    statuses: list[Status | None] = []
    yield _step(context, partial(case, (0, 0), mode, True), "shapes", "fixed", statuses)
    if phase != "optimizer" and not workload.has_fixed_shapes:
        yield _step(context, partial(case, (1, 3), mode, False), "shapes", "changing", statuses)
    if phase == "inference":
        yield _step(context, partial(case, (0,), "enable_grad", False), "modes", "grad", statuses)
        yield _step(context, partial(case, (0,), "inference_mode", False), "modes", "inference_mode", statuses)


def _training_step(watch: Watch, runner: Runner, batch: Any) -> None:
    loss = watch.run("forward", partial(runner.forward, batch))
    phase = "backward"
    try:
        watch.run(phase, partial(runner.backward, loss))
        watch.run(phase := "optimizer", runner.update)
    except Exception:
        # A later phase runs only to give the step's time. Its own cell reports its failure.
        if watch.phase in (phase, "optimizer"):
            raise


def plan_optimizer(context: Context, name: str, path: str) -> Iterator[Step]:
    """Yields the step that watches one implementation of an optimizer for ops that run on the CPU."""
    kind = getattr(torch.optim, name, None)
    if kind is None or not _PATHS[path].keys() <= inspect.signature(kind).parameters.keys():
        yield Step(partial(Outcome, status="not_applicable", detail="This torch lacks this optimizer, or this path."))
        return
    options: dict[str, Any] = {"lr": _RATES.get(name, 0.01), **_PATHS[path]}
    if name in ("SGD", "RMSprop"):
        options["momentum"] = 0.9
    if name == "LBFGS":
        options["max_iter"] = 2

    def case() -> Outcome:
        watch = Watch(context.backend, "optimizer")

        def steps() -> Outcome | None:
            # The CPU has no fused kernel in every version, and the plain loop is the definition anyway.
            expected = _updates(kind, {k: v for k, v in options.items() if k not in _PATHS[path]}, None)
            try:
                difference = compare(_updates(kind, options, watch), expected, MUON if name == "Muon" else OPTIMIZER)
            except RuntimeError as refusal:
                if _NOT_FUSED_HERE not in str(refusal):
                    raise
                return Outcome(status="not_applicable", detail="This torch has no fused form of it for this device.")
            if difference.is_wrong:
                return failure(Cause.WRONG_OPTIMIZER_STEP, f"The update {difference.words}.")
            return None

        return watch.outcome(steps, detailed=True)

    yield _step(context, case, "", "", [])


def _updates(kind: Any, options: dict[str, Any], watch: Watch | None) -> torch.Tensor:
    """How far a few steps on a quadratic bowl move the weights. Gradients come from the CPU, to test the step alone."""
    device = watch.backend.device if watch else torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=generator) for shape in ((33, 7), (5, 65))]
    weights = [torch.nn.Parameter(start.to(device, copy=True)) for start in starts]
    optimizer = kind(weights, **options)

    def closure() -> torch.Tensor:
        hosts = [weight.detach().cpu() for weight in weights]
        for weight, host in zip(weights, hosts, strict=True):
            weight.grad = (host.to_sparse(1) if kind is torch.optim.SparseAdam else host).to(device, copy=True)
        return torch.stack([host.square().sum() / 2 for host in hosts]).sum()

    for number in range(_OPTIMIZER_STEPS):
        if watch and number == _OPTIMIZER_STEPS - 1:
            watch.restart_clock()
        closure()
        step = partial(optimizer.step, closure) if kind is torch.optim.LBFGS else optimizer.step
        watch.run("optimizer", step) if watch else step()
    return torch.cat([(weight.detach().cpu() - start).flatten() for weight, start in zip(weights, starts, strict=True)])


def _step(context: Context, case: Callable[[], Outcome], family: str, kind: str, statuses: list[Status | None]) -> Step:
    """`statuses` gathers those of the cell's cases. A model that does not run at all is not tried in other ways."""

    def run() -> Outcome:
        outcome = case()
        statuses.append(outcome.status)
        advice = advice_for(" ".join([outcome.detail, *outcome.fallback_ops]))
        if advice and advice.id in advice_trials.CAN_BE_TRIED:
            with advice_trials.following(advice.id, context.backend.device.type):
                again = case()
            cured = not any(re.search(advice.symptom, text) for text in (again.detail, *again.fallback_ops))
            if cured and again.status == "pass":
                return outcome.with_metrics({"workaround": f"{advice.fix} Tried on this device."})
        return outcome

    return Step(run, family, kind, lambda: None if statuses[:1] == ["unsupported"] else "")


def fallback_sites(found: Fallbacks, tracker: ModuleTracker) -> list[Site]:
    """The most costly first. On a GPU a fallback's time includes waiting for the work queued before it."""
    ops: Counter[str] = Counter()
    for (op, _), calls in found.calls.items():
        ops[op] += calls
    unnamed = ops.pop("", 0)
    by_kernel: dict[str, list[Span]] = defaultdict(list)
    for span in generic_fallbacks(found.spans):
        by_kernel[kernel_name(span.name)].append(span)
    # A fallback inside a kernel leaves no trace but its warning, so every call of that op is taken to be one.
    only_warned = {kernel_name(op) for op in ops} - by_kernel.keys()
    for span in found.spans:
        kernel = kernel_name(span.name)
        if kernel in only_warned and all(kernel_name(outer.name) != kernel for outer in span.ancestors()):
            by_kernel[kernel].append(span)
    sites: dict[tuple[str, str], Site] = {}
    for op, calls in ops.items():
        name, spans = op.removesuffix(".*"), by_kernel.pop(kernel_name(op), [])
        for span in spans:
            module = _module_of(span, tracker)
            site = sites.setdefault((name, module), Site(op=name, module=module, calls=0, seconds=0.0))
            site["calls"] += 1
            site["seconds"] += span.seconds
        if not spans:
            sites[name, ""] = Site(op=name, module="", calls=calls, seconds=0.0)
    if unnamed:
        sites[UNNAMED, ""] = Site(op=UNNAMED, module="", calls=unnamed, seconds=0.0)
    return sorted(sites.values(), key=lambda site: -site["seconds"])


def _module_of(span: Span, tracker: ModuleTracker) -> str:
    for outer in span.ancestors():
        if outer.name.startswith(RANGE_PREFIX):
            return outer.name.removeprefix(RANGE_PREFIX)
        if outer.parent and outer.parent.name.startswith("autograd::engine::evaluate_function"):
            return tracker.owner_of_node(outer.start.sequence_nr())
        if outer.name.startswith("Optimizer.step#"):
            return outer.name.partition("#")[2]
    return ""
