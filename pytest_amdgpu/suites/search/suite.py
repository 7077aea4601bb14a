"""The parent's side of the search: draws cases, has the worker judge them, and shrinks and keeps those that fail.

It imports no torch, and a case that kills the worker is shrunk like any other.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.outcomes import Outcome, deciding_case, to_cell
from pytest_amdgpu.results.support import as_working
from pytest_amdgpu.suites.calls.tasks import ReplayCalls
from pytest_amdgpu.suites.ops.suite import within_launch_limits
from pytest_amdgpu.suites.search import kept
from pytest_amdgpu.suites.search.building import Target
from pytest_amdgpu.suites.search.chains import chain
from pytest_amdgpu.suites.search.choices import Case, Draw, draw_case, most_after
from pytest_amdgpu.suites.search.shrinking import Shrinker, Trigger, Verdict
from pytest_amdgpu.suites.search.sources import GENERATORS, Source
from pytest_amdgpu.suites.search.tasks import FAMILY, CompileChain, DescribeSamples

CHAINS = "compiled_chains"
_CALLS = {"quick": 8, "standard": 40, "full": 400}
"""For each cell, if there is no budget."""
_CHAINS = {"quick": 1, "standard": 3, "full": 20}
_MOST_ELEMENTS = {"quick": 2**16, "standard": 2**25, "full": 2**25}
_MOST_ELEMENTS_IN_SOFTWARE = 2**19
"""A processor that stands in for a GPU would take so long over more that it would look hung."""
_LARGEST_BATCH = 8
_MOST_BUGS = 3
"""After so many different failures a cell's time is better spent on the next cell."""
_LEAST_SHRINKING_SECONDS, _MOST_SHRINKING_SECONDS = 10, 120
_SMALL_ERROR = 0.1
_NO_MEMORY = "the device lacked the memory"
_GOES_WRONG = (*FAILING, "unsupported")


@dataclass(frozen=True)
class Request:
    """What a run asks of one cell."""

    seed: int
    depth: str
    seconds: float
    """Infinite if there is no budget, and then the depth sets the number of calls."""
    report: Path


def measure(key: CellKey, device: Device, request: Request) -> Cell:
    """Searches for failing calls of one op, or failing chains, in one dtype, and returns the result."""
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal])
    search = (_ChainSearch if key.name == CHAINS else _CallSearch)(key, device, request)
    search.run()
    category = "" if key.name == CHAINS else catalogue()[key.name].category
    cell = to_cell(key, search.outcomes, category=category, flaky=search.flaky)
    # A device that refuses a few odd calls still has the op.
    return as_working(cell) if cell.status == "unsupported" and search.usual_call_works() else cell


class _Search:
    """What the two kinds of cell share: the seed, the time, and the kept failures."""

    def __init__(self, key: CellKey, device: Device, request: Request) -> None:
        self._key, self._request, self._supervisor = key, request, device.supervisor
        self._deadline, self._resets = time.monotonic() + request.seconds, device.supervisor.resets
        self._chance = random.Random(f"{request.seed} {key.id}")
        opened = device.detection.opened
        self._target = Target(key.dtype, key.phase == "backward", opened.device.startswith("cuda"))
        is_slow = opened.info.software and opened.info.evidence != "simulated"
        self._most = min(_MOST_ELEMENTS[request.depth], _MOST_ELEMENTS_IN_SOFTWARE if is_slow else 2**62)
        self._path = kept.path_for(key, request.report)
        self.outcomes: list[Outcome] = []
        self.flaky = False

    def run(self) -> None:
        raise NotImplementedError

    def usual_call_works(self) -> bool:
        return False

    @property
    def _has_reset(self) -> bool:
        """Nothing is tried again once the GPU has hung or been reset, since that may freeze a desktop."""
        return self._supervisor.resets > self._resets

    def _goes_on(self, made: int, without_budget: int) -> bool:
        if self._request.seconds == math.inf:
            return made < without_budget and not self._has_reset
        return (not made or time.monotonic() < self._deadline) and not self._has_reset

    def _note(self, text: str) -> None:
        self.outcomes.append(Outcome(status=None, notes=[text]))

    def _kept(self) -> list[kept.Kept]:
        try:
            return kept.load(self._path)
        except SetupError as error:
            self._note(f"Its kept failures were not tried: {error} Deleting the file loses only those.")
            return []

    def _keep(self, failure: kept.Kept) -> None:
        try:
            if not self._has_reset:
                kept.add(self._path, failure)
        except SetupError as error:
            self._note(f"A failure was not kept for next time: {error}")


class _CallSearch(_Search):
    """Searches the calls of one op."""

    _source: Source

    def __init__(self, key: CellKey, device: Device, request: Request) -> None:
        super().__init__(key, device, request)
        self._bugs: list[tuple[Outcome, Trigger]] = []
        self._left_out: Counter[str] = Counter()
        self._is_over = False

    def run(self) -> None:
        samples = []
        if self._key.name not in GENERATORS:
            answers = self._supervisor.run(DescribeSamples(self._key.name, self._key.dtype), confirm=False).outcomes
            answer = answers[0] if answers else Outcome(status=None)
            if not answer.metrics.get("cases"):
                detail = answer.detail or "The CPU crashes or hangs on its samples."
                self.outcomes.append(answer if answer.status else Outcome(status="not_applicable", detail=detail))
                return
            samples = [msgspec.json.decode(text, type=Call) for text in answer.notes]
        self._source = Source(self._key.name, self._target, samples)
        for failure in self._kept():
            # The file may be a stranger's, so it can't bring in another op or a larger call.
            if failure.around.name in self._source.ops if failure.around else not samples:
                case = Case.of(self._source.generator(failure.around), Draw(failure.choices))
                if case.cost <= 2 * _MOST_ELEMENTS["full"] and not self._has_reset:
                    self._try([(case, failure.around)], failure.seed)
        made, count = 0, _CALLS[self._request.depth]
        while (self._goes_on(made, count) or self._has_yet_to_judge(made)) and not self._is_over:
            numbers = range(made, made + min(made or 1, _LARGEST_BATCH))
            drawn = [self._source.draw(self._chance, min(self._most, most_after(number))) for number in numbers]
            self._try([each for each in drawn if each[0].cost <= 2 * self._most], self._request.seed)
            made += len(drawn)
        self._report_what_was_left_out()

    def _has_yet_to_judge(self, made: int) -> bool:
        """However short its time, a cell does not give up because the CPU refused its first few calls."""
        return made < _CALLS["standard"] and not any(outcome.status for outcome in self.outcomes)

    def usual_call_works(self) -> bool:
        passed = sum(outcome.status == "pass" for outcome in self.outcomes)
        return bool(passed) and all(trigger.conditions for _, trigger in self._bugs)

    def _replay(self, calls: list[Call], seed: int) -> dict[int, Outcome]:
        """The outcomes by the calls' positions. Those after a death have none."""
        result = self._supervisor.run(ReplayCalls(calls, seed, FAMILY))
        self.flaky |= result.flaky
        found = {}
        for outcome in result.outcomes:
            if outcome.family:
                found[outcome.index] = within_launch_limits(self._key.name, outcome)
            else:  # about the worker or the device, and no one call
                self.outcomes.append(outcome)
                self._is_over |= outcome.status is not None
        return found

    def _try(self, cases: Sequence[tuple[Case[Call], Call | None]], seed: int) -> None:
        found = self._replay([case.built for case, _ in cases], seed)
        for index, outcome in found.items():
            if outcome.code == Cause.OUT_OF_MEMORY.code:
                self._left_out[_NO_MEMORY] += 1
            elif outcome.status == "not_applicable":
                self._left_out["PyTorch does not take them"] += 1
            elif outcome.status == "not_run":
                self._left_out[outcome.detail.rstrip(".")] += 1
            elif self._is_an_unlucky_draw(cases[index][0].built, outcome, seed):
                self._left_out["their small error in half precision did not recur with other values"] += 1
            elif outcome.status in _GOES_WRONG:
                self._investigate(*cases[index], outcome, seed)
            else:
                self.outcomes.append(outcome)
        rest = cases[max(found, default=len(cases)) + 1 :]
        if rest and not (self._is_over or self._has_reset):
            self._try(rest, seed)

    def _is_an_unlucky_draw(self, call: Call, outcome: Outcome, seed: int) -> bool:
        """Among thousands of calls, some values cancel by chance. A kernel's bug shows with other values too."""
        is_small = outcome.code == Cause.WRONG_VALUES.code and outcome.metrics.get("max_rel_error", 1) < _SMALL_ERROR
        if not is_small or "16" not in self._key.dtype:
            return False
        return all(x.status == "pass" for other in (1, 2) for x in self._replay([call], seed + other).values())

    def _investigate(self, case: Case[Call], known: Call | None, outcome: Outcome, seed: int) -> None:
        """Counts a failure that an earlier trigger explains, and shrinks any other."""
        alike = [bug for bug in self._bugs if _symptom(bug[0]) == _symptom(outcome)]
        if not (bug := next((bug for bug in alike if bug[1].explains(case)), None)):
            if self._is_over and alike:
                return
            case, outcome, trigger = self._shrunk(case, outcome, seed)
            bug = next((bug for bug in alike if str(bug[1]) == str(trigger)), None)
            self._bugs.append((bug[0] if bug else outcome, trigger))
            if outcome.status in FAILING and not bug:
                self._keep(kept.Kept(case.values, seed, known))
            if not bug:
                self.outcomes.append(outcome)
            fails_always = not (known or trigger.conditions or any(o.status == "pass" for o in self.outcomes))
            failures = sum(each.status in FAILING for each, _ in self._bugs)
            self._is_over |= fails_always or failures >= _MOST_BUGS or len(self._bugs) >= 3 * _MOST_BUGS
        if bug:
            self.outcomes.append(replace(bug[0], script="", size=bug[0].size + 1))

    def _shrunk(self, case: Case[Call], outcome: Outcome, seed: int) -> tuple[Case[Call], Outcome, Trigger]:
        seconds = min(max(self._request.seconds, _LEAST_SHRINKING_SECONDS), _MOST_SHRINKING_SECONDS)
        deadline, failures = time.monotonic() + seconds, {case.built: outcome}
        most = max(case.cost, 2 * self._most)
        is_cut_short = False

        def verdict_on(other: Case[Call]) -> Verdict:
            nonlocal is_cut_short
            is_cut_short = self._has_reset or time.monotonic() > deadline
            if is_cut_short or other.cost > most or not (found := self._replay([other.built], seed).get(0)):
                return "unknown"
            if _symptom(found) == _symptom(outcome):
                failures[other.built] = found
                return "fails"
            if self._has_reset:
                self.outcomes.append(found)
            return "passes" if found.status == "pass" else "unknown"

        shrinker = Shrinker(case, verdict_on)
        trigger, smallest = shrinker.shrink(), failures[shrinker.case.built]
        if is_cut_short:
            why = "the GPU hung or was reset" if self._has_reset else "its time ran out"
            self._note(f"A failure was not fully shrunk, since {why}. Its trigger is not known.")
        elif trigger.conditions:
            smallest = replace(smallest, detail=f"{smallest.detail}\nIt happens when {trigger}.")
            smallest = smallest.with_metrics({"trigger": str(trigger)})
        return shrinker.case, smallest, trigger

    def _report_what_was_left_out(self) -> None:
        if not any(outcome.status for outcome in self.outcomes):
            reasons = "; ".join(self._left_out) or "the CPU did not finish them"
            outcome = Outcome(status="not_applicable", detail=f"None of the calls drawn was judged: {reasons}.")
            if _NO_MEMORY in self._left_out or not self._left_out:
                outcome = replace(outcome, status="not_run", code=Cause.NOT_MEASURED.code)
            self.outcomes.append(outcome)
            return
        for reason, count in self._left_out.items():
            self._note(f"{count} of the calls that were drawn went unjudged: {reason}.")


class _ChainSearch(_Search):
    """Searches chains of ops under torch.compile. It stops at the first failure, since each try is a compilation."""

    def run(self) -> None:
        generator = partial(chain, self._target)
        for failure in self._kept():
            if not self._passes(Case.of(generator, Draw(failure.choices))):
                return
        made, most = 0, min(self._most, 2**22)
        while self._goes_on(made, _CHAINS[self._request.depth]):
            made += 1
            if not self._passes(draw_case(generator, self._chance, most)):
                return

    def _passes(self, case: Case[CompileChain]) -> bool:
        if case.cost > _MOST_ELEMENTS["full"]:
            return True
        result = self._supervisor.run(case.built)
        self.flaky |= result.flaky
        self.outcomes += result.outcomes
        deciding = deciding_case(result.outcomes)
        if deciding and deciding.status in FAILING:
            self._keep(kept.Kept(case.values))
        return deciding is not None and deciding.status == "pass"


def _symptom(outcome: Outcome) -> tuple[object, ...]:
    """What two failures share if they may be one bug. Wrong values may turn into NaN as a call shrinks."""
    how = outcome.metrics.get("first_wrong_op") if outcome.status == "mismatch" else outcome.cause
    return outcome.status, how, outcome.known_fault
