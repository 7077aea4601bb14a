"""Sorts the problems of one cell into symptoms, and says what a fault that explains several of them is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pytest_amdgpu.base.advice import explanations
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, OVER_BUDGET, PARTLY, Cell, Problem, Status
from pytest_amdgpu.results.metrics import BLOCKED
from pytest_amdgpu.results.summary import cause_in_words
from pytest_amdgpu.results.triggers import ORDINARY, Trigger, leading_theme, trigger_of

WRONG, MISSING, FALLBACK = "wrong", "missing", "fallback"
NATURES: dict[Status, str] = {
    "mismatch": WRONG,
    "crash": "crash",
    "timeout": "hang",
    "error": "error",
    "leak": "leak",
    "slow": "slow",
    "not_run": "not-run",
    "unsupported": MISSING,
}
"""The most serious first. They are part of findings' ids, and so never change."""
_SCATTERED = 4
"""With this many themes, the trigger is something that no kind of case stands for."""
_IN_OWN_SAMPLES = frozenset({"empty", "0-d", "rank"})


@dataclass(frozen=True, eq=False)
class Symptom:
    """The problems of one cell that one fault would cause."""

    cell: Cell
    problems: tuple[Problem, ...]
    theme: str

    @cached_property
    def nature(self) -> str:
        return _nature(self.problems[0])

    @cached_property
    def words(self) -> str:
        return _words(self.problems[0])

    @property
    def known_fault(self) -> str:
        return self.problems[0].known_fault

    @cached_property
    def is_broad(self) -> bool:
        """Most calls go wrong, so that every op which reaches the kernel would."""
        is_partial = PARTLY in self.cell.metrics or (self.nature == MISSING and self.cell.status == "pass")
        if self.theme != ORDINARY or is_partial:
            return False
        own = sum(problem.count for problem in self.problems if problem.family in BASE_FAMILIES)
        tried = sum(sum(self.cell.families.get(family, {}).values()) for family in BASE_FAMILIES)
        return 2 * own > tried or 2 * sum(problem.count for problem in self.problems) > sum(self.cell.cases.values())

    @cached_property
    def triggers(self) -> list[Trigger]:
        """Those of its own theme. The others follow from them."""
        found = [_trigger(problem) for problem in self.problems]
        return [trigger for trigger in found if trigger.theme == self.theme] or [Trigger(self.theme, "")]


def symptoms_of(cell: Cell) -> list[Symptom]:
    """Groups a cell's failures by what sets them off."""
    if OVER_BUDGET in cell.metrics:
        return []
    problems = [problem for problem in cell.problems if problem.status in NATURES]
    if not problems and (cell.status in FAILING or cell.status == "unsupported"):
        problems = [Problem("", "", cell.status, cell.detail.strip().partition("\n")[0], 1, decides=True)]
    of_the_device = [problem for problem in problems if _points_to_the_device(problem, cell)]
    return [Symptom(cell, tuple(group), theme) for theme, group in _by_theme(of_the_device)]


def _points_to_the_device(problem: Problem, cell: Cell) -> bool:
    """A user's test may fail on any device, so that alone is no evidence. One of our checks, or a known error, is."""
    if problem.code in (Cause.PROGRAMS_OWN.code, Cause.TOOL_LIMIT.code):
        return False
    if not cell.traits.is_users or problem.kind or problem.known_fault or cell.metrics.get("prediction") == BLOCKED:
        return True
    is_the_tests_own = problem.code == Cause.ASSERTION_FAILED.code or (
        problem.code == Cause.RAISED.code and bool(problem.statement)
    )
    return not is_the_tests_own or bool(explanations(cell.detail if problem.decides else problem.cause))


def separate_faults(problems: Sequence[Problem]) -> list[list[Problem]]:
    """Splits problems into groups that are likely to have different causes."""
    return [group for _, group in _by_theme(problems)]


def _by_theme(problems: Sequence[Problem]) -> list[tuple[str, list[Problem]]]:
    alike: dict[tuple[str, ...], list[Problem]] = defaultdict(list)
    for problem in problems:
        alike[(problem.known_fault,) if problem.known_fault else (_nature(problem), _words(problem))].append(problem)
    found: dict[tuple[tuple[str, ...], str], list[Problem]] = defaultdict(list)
    for key, group in alike.items():
        for problem, theme in zip(group, _themes(group), strict=True):
            found[key, theme].append(problem)
    return [(theme, group) for (_, theme), group in found.items()]


def _themes(problems: Sequence[Problem]) -> list[str]:
    """Of problems that differ only in their kind of case."""
    themes = [_trigger(problem).theme for problem in problems]
    leading = [leading_theme(theme, themes) for theme in themes]
    derived = {theme for problem, theme in zip(problems, leading, strict=True) if not _is_unexplained_sample(problem)}
    if len(derived) == 1 and derived <= _IN_OWN_SAMPLES:
        return [*derived] * len(problems)
    if len(set(leading)) >= _SCATTERED:
        return [ORDINARY] * len(problems)
    # Derived cases are made from the op's samples, and inherit their faults.
    inherited = {problem.code for problem, theme in zip(problems, leading, strict=True) if theme == ORDINARY}
    return [ORDINARY if problem.code in inherited else theme for problem, theme in zip(problems, leading, strict=True)]


def _is_unexplained_sample(problem: Problem) -> bool:
    return problem.family in BASE_FAMILIES and not problem.trigger


def _trigger(problem: Problem) -> Trigger:
    return trigger_of(problem.family, problem.kind, problem.trigger)


def _nature(problem: Problem) -> str:
    return FALLBACK if problem.code == Cause.CPU_FALLBACK.code else NATURES[problem.status]


def _words(problem: Problem) -> str:
    """What the backend said. Wrong results are all alike, since one fault gives wrong numbers here and NaN there."""
    return "" if _nature(problem) == WRONG else cause_in_words(problem)


Scope = Literal["kernel", "op", "workload", "shared", "known"]


@dataclass(eq=False)
class Fault:
    """One suspected cause with the symptoms that it explains, before it is worded as a finding."""

    scope: Scope
    """What `site` names. A `shared` fault is in code that many kernels or workloads go through."""
    site: str
    nature: str
    theme: str
    symptoms: list[Symptom] = field(default_factory=list)
    """Those that show it most directly. They say what it is and what sets it off."""
    knock_ons: list[Symptom] = field(default_factory=list)
    """Of ops and models that only pass through it."""
    kernels: set[str] = field(default_factory=set)
    title: str = ""
    """Of a fault that is known by name."""
    words: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)
    broad_dtypes: set[str] = field(default_factory=set)
    codes: set[str] = field(default_factory=set)

    def add(self, symptom: Symptom) -> None:
        self.symptoms.append(symptom)
        self.words.add(symptom.words)
        self.dtypes.add(symptom.cell.dtype)
        self.codes.update(problem.code for problem in symptom.problems)
        if symptom.is_broad:
            self.broad_dtypes.add(symptom.cell.dtype)

    def absorb(self, other: "Fault", directly: bool = True) -> None:
        for symptom in other.symptoms:
            if directly:
                self.add(symptom)
            else:
                self.knock_ons.append(symptom)
        self.knock_ons += other.knock_ons
        self.kernels |= other.kernels

    @property
    def all_symptoms(self) -> list[Symptom]:
        return self.symptoms + self.knock_ons
