"""Decides how well an op is supported. The terminal, `lookup`, the pages, the CSV and the badges all ask here."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.document import PARTLY, Cell, Evidence, Matrix, Status
from pytest_amdgpu.results.fallbacks import falls_back
from pytest_amdgpu.results.false_alarms import FALSE_ALARMS, only_false_alarms
from pytest_amdgpu.results.findings.symptoms import MISSING, WRONG, Symptom, symptoms_of
from pytest_amdgpu.results.findings.titles import dtypes_in_order, listed, quotation
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.results.summary import kind_label
from pytest_amdgpu.results.triggers import ORDINARY, in_words

_NEARLY_ALL, _SOME = 0.75, 0.25
_HARMLESS: frozenset[Status] = frozenset({"pass", "not_applicable"})
RUNS_THROUGH = frozenset({"pass", "unchecked", "no_known_blocker"})
SAYS_NOTHING = frozenset({"not_run", "unknown", "not_applicable"})
_PREDICTIONS = {"blocked": "blocked", "falls back": "no_known_blocker", "no known blocker": "no_known_blocker"}

LEVELS = {
    "works": "works",
    "unchecked": "runs (values unchecked)",
    "no_known_blocker": "no known blocker",
    "partly": "partly supported",
    "cpu": "runs on the CPU",
    "unsupported": "not supported",
    "fails": "fails",
    "untested": "not judged",
}
"""The levels of support, by their keys in the CSV, with their words."""
_EFFECTS = {
    WRONG: "gives wrong results",
    MISSING: "is refused",
    "crash": "crashes",
    "hang": "hangs",
    "error": "raises",
    "leak": "leaks memory",
    "slow": "is far too slow",
}
_MOST_CONDITIONS = 4


class Support(NamedTuple):
    """How well an op is supported, in one cell or in all of them."""

    level: str
    """A key of `LEVELS`."""
    conditions: tuple[str, ...] = ()
    """What goes wrong and when, each to follow "It"."""

    @property
    def sentence(self) -> str:
        """The conditions, or "" if it has none."""
        shown, more = self.conditions[:_MOST_CONDITIONS], len(self.conditions) - _MOST_CONDITIONS
        text = " ".join(f"It {condition}." for condition in shown)
        return f"{text} Its tests list {more} more." if more > 0 else text

    def __str__(self) -> str:
        return ". ".join(filter(None, [LEVELS[self.level], self.sentence]))


def supports(matrix: Matrix) -> dict[str, Support]:
    """The support of each op that a matrix has, by its name."""
    return by_op((cell, in_cell(cell, matrix.evidence)) for cell in matrix.cells if cell.traits.is_catalogue)


def by_op(parts: Iterable[tuple[Cell, Support]]) -> dict[str, Support]:
    """Joins what `in_cell` gave. The cells may be from several runs, and need only their names, dtypes and phases."""
    ops: dict[str, list[tuple[Cell, Support]]] = defaultdict(list)
    for cell, part in parts:
        ops[cell.name].append((cell, part))
    return {name: _joined([pair for pair in pairs if pair[1].level != "untested"]) for name, pairs in ops.items()}


def count_levels(found: Iterable[Support]) -> dict[str, int]:
    """How many ops have each level, in the order of `LEVELS`."""
    counts = Counter(support.level for support in found)
    return {level: counts[level] for level in LEVELS if level in counts}


def in_cell(cell: Cell, evidence: Evidence) -> Support:
    """An op's support in one dtype and one phase."""
    said = verdict(cell, evidence)
    if said in SAYS_NOTHING or (only_false_alarms(cell) and not cell.cases.get("pass")):
        return Support("untested")
    if only_false_alarms(cell):
        said = "pass"
    is_partial = said in RUNS_THROUGH or bool(works_except(cell))
    symptoms = [s for s in symptoms_of(cell) if s.nature in _EFFECTS and s.known_fault not in FALSE_ALARMS]
    conditions = tuple(dict.fromkeys(_condition(symptom, is_partial) + _whose(symptom) for symptom in symptoms))
    on_cpu = ("runs on the CPU",) if falls_back(cell) else ()
    if not is_partial:
        if said in ("unsupported", "blocked") or any(s.nature == MISSING and s.is_broad for s in symptoms):
            return Support("unsupported", (_EFFECTS[MISSING],))
        return Support("fails", conditions)
    if conditions or said not in RUNS_THROUGH:
        return Support("partly", (*conditions, *on_cpu))
    return Support("cpu", on_cpu) if on_cpu else Support("works" if said == "pass" else said)


def _condition(symptom: Symptom, is_partial: bool) -> str:
    effect = _EFFECTS[symptom.nature]
    triggers = [trigger for trigger in symptom.triggers if trigger.words]
    is_explained = symptom.theme != ORDINARY or any(problem.trigger for problem in symptom.problems)
    if triggers and is_explained:
        return f"{effect} {in_words(triggers)}"
    if not is_partial:
        return effect if symptom.is_broad or not symptom.cell.cases else f"{effect} in some calls"
    said = quotation(symptom.words) if symptom.nature in (MISSING, "error") else ""
    return f'{effect} in some calls ("{said}")' if said else f"{effect} in some calls"


def _whose(symptom: Symptom) -> str:
    return " (a known issue of PyTorch's)" if symptom.problems[0].origin == "pytorch" else ""


def _joined(parts: Sequence[tuple[Cell, Support]]) -> Support:
    levels = {part.level for _, part in parts}
    if len(levels) <= 1:
        level = next(iter(levels), "untested")
    else:
        level = "fails" if levels <= {"fails", "unsupported"} else "partly"
    where: dict[str, list[Cell]] = defaultdict(list)
    for cell, part in sorted(parts, key=lambda pair: (pair[0].dtype != "float32", pair[0].id)):
        for condition in part.conditions:
            where[condition].append(cell)
    judged = [cell for cell, _ in parts]
    conditions = tuple(f"{condition}{_place(cells, judged)}" for condition, cells in where.items())
    says_it_all = level in ("cpu", "unsupported") and len(conditions) == 1
    return Support(level, () if says_it_all else conditions)


def _place(cells: Sequence[Cell], judged: Sequence[Cell]) -> str:
    """Which of the judged cells these are, or "" if they are all of them."""
    phases, dtypes = {cell.phase for cell in cells}, {cell.dtype for cell in cells}
    spares_a_phase = len(phases) == 1 and any(c.dtype in dtypes and c.phase not in phases for c in judged)
    spares_a_dtype = any(cell.phase in phases and cell.dtype not in dtypes for cell in judged)
    in_dtypes = f" in {listed(dtypes_in_order(dtypes), 6)}" if spares_a_dtype else ""
    return in_dtypes + (f"{',' if in_dtypes else ''} in the {min(phases)} pass" if spares_a_phase else "")


def verdict(cell: Cell, evidence: Evidence) -> str:
    """What a cell is shown as: its status, unless that would pass off a prediction or mere routing as a check."""
    if evidence == "predicted":
        if "prediction" in cell.metrics:
            return _PREDICTIONS.get(str(cell.metrics["prediction"]), "unknown")
        return "no_known_blocker" if cell.status == "pass" else cell.status
    if cell.status == "not_applicable" and "routing" in cell.metrics:
        return "unchecked" if cell.metrics["routing"] == "ran" else "unknown"
    return cell.status


def works_except(cell: Cell) -> list[str]:
    """The case kinds that go wrong in a cell that passes, or whose ordinary samples do; empty for any other."""
    if PARTLY in cell.metrics:
        return sorted({kind_label(problem.family, problem.kind) for problem in cell.problems})
    if refused := lacks(cell):
        return refused
    base = sum((Counter(cell.families.get(family, {})) for family in BASE_FAMILIES), Counter())
    explained_samples = sum(problem.count for problem in cell.problems if problem.trigger)
    failed_samples = sum(count for status, count in base.items() if status not in _HARMLESS)
    if cell.status in _HARMLESS or not base["pass"] or failed_samples > explained_samples:
        return []
    if triggers := [problem.trigger for problem in cell.problems if problem.trigger]:
        # The derived cases inherit these from the samples that they are made of.
        inherited = {problem.code for problem in cell.problems if problem.trigger}
        others = (kind_label(p.family, p.kind) for p in cell.problems if p.code not in inherited)
        return list(dict.fromkeys([*triggers, *others]))
    kinds = dict.fromkeys(kind_label(problem.family, problem.kind) for problem in cell.problems)
    explained = {problem.family for problem in cell.problems}
    unlisted = [name for name, counts in cell.families.items() if name not in explained and counts.keys() - _HARMLESS]
    return [*kinds, *unlisted]


def ordinary_cases_pass(outcomes: Sequence[Outcome]) -> bool:
    """Whether an op works on everyday inputs, whatever becomes of the unusual ones.

    Even a missing kernel passes on empty inputs, and where a sample takes another route, so a few aren't enough.
    """
    ordinary = [case for case in outcomes if case.options is not None and case.status]
    if not ordinary:
        return False
    fewest = min(case.options or 0 for case in ordinary)
    plainest = [case for case in ordinary if case.options == fewest]
    # Most of an op's samples may set the one option that is refused.
    return _passing_share(ordinary) > _NEARLY_ALL or (
        _passing_share(plainest) > _NEARLY_ALL and _passing_share(ordinary) > _SOME
    )


def _passing_share(cases: Sequence[Outcome]) -> float:
    return sum(case.status == "pass" for case in cases) / len(cases)


def lacks(cell: Cell) -> list[str]:
    """The kinds of case that are refused in a cell that passes."""
    refused = [problem for problem in cell.problems if problem.status == "unsupported" and cell.status == "pass"]
    return sorted({kind_label(problem.family, problem.kind) for problem in refused})


def as_working(cell: Cell) -> Cell:
    """An `unsupported` cell as a pass that says what it lacks."""
    refused = (
        kind_label(problem.family, problem.kind) if problem.kind else f"some samples ({problem.cause})"
        for problem in cell.problems
    )
    note = f"Works, except for: {'; '.join(dict.fromkeys(refused))}."
    return replace(cell, status="pass", notes=[note, *cell.notes])
