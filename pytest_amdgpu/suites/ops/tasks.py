"""The worker's side of the ops suite."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import torch
from msgspec.structs import replace

from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.numerics.tracing import OpRecorder
from pytest_amdgpu.process.steps import Announce, Context, Step, unannounced
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops import script
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.conditions import Conditions, conditions_of, is_ordinary
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, observe
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.families.seeds import Seeds
from pytest_amdgpu.suites.ops.shrinking import smallest_failure
from pytest_amdgpu.suites.ops.verdict import Trial

_TRACED = {("opinfo", ""): 4, ("models", ""): 4, ("forms", "in-place"): 1, ("forms", "out="): 1}
_TELLING_SIZES = range(1 << 12, 1 << 16)

entries()  # made before the template forks, so that a restart does not pay for it


def plan_uncatalogued() -> Iterator[Step]:
    """Yields the step that lists the ops that the catalogue lacks."""
    yield Step(lambda: Outcome(status=None, notes=sorted(entries().keys() - catalogue().keys())), advisory=True)


def plan_cell(context: Context, cell: OpCell) -> Iterator[Step]:
    """Yields a step for each case of a cell, or one that says why none applies."""
    entry = entries().get(cell.name)
    if entry is None or cell.dtype not in (entry.backward_dtypes if cell.backward else entry.dtypes):
        yield Step(partial(Outcome, status="not_applicable", detail=_why_not(entry, cell.name, cell.dtype)))
        return
    torch.set_num_threads(1)  # the tensors are small, and the reference should not depend on the machine
    with without_tf32():
        seeds = seeds_for(cell, context.planning)
        if not seeds.samples or not seeds.first_valid:
            detail = f"There is no reference: {seeds.rejection or 'it has no samples for the CPU'}"
            yield Step(partial(Outcome, status="not_applicable", detail=detail))
            return
        yield from _steps(context, seeds, cell.families)


def plan_explanation(context: Context, cell: OpCell, index: int, on_device: bool) -> Iterator[Step]:
    """Finds the smallest input of a failing case's kind, and writes its script."""
    torch.set_num_threads(1)
    with without_tf32():
        seeds = seeds_for(cell)
        _, _, case = next(itertools.islice(cases_for(seeds, cell.families), index, None))
        yield Step(partial(_explain, context, seeds, case, on_device), advisory=True)


def seeds_for(cell: OpCell, announce: Announce = unannounced) -> Seeds:
    """Prepares the samples from which a cell's cases are derived."""
    partners = [getattr(torch, name) for name in cell.partners]
    entry, dtype = entries()[cell.name], getattr(torch, cell.dtype)
    return Seeds(entry, dtype, cell.backward, cell.depth, partners, cell.avoided, announce)


def _why_not(entry: Entry | None, name: str, dtype: str) -> str:
    if entry is None:
        return (
            "torchvision is not installed, or does not load." if "torchvision" in name else "This torch lacks the op."
        )
    if not entry.dtypes:
        return "It does not run on both the CPU and GPUs in any of the tested dtypes."
    return f"There is no reference: in this torch the CPU lacks it in {dtype}."


def _steps(context: Context, seeds: Seeds, families: Sequence[str]) -> Iterator[Step]:
    backend = context.backend
    traced: Counter[tuple[str, str]] = Counter()
    distributions: Counter[tuple[str, str, bool]] = Counter()

    is_small = seeds.depth != "full"
    has_ordinary_samples = any(map(is_ordinary, seeds.samples))

    def prepare(trial: Trial) -> str | None:
        label = trial.case.describe(trial.entry.name)
        return label if label not in seeds.avoided and trial.prepare() else None

    def prepare_again(trial: Trial) -> str | None:
        return "" if trial.accepted or (not trial.rejection and prepare(trial)) else None

    @lru_cache(maxsize=1)  # a step is described, and then run
    def conditions(case: Case) -> Conditions:
        return conditions_of(seeds.entry, case)

    def describe(case: Case) -> list[str]:
        return conditions(case).words

    def run(trial: Trial, family: str, kind: str) -> Outcome:
        # It takes dozens of calls, so it is spent on a small case of each kind, and one large enough to tell.
        affordable = False
        if trial.is_random:
            budget = (family, kind, trial.result_size in _TELLING_SIZES)
            distributions[budget] += 1
            affordable = trial.result_size < _TELLING_SIZES.stop and distributions[budget] <= (1 if kind else 3)
        outcome = trial.run(backend, check_distribution=affordable)
        if family == seeds.entry.source and (is_ordinary(trial.case) or not has_ordinary_samples):
            return replace(outcome, options=conditions(trial.case).options)
        return outcome

    to_trace = []
    left_out: list[str] = []
    for family, kind, case in cases_for(seeds, families):
        trial = Trial(seeds.entry, case)
        yield Step(
            partial(run, trial, family, kind),
            family,
            kind,
            partial(prepare, trial),
            conditions=partial(describe, case) if family == seeds.entry.source else list,
            prepares_briefly=is_small,
        )
        if not trial.accepted and trial.left_out and trial.left_out not in left_out:
            left_out.append(trial.left_out)
        traced[family, kind] += 1
        if traced[family, kind] <= _TRACED.get((family, kind), 1 if len(traced) == 1 else 0):
            to_trace.append((family, kind, trial))
    # These come last, so that a case's index is its step's.
    yield Step(partial(Outcome, status=None, notes=left_out), advisory=True)
    for family, kind, trial in to_trace:
        trace = partial(_trace, seeds.entry.as_tested, trial.case, backend.device)
        yield Step(trace, family, kind, partial(prepare_again, trial), advisory=True, prepares_briefly=is_small)


def _trace(entry: Entry, case: Case, device: torch.device) -> Outcome:
    """A separate run, since a dispatch mode changes which backward formulas autograd uses."""
    recorder = OpRecorder()
    with contextlib.suppress(Exception):
        observe(entry, case, device, watch=lambda: recorder)
    return Outcome(status=None, aten_ops=sorted(recorder.ops))


def _explain(context: Context, seeds: Seeds, case: Case, on_device: bool) -> Outcome:
    entry = seeds.entry
    trial = Trial(entry, case)
    outcome = _trace(entry.as_tested, case, CPU)
    if on_device:
        trial, again = smallest_failure(context, trial, seeds.contract)
        outcome = Outcome(status=None)
        if again.status not in ("pass", None):
            outcome = Outcome(status=None, detail=again.detail, label=trial.case.describe(entry.name))
    return replace(outcome, script=script.write(entry, trial.case, trial.mismatch, context.backend))
