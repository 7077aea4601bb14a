"""Gives the user's own op the cases and the tolerances that the ops suite's get."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.numerics.compare import Policy, compare
from pytest_amdgpu.numerics.custom_kernels import OnlyCpuKernels
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.results.summary import kind_label
from pytest_amdgpu.suites.ops.case import Case, from_tensors
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, place
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.families.seeds import Seeds
from pytest_amdgpu.suites.ops.shrinking import smallest_failure
from pytest_amdgpu.suites.ops.verdict import Trial

Function = Callable[..., Any]
_SAMPLES = "models"
_FAMILIES = (_SAMPLES, "layout", "values", "shapes", "gradients", "grids")
_ENDS_SOME_BACKENDS = "rank above 8"
"""These cases run in the user's own process."""
_REFUSALS = ("AssertionError", "ValueError")
_ALIKE = Policy(element=1e-2, scale="nearby")
"""For two runs on the CPU, whose vectorised and scalar loops may round differently."""


def check_custom_op(backend: Backend, function: Any, samples: Any, reference: Function | None) -> list[Outcome]:
    """The first outcome words them all, and the others let a baseline tell one failing kind of case from another."""
    __tracebackhide__ = True
    name = getattr(function, "__name__", type(function).__name__)
    on_device, on_cpu = _callable(function, "function"), _callable(reference or function, "reference")
    outcomes: list[Outcome] = []
    by_dtype = _by_dtype(samples)
    if reference is None and backend.runs_triton:  # elsewhere no custom GPU kernel can be launched
        on_cpu = _kept_to_cpu_kernels(on_cpu, [case for cases in by_dtype.values() for case in cases])
    for dtype, cases in by_dtype.items():
        for seeds in _seeds(on_device, on_cpu, dtype, cases):
            outcomes += _run(backend, seeds, name, insists_on_gradients=any(map(_wants_gradients, cases)))
    return _worded(name, outcomes)


def _callable(function: Any, argument: str) -> Function:
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = function.apply
    if not callable(function):
        raise TypeError(f"{argument} has to be callable, and is a {type(function).__name__}.")
    return lambda *args: function(*args)  # so that no table takes it for an op of torch's with that name


def _kept_to_cpu_kernels(function: Function, samples: list[Case]) -> Function:
    """The function as its own reference. Raises TypeError if it would give CPU tensors to a GPU's kernel."""
    __tracebackhide__ = True
    guard, runs_under_guard = OnlyCpuKernels(), True

    def guarded(*args: Any) -> Any:
        with guard:
            return function(*args)

    for sample in samples:
        try:
            guarded(*place(_for_phase(sample, backward=False), CPU).args)
        except Exception:
            runs_under_guard = False  # such as torch.cond. If it can't run at all, that is said later
        with contextlib.suppress(Exception), guard, torch.enable_grad():
            outputs = tensors_in(function(*place(_for_phase(sample, backward=True), CPU).args))
            torch.autograd.backward([y.sum() for y in outputs if y.requires_grad])
    if guard.refused:
        raise TypeError(
            f"there is no reference, since {guard.refused} has no kernel that is known to be the CPU's. "
            "Give reference=, a function in plain torch that takes the same arguments."
        )
    return guarded if runs_under_guard else function


def _by_dtype(samples: Any) -> dict[torch.dtype, list[Case]]:
    given = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, torch.Tensor) else []
    cases = [from_tensors(tuple(sample), {}, False) for sample in given if isinstance(sample, tuple | list)]
    if not cases or len(cases) < len(given) or not all(case.operands for case in cases):
        raise TypeError("samples has to be a list of argument tuples, each with a tensor: [(torch.randn(4, 8),)].")
    by_dtype = defaultdict(list)
    for case in cases:
        dtypes = [operand.base.dtype for operand in case.operands]
        by_dtype[next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])].append(case)
    return by_dtype


def _wants_gradients(case: Case) -> bool:
    return any(operand.requires_grad for operand in case.operands)


def _for_phase(case: Case, backward: bool) -> Case:
    """Backward is for the tensors that require a gradient, or else for all that can."""
    chosen = [x for x in case.operands if (x.requires_grad if _wants_gradients(case) else x.base.is_floating_point())]
    changed = {x: replace(x, requires_grad=backward and x in chosen) for x in case.operands}
    return replace(case.swap(changed), backward=backward)


def _seeds(on_device: Function, on_cpu: Function, dtype: torch.dtype, cases: list[Case]) -> Iterator[Seeds]:
    __tracebackhide__ = True

    def samples(dtype: torch.dtype, backward: bool, limit: int | None) -> list[Case]:
        return [_for_phase(case, backward) for case in cases]

    entry = Entry("custom", on_cpu, samples, [short_name(dtype)], source=_SAMPLES, on_device=on_device)
    forward = Seeds(entry, dtype, False, "standard", ())
    for sample in forward.samples:
        if forward.results(sample) is None:
            raise TypeError(
                f"there is no reference for {sample.describe('')}: {forward.rejection}. "
                "Give reference=, a function in plain torch that takes the same arguments."
            )
    if all(_is_elementwise(forward, sample) for sample in forward.samples):
        entry = replace(entry, category="elementwise")
    yield Seeds(entry, dtype, False, "standard", ())
    if (backward := Seeds(entry, dtype, True, "standard", ())).first_valid:
        yield backward


def _is_elementwise(seeds: Seeds, case: Case) -> bool:
    """Then shuffling the inputs shuffles the results alike. Such an op is held to less, and gets more values."""
    shape, results = case.operands[0].value.shape, seeds.results(case) or []
    tensors = [*(operand.value for operand in case.operands), *results]
    if shape.numel() < 4 or not all(isinstance(x, torch.Tensor) and x.shape == shape for x in tensors):
        return False
    order = torch.randperm(shape.numel(), generator=torch.Generator().manual_seed(0))

    def shuffled(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten()[order].reshape(shape)

    def halved(tensor: torch.Tensor) -> torch.Tensor:
        """Or a softmax over everything would pass."""
        return shuffled(tensor).flatten()[::2]

    return all(
        (again := seeds.results(case.swap({x: x.holding(change(x.value)) for x in case.operands})))
        and not any(compare(y, change(x), _ALIKE).is_wrong for x, y in zip(results, again, strict=False))
        for change in (shuffled, halved)
    )


def _run(backend: Backend, seeds: Seeds, name: str, insists_on_gradients: bool) -> Iterator[Outcome]:
    failed: set[tuple[str, str]] = set()
    for family, kind, case in cases_for(seeds, _FAMILIES):
        trial = Trial(seeds.entry, case)
        if kind == _ENDS_SOME_BACKENDS or (family, kind) in failed or not trial.prepare():
            continue
        outcome = trial.run(backend, check_distribution=family == _SAMPLES)
        if outcome.code == Cause.NO_GRADIENT.code and not insists_on_gradients:
            yield Outcome(status=None, notes=["Not checked: gradients, since on the device it has none."])
            return
        label = "the samples" if family == _SAMPLES else kind_label(family, kind)
        is_refusal = outcome.status == "unsupported" or outcome.detail.startswith(_REFUSALS)
        if is_refusal and family != _SAMPLES:
            outcome = Outcome(status=None, notes=[f"It refuses some cases ({label})."])
        elif outcome.status not in ("pass", None):
            failed.add((family, kind))
            trial, again = smallest_failure(Context(backend), trial, seeds.contract)
            outcome = again if again.status in FAILING else outcome
            outcome = structs.replace(
                outcome,
                status=outcome.status if outcome.status in FAILING else "error",
                kind=f"{label}, backward" if seeds.backward else label,
                label=trial.case.describe(name),
            )
        yield outcome


def _worded(name: str, outcomes: list[Outcome]) -> list[Outcome]:
    notes = list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes))
    metrics: Metrics = {"cases": sum(outcome.status is not None for outcome in outcomes)}
    failures = [outcome for outcome in outcomes if outcome.status in FAILING]
    if not failures:
        return [Outcome(status="pass", notes=notes, metrics=metrics)]
    first = min(failures, key=lambda outcome: (outcome.kind != failures[0].kind, outcome.size))
    others = [outcome for outcome in failures if outcome is not first]
    kinds = list(dict.fromkeys(outcome.kind for outcome in others if outcome.kind != first.kind))
    lines = [f"{name} fails for {first.kind}: {first.detail}", f"The smallest case: {first.label}"]
    if kinds:
        lines.append(f"It fails in {counted(len(kinds), 'more kind')} of case: {'; '.join(kinds)}.")
    whole = structs.replace(first, detail="\n".join(lines), label="", notes=notes, metrics=metrics, size=0)
    return [whole, *(structs.replace(outcome, size=outcome.size + 1) for outcome in others)]
