"""Faults that are not one kernel's. The same message alone never makes two faults one."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from pytest_amdgpu.base.advice import named_fault, table
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell, Problem
from pytest_amdgpu.results.fallbacks import falls_back, ops_on_cpu
from pytest_amdgpu.results.false_alarms import FALSE_ALARMS
from pytest_amdgpu.results.findings import kernels
from pytest_amdgpu.results.findings.attribution import workload_of
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, WRONG, Fault, Symptom
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.triggers import ORDINARY

MANY = "many"
_TOO_MANY = 32
"""A twentieth of torch's kernels. So many with one message have one cause."""
_TOO_MANY_FOR_A_FORM = 12
_FORMS = frozenset({"out", "out-resized", "into-view", "in-place", "modes", "empty", "rank", "aliasing"})
"""Themes that a backend handles in code which all of its kernels share."""
_SEVERAL = 3
_KIN = {
    "factories": r"(empty|zeros|ones|full|rand|randn|randint)_like|new_(empty|empty_strided|zeros|ones|full)",
    "comparisons": r"eq|ne|lt|le|gt|ge|logical_(and|or|xor|not)",
}
"""Kernels that are one piece of code with a parameter."""
_MOST_OF_KIN = 5


def by_name(symptoms: Iterable[Symptom]) -> tuple[list[Fault], list[Symptom]]:
    """The faults that a symptom names itself, and the other symptoms."""
    named: dict[tuple[str, str], Fault] = {}
    others = []
    for symptom in symptoms:
        if fault := _named_by(symptom):
            named.setdefault((fault.scope, fault.site), fault).add(symptom)
        else:
            others.append(symptom)
    return list(named.values()), others


def _named_by(symptom: Symptom) -> Fault | None:
    def shared(site: str, title: str) -> Fault:
        return Fault("shared", site, symptom.nature, symptom.theme, title=title)

    code, dtype = symptom.problems[0].code, symptom.cell.dtype
    if symptom.known_fault:
        known = KNOWN_ISSUES.get(symptom.known_fault) or FALSE_ALARMS.get(symptom.known_fault)
        return Fault("known", symptom.known_fault, symptom.nature, symptom.theme, title=known.title if known else "")
    if row := named_fault(symptom.words):
        return shared(row, table()[row].title)
    if code == Cause.FATAL_DTYPE.code:
        return shared(f"{dtype}-fatal", f"Any {dtype} tensor ends or hangs the process")
    if code == Cause.SYNCHRONIZE_RETURNS_EARLY.code:
        return shared("synchronize-early", Cause.SYNCHRONIZE_RETURNS_EARLY.value)
    if symptom.nature == "not-run":
        return shared("not-run", "Some tests could not be measured")
    return None


def of_fallbacks(cells: Iterable[Cell], symptoms: Iterable[Symptom]) -> list[Fault]:
    """Makes faults of the ops that ran on the CPU.

    `symptoms` are of the tests that fail for a fallback.
    """
    failing = {symptom.cell.id: symptom for symptom in symptoms}
    faults: dict[str, Fault] = {}
    for cell in cells:
        if (cell.placement == "fallback" and falls_back(cell)) or cell.id in failing:
            noted = Problem("", "", cell.status, Cause.CPU_FALLBACK.value, 1, code=Cause.CPU_FALLBACK.code)
            symptom = failing.get(cell.id) or Symptom(cell, (noted,), ORDINARY)
            for kernel in sorted(kernels.kernels_of(ops_on_cpu(cell))):
                faults.setdefault(kernel, Fault("kernel", kernel, FALLBACK, ORDINARY, kernels={kernel})).add(symptom)
            if not cell.fallback_ops:
                scope = Fault("op" if cell.traits.is_catalogue else "workload", cell.name, FALLBACK, ORDINARY)
                faults.setdefault(cell.name, scope).add(symptom)
    return list(faults.values())


def merge(faults: list[Fault], cells: Sequence[Cell]) -> list[Fault]:
    """Joins the faults that have a likely cause in common, such as related kernels or a missing dtype."""
    faults = _merged(faults, _kin, lambda key, group: len(group) >= _MOST_OF_KIN)
    faults = _merged(faults, _lacking_a_dtype, lambda key, group: len(group) >= _SEVERAL)
    faults = _merged(faults, _widespread, _are_too_many)
    faults = _with_workloads_explained(faults)
    tried: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if not cell.traits.is_single_op and cell.status != "not_applicable":
            tried[cell.suite].add(workload_of(cell))
    return _merged(faults, _in_a_suite, lambda key, group: len(group) >= max(_SEVERAL, len(tried[key[0]]) / 2))


Key = tuple[str, Hashable]
"""The site that the faults would share, and what else they must have in common."""


def _merged(
    faults: list[Fault], key_of: Callable[[Fault], Key | None], is_one: Callable[[Key, list[Fault]], bool]
) -> list[Fault]:
    groups: dict[Key | None, list[Fault]] = defaultdict(list)
    for fault in faults:
        groups[key_of(fault)].append(fault)
    result = []
    for key, group in groups.items():
        if key is None or not is_one(key, group):
            result += group
            continue
        whole = Fault("shared", key[0], group[0].nature, group[0].theme)
        for fault in group:
            whole.absorb(fault)
        result.append(whole)
    return result


def _manner(fault: Fault) -> Hashable:
    said = fault.symptoms[0].words if fault.nature != WRONG else frozenset(fault.codes & {Cause.WRONG_SHAPE.code})
    return fault.nature, fault.theme, said


def _kin(fault: Fault) -> Key | None:
    names = (name for name, pattern in _KIN.items() if fault.scope == "kernel" and re.fullmatch(pattern, fault.site))
    return next(((name, _manner(fault)) for name in names if fault.nature != FALLBACK), None)


def _lacking_a_dtype(fault: Fault) -> Key | None:
    """A library leaves out a dtype for a whole kind of op, as BLAS does integers."""
    listing = catalogue().get(fault.symptoms[0].cell.name)
    if fault.nature != MISSING or fault.theme != ORDINARY or "float32" in fault.dtypes or not listing:
        return None
    if fault.scope != "kernel" or "float32" not in listing.forward:
        return None
    return "-".join([listing.category, *sorted(fault.dtypes)]), None


def _widespread(fault: Fault) -> Key | None:
    if fault.scope not in ("kernel", "op") or (fault.nature == WRONG and fault.theme not in _FORMS):
        return None
    is_gap = fault.nature in (MISSING, FALLBACK) and fault.theme == ORDINARY
    if is_gap and (kernels.models_using(fault.site) or any(not s.cell.traits.is_catalogue for s in fault.symptoms)):
        return None  # each has its own workaround, and its own line in a maintainer's list
    return MANY, (fault.nature, fault.theme) if is_gap else _manner(fault)


def _are_too_many(key: Key, group: list[Fault]) -> bool:
    return len(group) >= (_TOO_MANY_FOR_A_FORM if group[0].theme in _FORMS else _TOO_MANY)


def _with_workloads_explained(faults: list[Fault]) -> list[Fault]:
    """A model that raises or dies as one of its kernels does has met that kernel's fault."""
    saying: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    for fault in faults:
        if fault.scope != "workload" and fault.nature not in (WRONG, FALLBACK):
            for words in fault.words:
                saying[fault.nature, words].append(fault)
    kept = []
    for fault in faults:
        alike = saying.get((fault.nature, fault.symptoms[0].words), []) if fault.scope == "workload" else []
        met = [other for other in alike if any(fault.site in kernels.models_using(name) for name in other.kernels)]
        if met and len(fault.words) == 1:
            min(met, key=lambda other: other.theme != ORDINARY).absorb(fault, directly=False)
        else:
            kept.append(fault)
    return kept


def _in_a_suite(fault: Fault) -> Key | None:
    """Most of the curated workloads go wrong alike, so it is in what they share."""
    cell = fault.symptoms[0].cell
    if fault.scope != "workload" or cell.traits.is_users:
        return None
    return cell.suite, (_manner(fault), frozenset(fault.codes))
