"""One case on the CPU and on the device, and the verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Literal

import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.fallback import watch_fallbacks
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.numerics.compare import Difference, as_real, compare_input, identical
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.results.causes import BY_CODE, Cause
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.ops import cpu_bugs, randomness, tolerance, traits
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.comparison import Reference
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import (
    CPU,
    Form,
    NothingToDifferentiate,
    Observation,
    observe,
    surroundings_name,
)

_MOST_DISTRIBUTIONS = 2


@dataclass(frozen=True)
class Mismatch:
    """The quantity of a case that is wrong on the device, and how."""

    check: Literal["form", "value", "untouched", "random"]
    quantity: str
    cause: Cause
    detail: str
    difference: Difference | None = None
    slack: float = 0.0


class Trial:
    """Runs one case on the CPU and then on the device, and compares the two."""

    def __init__(self, entry: Entry, case: Case) -> None:
        self.entry, self.case = entry, case
        self.mismatch: Mismatch | None = None
        self.is_random = False
        self.accepted = False
        self.rejection = ""
        self.left_out = ""
        """Why a case that the CPU accepts is not run, where the cell should say so."""
        self._expected = Observation()

    def prepare(self) -> bool:
        """Runs the case on the CPU. What the CPU refuses, an invalid index for one, never reaches the device."""
        if cpu_fault := cpu_bugs.known_cpu_fault(self.entry, self.case):
            self.rejection = cpu_fault
            self.left_out = _left_out(cpu_fault)
            return False
        state = _random_state()
        try:
            self._expected = observe(self.entry, self.case, CPU)
        except Exception as error:
            self.rejection = str(error).partition("\n")[0][:200]
            return False
        self.is_random = state != _random_state() and not traits.converges_despite_randomness(self.entry.name)
        self.rejection = self._expected.invalid
        self.accepted = not self.rejection
        return self.accepted

    @property
    def result_size(self) -> int:
        return max((value.numel() for value in self._expected.values.values()), default=0)

    def run(self, backend: Backend, check_distribution: bool = True) -> Outcome:
        fallbacks = Fallbacks()
        watch = partial(watch_fallbacks, backend, fallbacks)
        reference = Reference(self.entry, self.case, self._expected)
        try:
            actual = observe(
                self.entry.as_tested, self.case, backend.device, watch=watch, changed=self._expected.changed
            )
        except NothingToDifferentiate:
            outcome = failure(Cause.NO_GRADIENT, Cause.NO_GRADIENT.value)
        except Exception as error:
            outcome = raised(backend, error)
        else:
            self.mismatch = compare(actual, reference, self.is_random)
            if self.mismatch and self._was_an_unlucky_draw(backend.device, reference):
                self.mismatch = None
            if self.mismatch and (doubt := self._doubt(self.mismatch, actual, reference)):
                self.mismatch = None
                return Outcome(status=None, notes=[_left_out(doubt)])
            if self.is_random and check_distribution and not self.mismatch:
                self.mismatch = self._compare_distributions(backend.device, reference)
            errors: Metrics = {"max_abs_error": reference.max_abs_error, "max_rel_error": reference.max_rel_error}
            outcome = Outcome(status="pass", placement="device", metrics=errors)
            if self.mismatch:
                outcome = outcome.failed(self.mismatch.cause, self.mismatch.detail)
        outcome = fallbacks.added_to(outcome)
        # An empty input is the smallest of all, but says the least about a fault that other inputs show too.
        size = self.case.size if self.result_size or not self.case.operands else 1 << 40
        length = max((axis for operand in self.case.operands for axis in operand.value.shape), default=0)
        return replace(outcome, size=size, length=length)

    def _was_an_unlucky_draw(self, device: torch.device, reference: Reference) -> bool:
        """A random projection can be badly conditioned by chance. A fault shows with the next ones too."""
        if not traits.converges_despite_randomness(self.entry.name):
            return False
        again = partial(observe, self.entry, self.case, device, changed=self._expected.changed)
        try:
            return sum(compare(again(), reference) is None for _ in range(3)) >= 2
        except Exception:
            return False

    def _doubt(self, mismatch: Mismatch, actual: Observation, reference: Reference) -> str:
        """Why the fault may be the CPU's own."""
        name = mismatch.quantity
        if mismatch.check == "form" and not self.case.backward:
            ruled = cpu_bugs.forms_by_the_rules(self.entry, self.case)
            if name in ruled and ruled.items() <= actual.forms.items():
                return "the CPU's result has another dtype or shape than torch's own rules and the device give"
        if mismatch.check != "value" or self.case.form == "write_through":
            return ""
        if not self._reference_holds(name, reference):
            return "the CPU does not repeat its own result"
        if mismatch.difference and reference.is_outvoted(name, actual.values[name]):
            return "the CPU's kernel differs from torch's own decomposition of the op, with which the device agrees"
        return ""

    def _reference_holds(self, name: str, reference: Reference) -> bool:
        """Whether the CPU gives the same again, from plain copies. If not, the fault is the CPU's own."""
        views = [] if traits.reads_storage(self.entry.name) else [x for x in self.case.operands if x.views]
        plain = self.case.swap({x: x.holding(x.value) for x in views})
        try:
            again = observe(self.entry, plain, CPU, changed=self._expected.changed).values[name]
        except Exception:
            return True
        first = self._expected.values[name]
        return first.shape != again.shape or identical(first, again) or reference.is_near_cpu(name, again)

    def _compare_distributions(self, device: torch.device, reference: Reference) -> Mismatch | None:
        def runs(where: torch.device) -> Iterator[Observation]:
            while True:
                yield observe(self.entry, self.case, where, changed=self._expected.changed, values_only=True)

        def draw(source: Iterator[Observation], name: str) -> torch.Tensor:
            return as_real(next(source).values[name])

        # The same runs serve for the distribution of each result.
        names = list(self._expected.values)[:_MOST_DISTRIBUTIONS]
        for name, *shared in zip(names, tee(runs(CPU), len(names)), tee(runs(device), len(names)), strict=True):
            fresh = partial(draw, runs(CPU), name), partial(draw, runs(device), name)
            slack = tolerance.distribution_slack(reference.dtype_for(name))
            # Gradients are added up in no fixed order, so only forward results have to repeat exactly.
            if not self.case.backward and (problem := randomness.seeding_problem(*fresh)):
                return Mismatch("random", name, Cause.WRONG_SEEDING, f"{name} {problem}", slack=slack)
            on_cpu, on_device = (partial(draw, source, name) for source in shared)
            if problem := randomness.distribution_problem(on_cpu, on_device, slack):
                return Mismatch("random", name, Cause.WRONG_DISTRIBUTION, f"{name} {problem}", slack=slack)
        return None


def compare(actual: Observation, reference: Reference, is_random: bool = False) -> Mismatch | None:
    """The first thing that is wrong in what a device did."""
    expected = reference.native
    for name in (*expected.forms, *actual.forms):
        wanted, found = expected.forms.get(name), actual.forms.get(name)
        if wanted != found:
            detail = f"{name}: expected {wanted or 'nothing'}, got {found or 'nothing'}"
            return Mismatch("form", name, _form_cause(wanted, found), detail)
    if actual.invalid:
        return Mismatch("value", next(iter(expected.values)), Cause.WRONG_VALUES, f"Invalid result: {actual.invalid}")
    for name, value in expected.values.items():
        # What `out=` or an in-place form receives is the output, which has been judged by its invariants.
        is_judged_already = reference.entry.invariants.outputs and name in expected.changed
        if is_random or is_judged_already or identical(value, actual.values[name]):
            continue
        if (difference := reference.difference(name, actual.values[name])).kind:
            return _mismatch("value", name, BY_CODE[difference.kind], difference)
    for name, value in expected.untouched.items():
        if (difference := compare_input(actual.untouched.get(name, value), value)).is_wrong:
            surroundings = (surroundings_name(reference.case, operand) for operand in reference.case.operands)
            cause = Cause.WRITES_OUTSIDE_VIEW if name in surroundings else Cause.CHANGES_INPUT
            return _mismatch("untouched", name, cause, difference)
    return None


def _random_state() -> bytes:
    return torch.default_generator.get_state().numpy().tobytes()


def _left_out(reason: str) -> str:
    return f"Some cases were left out for want of a reference: {reason}."


def _form_cause(wanted: Form | None, found: Form | None) -> Cause:
    if wanted is None or found is None:
        return Cause.WRONG_RESULT_COUNT
    if wanted.kind != found.kind:
        return Cause.WRONG_DTYPE
    return Cause.WRONG_DEVICE if wanted.shape == found.shape else Cause.WRONG_SHAPE


def _mismatch(check: Literal["value", "untouched"], name: str, cause: Cause, difference: Difference) -> Mismatch:
    if not difference.wrong:  # so there is no element for the script to look at
        return Mismatch(check, name, cause, f"{name} {difference.words}")
    return Mismatch(check, name, cause, _words(name, difference), difference)


def _words(name: str, difference: Difference) -> str:
    def number(value: float) -> str:
        return f"{value:.12g}" if isinstance(value, float) else str(value)

    where = f" at {list(difference.index)}" if difference.index else ""
    allowed = f", allowed {difference.allowed:.2g}" if difference.allowed > 1e-30 else ""
    return (
        f"{name}{where}: expected {number(difference.expected)}, got {number(difference.actual)}{allowed}; "
        f"{difference.wrong} of {difference.total} wrong"
    )
