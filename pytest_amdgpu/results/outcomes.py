"""From the outcomes of cases to a cell."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import NON_FINITE_ERROR, Cell, CellKey, Culprit, Placement, Problem, Status, worst
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.results.secrets import masked
from pytest_amdgpu.results.summary import kind_label
from pytest_amdgpu.results.triggers import conditions_of_failure, trigger_of

if TYPE_CHECKING:
    from pytest_amdgpu.results.metrics import Metrics
else:  # msgspec would silently drop a TypedDict's unknown keys, and refuse the null that JSON makes of a NaN
    Metrics = dict[str, Any]


class Outcome(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What came of one case. To change one, make a copy with `failed`, `with_metrics` or msgspec's `replace`."""

    status: Status | None
    """None for a step that only gathers facts."""
    detail: str = ""
    cause: str = ""
    code: str = ""
    origin: Culprit = "device"
    known_fault: str = ""
    """The id of the fault of PyTorch's that explains it."""
    placement: Placement = "unknown"
    fallback_ops: list[str] = []
    aten_ops: list[str] = []
    notes: list[str] = []
    metrics: Metrics = {}
    script: str = ""
    size: int = 0
    """The number of input elements, by which the smallest failing case is chosen."""
    length: int = 0
    """The longest axis of the inputs."""
    options: int | None = None
    """For an ordinary sample of an op, how many optional arguments it sets. None for an edge case."""
    conditions: list[str] = []
    """For one of an op's own samples, what sets it apart from others."""
    index: int = 0
    family: str = ""
    kind: str = ""
    label: str = ""
    statement: str = ""

    def failed(self, cause: Cause, detail: str, status: Status = "mismatch", words: str = "") -> "Outcome":
        """A copy that has failed. `words` say more than the cause's own, still without sizes or values."""
        # Masked here, since only the process that failed knows the variables that it has set.
        return replace(self, status=status, code=cause.code, cause=words or cause.value, detail=masked(detail))

    def with_metrics(self, metrics: Metrics) -> "Outcome":
        """A copy that has these metrics too."""
        return replace(self, metrics=self.metrics | metrics)


def failure(cause: Cause, detail: str, status: Status = "mismatch", words: str = "") -> Outcome:
    """Makes the outcome of a case that failed for this cause."""
    return Outcome(status=status).failed(cause, detail, status, words)


def general_cause(message: str) -> str:
    """The first sentence of a message, without the names and numbers that differ from case to case."""
    sentence = re.split(r"(?<=[a-z0-9)'][.!]) ", masked(message).strip().partition("\n")[0], maxsplit=1)[0]
    nameless = re.sub(r"'aten::[\w.]+'|\"\w+\"", "…", sentence)
    return re.sub(r"(?<![\w.-])\d{1,7}(\.\d+(e[-+]\d+)?)?\b(?!-)", "N", nameless)[:200]


def deciding_case(outcomes: Sequence[Outcome]) -> Outcome | None:
    """The smallest case with the worst status, from the first family that has one. The device's own come first."""
    cases = [outcome for outcome in outcomes if outcome.status]
    if not cases:
        return None
    status = worst(case.status for case in cases if case.status)
    deciding = [case for case in cases if case.status == status]
    deciding = [case for case in deciding if case.origin == "device"] or deciding
    return min((case for case in deciding if case.family == deciding[0].family), key=lambda case: case.size)


def to_cell(key: CellKey, outcomes: Sequence[Outcome], *, category: str = "", flaky: bool = False) -> Cell:
    """Sums up the outcomes of a cell's cases as its result in the matrix."""
    deciding = deciding_case(outcomes)
    if deciding is None or deciding.status is None:
        return key.cell("not_applicable", category=category, detail="None of the chosen cases applies to this op.")
    families: dict[str, Counter[Status]] = defaultdict(Counter)
    for case in outcomes:
        if case.status:
            families[case.family][case.status] += 1
    placements = {outcome.placement for outcome in outcomes}
    aten_ops = {op for outcome in outcomes for op in outcome.aten_ops}
    return key.cell(
        deciding.status,
        placement="fallback" if "fallback" in placements else "device" if "device" in placements else "unknown",
        category=category,
        cases=dict(sum(families.values(), Counter())),
        families={family: dict(counts) for family, counts in families.items() if family},
        problems=[_with_cases(problem, cases, deciding) for problem, cases in cases_by_problem(outcomes).items()],
        aten_ops=sorted(aten_ops),
        fallback_ops=with_overloads({op for outcome in outcomes for op in outcome.fallback_ops}, aten_ops),
        detail=without_paths(_detail(deciding)),
        notes=list(dict.fromkeys(without_paths(note) for outcome in outcomes for note in outcome.notes)),
        flaky=flaky,
        metrics=_merge_metrics(outcomes),
        script=deciding.script,
    )


def cases_by_problem(outcomes: Sequence[Outcome]) -> dict[Problem, list[Outcome]]:
    """The problems are not counted yet."""
    alike: dict[Problem, list[Outcome]] = defaultdict(list)
    for case in outcomes:
        if case.status and case.status not in ("pass", "not_applicable"):
            cause = without_paths(case.cause or general_cause(case.detail))
            code = case.code or Cause.OTHER.code
            blame = case.origin, case.known_fault
            alike[Problem(case.family, case.kind, case.status, cause, 0, *blame, code, case.statement)].append(case)
    passed = [case.conditions for case in outcomes if case.status == "pass" and case.family in BASE_FAMILIES]
    problems: dict[Problem, list[Outcome]] = defaultdict(list)
    for problem, cases in alike.items():
        lengths = _lengths(cases, outcomes) if trigger_of(problem.family, problem.kind).theme == "size" else None
        triggers = conditions_of_failure([case.conditions for case in cases], passed)
        for case, trigger in zip(cases, triggers, strict=True):
            problems[replace(problem, trigger=case.metrics.get("trigger", trigger), lengths=lengths)].append(case)
    return problems


def _lengths(failing: Sequence[Outcome], outcomes: Sequence[Outcome]) -> tuple[int, int] | None:
    shortest = min(case.length for case in failing)
    passing = [case.length for case in outcomes if case.status == "pass"]
    longer = [case.status == "pass" for case in outcomes if case.status and case.length >= shortest]
    if not shortest or sum(longer) > len(longer) / 5:  # a few pass by luck
        return None
    return max((length for length in passing if length < shortest), default=0), shortest


def _with_cases(problem: Problem, cases: Sequence[Outcome], deciding: Outcome) -> Problem:
    errors = (min(NON_FINITE_ERROR, case.metrics.get("max_rel_error") or 0.0) for case in cases)
    problem = replace(problem, count=len(cases), max_rel_error=max(errors) if problem.status == "mismatch" else 0.0)
    if any(case is deciding for case in cases):
        return replace(problem, decides=True)
    if example := next((case for case in cases if case.script), None):
        return replace(problem, detail=without_paths(_detail(example)), script=example.script)
    return problem


def with_overloads(fallback_ops: set[str], reached: set[str]) -> list[str]:
    """Completes the names that the profiler gave, marked `.*`, from the overloads that the cell reached."""
    named = {op for op in fallback_ops if not op.endswith(".*")}
    for base in {op.removesuffix(".*") for op in fallback_ops - named} - {op.partition(".")[0] for op in named}:
        named |= {op for op in reached if op.partition(".")[0] == base} or {base}
    return sorted(named)


def _detail(case: Outcome) -> str:
    if case.status in ("pass", "not_applicable") or not case.family:
        return case.detail
    return f"{case.detail}\nCase ({kind_label(case.family, case.kind)}) {case.label}".rstrip()


def _merge_metrics(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for outcome in outcomes:
        for name, value in outcome.metrics.items():
            merged[name] = _merge_metric(name, merged[name], value) if name in merged else value
    return merged


def _merge_metric(name: str, earlier: Any, later: Any) -> Any:
    """A test may make several checks, and a later one must not hide what an earlier one left unchecked."""
    if name == "ops_unchecked":
        return dict(Counter(earlier) + Counter(later))
    if name in ("ops_checked", "wrong_ops"):
        return earlier + later
    return max(earlier, later) if name.startswith("max_") else later
