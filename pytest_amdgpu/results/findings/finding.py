"""A fault as its reader wants it: what is broken, whether it touches them, whose it is, and what to do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.results.document import WORST_FIRST, Cell, Matrix, Problem, Status, worst
from pytest_amdgpu.results.false_alarms import FALSE_ALARMS
from pytest_amdgpu.results.findings import kernels, remedies, shared_causes, titles
from pytest_amdgpu.results.findings.attribution import attribute, workload_of
from pytest_amdgpu.results.findings.severity import SEVERITIES, Severity, severity_of
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, NATURES, Fault, Symptom, symptoms_of
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.triggers import ORDINARY

Origin = Literal["device", "pytorch", "tool"]
"""Whose fault a finding is. `tool` is a false alarm of an older release of this tool."""
_EVERYDAY_DTYPES = frozenset({"float32", "float16", "bfloat16", "any"})
_NATURE_ORDER = [*NATURES.values(), FALLBACK]


class Example(NamedTuple):
    """One failing case that illustrates a finding, with the script that repeats it."""

    cell: str
    detail: str
    script: str
    is_the_cells_own: bool


class Occurrence(NamedTuple):
    """A finding in one cell, in terms that don't depend on how the rest of a matrix is grouped."""

    cell: str
    dtype: str
    nature: str
    theme: str


@dataclass(frozen=True)
class Finding:
    """One bug, missing feature or fallback, with all the cells that it explains and what to do about it."""

    id: str
    title: str
    severity: Severity
    origin: Origin
    status: Status
    """The worst of its cases. `pass` for a fallback."""
    ops: tuple[str, ...]
    cells: tuple[str, ...]
    trigger: str
    still_works: str
    models: tuple[str, ...]
    """The curated models that fail by it, or that use its kernel if everyday input sets it off."""
    advice: str
    link: str
    example: Example
    occurrences: frozenset[Occurrence]
    kernels: tuple[str, ...]
    real_models: tuple[str, ...] = ()
    """The published models whose recorded calls fail in its cells, the most used first."""
    is_advice_verified: bool = False
    """The advice was tried on the device, and helped."""

    @property
    def is_fault(self) -> bool:
        """Neither a refusal nor a fallback, which fail no run, nor a false alarm."""
        return self.status not in ("unsupported", "pass") and self.origin != "tool"


def findings(matrix: Matrix) -> list[Finding]:
    """The device's faults, then PyTorch's, then the gaps, then our false alarms; each from the most serious."""
    cells = sorted(as_far_as_shown(matrix).cells, key=lambda cell: cell.id)
    faults, symptoms = shared_causes.by_name(symptom for cell in cells for symptom in symptoms_of(cell))
    in_kernels = attribute(cells, [symptom for symptom in symptoms if symptom.nature != FALLBACK])
    fallbacks = shared_causes.of_fallbacks(cells, (symptom for symptom in symptoms if symptom.nature == FALLBACK))
    faults += shared_causes.merge(in_kernels + fallbacks, cells)
    siblings: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        siblings[cell.suite, cell.name].append(cell)
    found = [(_finding(fault, siblings), fault) for fault in faults]
    return _with_distinct_ids([finding for finding, _ in sorted(found, key=lambda pair: _rank(*pair))])


def find(finding_id: str, found: Sequence[Finding]) -> Finding:
    """Picks a finding by its id. Raises SetupError, with the nearest ids, if there is none."""
    by_id = {finding.id: finding for finding in found}
    if not by_id:
        raise SetupError(f"there is no finding {finding_id!r}: this matrix has none.")
    if finding_id.strip() not in by_id:
        raise SetupError(f"{unknown_name('finding', finding_id, by_id)} `pytest-amdgpu findings` lists them.")
    return by_id[finding_id.strip()]


def seriousness(finding: Finding) -> tuple[bool, bool, bool, int]:
    """A key that sorts findings into their sections, and each section by severity."""
    origin, severity = finding.origin, finding.severity
    return origin == "tool", severity == "gap", origin != "device", SEVERITIES.index(severity)


def _rank(finding: Finding, fault: Fault) -> tuple[object, ...]:
    return (
        *seriousness(finding),
        _NATURE_ORDER.index(fault.nature),
        not fault.dtypes & _EVERYDAY_DTYPES,
        -len(finding.real_models),
        -len(finding.models),
        not any(op.startswith("nn.") for op in finding.ops),  # models are made of these
        not fault.broad_dtypes,
        -len(finding.cells),
        finding.id,
        finding.title,
    )


def _with_distinct_ids(found: list[Finding]) -> list[Finding]:
    """An op and a workload, or two known errors' dtypes, can have one name."""
    seen: dict[str, int] = defaultdict(int)
    distinct = []
    for finding in found:
        seen[finding.id] += 1
        distinct.append(replace(finding, id=f"{finding.id}.{seen[finding.id]}") if seen[finding.id] > 1 else finding)
    return distinct


def _finding(fault: Fault, siblings: dict[tuple[str, str], list[Cell]]) -> Finding:
    symptoms = fault.all_symptoms
    if fault.scope == "known":  # it may show in several ways
        lead = min(symptoms, key=lambda symptom: (_is_edge(symptom), _NATURE_ORDER.index(symptom.nature)))
        fault.nature, fault.theme = lead.nature, lead.theme
    own_ops = dict.fromkeys((symptom.cell.suite, symptom.cell.name) for symptom in fault.symptoms)
    tried = [cell for op in own_ops for cell in siblings[op]]
    spared = {cell.dtype for cell in tried if cell.status == "pass" and _is_comparable(cell, fault)}
    working = titles.dtypes_in_order(spared - {symptom.cell.dtype for symptom in symptoms})
    failing = titles.dtypes_in_order(fault.dtypes | {s.cell.dtype for s in fault.knock_ons if s.theme == fault.theme})
    is_particular = bool(working) and ("float32" not in failing or len(failing) == 1)
    known = KNOWN_ISSUES.get(fault.site) if fault.scope == "known" else None
    is_rare = known.is_rare if known else all(map(_is_edge, fault.symptoms))
    is_edge = is_rare and all(symptom.cell.traits.is_catalogue for symptom in symptoms)
    is_ours = fault.scope == "known" and fault.site in FALSE_ALARMS
    models, real_models = ((), ()) if is_ours else (_models(fault, is_edge), _real_models(fault))
    names = (symptom.cell.name for symptom in symptoms)
    return Finding(
        id=titles.fault_id(fault),
        title=titles.title(fault, failing if is_particular else ()),
        severity="low" if is_ours else severity_of(fault, is_edge, bool(models or real_models)),
        origin="tool" if is_ours else fault.symptoms[0].problems[0].origin,
        status=_status(fault),
        ops=tuple(dict.fromkeys(names)),
        cells=tuple(sorted({symptom.cell.id for symptom in symptoms})),
        trigger=known.summary if known else _trigger(fault, failing),
        still_works=_still_works(fault, working, tried),
        models=models,
        advice=remedies.MEASURE_AGAIN if is_ours else remedies.advice(fault, working),
        link=known.link if known else "",
        example=_example(fault),
        occurrences=frozenset(Occurrence(s.cell.id, s.cell.dtype, s.nature, s.theme) for s in symptoms),
        kernels=tuple(sorted(fault.kernels)),
        real_models=real_models,
        is_advice_verified=not is_ours and bool(remedies.verified(fault)),
    )


def _status(fault: Fault) -> Status:
    statuses = [problem.status for symptom in fault.symptoms for problem in symptom.problems]
    if fault.nature == FALLBACK:
        return "mismatch" if any(p.decides for s in fault.symptoms for p in s.problems) else "pass"
    return worst(statuses)


def _is_comparable(cell: Cell, fault: Fault) -> bool:
    return cell.phase == fault.symptoms[0].cell.phase and (fault.nature != FALLBACK or cell.placement == "device")


def _is_edge(symptom: Symptom) -> bool:
    return all(trigger.is_edge for trigger in symptom.triggers)


def _real_models(fault: Fault) -> tuple[str, ...]:
    """Each cell lists the most used first, so they are taken from the cells in turn."""
    lists = (symptom.cell.metrics.get("models") for symptom in fault.all_symptoms)
    ranked = [(place, name) for names in lists if isinstance(names, list) for place, name in enumerate(names)]
    return tuple(dict.fromkeys(str(name) for _, name in sorted(ranked, key=lambda pair: pair[0])))


def _models(fault: Fault, is_edge: bool) -> tuple[str, ...]:
    seen = {workload_of(symptom.cell) for symptom in fault.all_symptoms if not symptom.cell.traits.is_users}
    seen -= {symptom.cell.name for symptom in fault.all_symptoms if symptom.cell.traits.is_catalogue}
    reached = fault.kernels
    if not reached and fault.scope == "known":
        reached = {
            kernel
            for symptom in fault.symptoms
            for kernel in kernels.kernels_of(symptom.cell.aten_ops)
            if kernels.is_own(kernel, symptom.cell.name)
        }
    is_partial_gap = fault.nature == MISSING and not fault.broad_dtypes
    if not is_edge and not is_partial_gap and fault.dtypes & _EVERYDAY_DTYPES:
        seen.update(model for kernel in reached for model in kernels.models_using(kernel))
    return tuple(model for model in kernels.model_roles() if model in seen)


def _trigger(fault: Fault, dtypes: Sequence[str]) -> str:
    phases = dict.fromkeys(s.cell.phase for s in sorted(fault.symptoms, key=lambda s: s.cell.phase != "forward"))
    places = [titles.listed([phase for phase in phases if phase != "test"], 5), titles.trigger_words(fault)]
    words = " ".join(filter(None, [*places, f"in {titles.listed(dtypes, 5)}" if dtypes else ""]))
    return f"{words[0].upper()}{words[1:]}." if words else ""


def _still_works(fault: Fault, dtypes: Sequence[str], tried: Sequence[Cell]) -> str:
    cells = {symptom.cell.id: symptom.cell for symptom in fault.symptoms}.values()
    parts = []
    passed, cases = sum(cell.cases.get("pass", 0) for cell in cells), sum(sum(cell.cases.values()) for cell in cells)
    if passed and not fault.broad_dtypes and fault.nature != FALLBACK:
        parts.append(f"{passed:,} of {cases:,} cases" if fault.theme == ORDINARY else "ordinary calls")
    is_backward_only = all(cell.phase == "backward" for cell in cells)
    if is_backward_only and any(cell.phase == "forward" and cell.status == "pass" for cell in tried):
        parts.append("the forward pass")
    return "; ".join(filter(None, [*parts, titles.listed(dtypes, 5)]))


def _example(fault: Fault) -> Example:
    """The shortest script of its plainest cell."""

    def of(symptom: Symptom, problem: Problem) -> Example:
        cell = symptom.cell
        if problem.decides:
            return Example(cell.id, cell.detail, cell.script, True)
        return Example(cell.id, problem.detail or problem.cause, problem.script, False)

    def unfitness(option: tuple[bool, Symptom, Problem]) -> tuple[object, ...]:
        is_knock_on, symptom, problem = option
        example = of(symptom, problem)
        plainness = symptom.cell.dtype != "float32", symptom.cell.name.startswith("_"), symptom.cell.phase != "forward"
        is_shown = problem.decides or bool(problem.detail)
        return (
            not example.script,
            not is_shown,
            is_knock_on,
            WORST_FIRST.index(problem.status),
            *plainness,
            len(example.script),
        )

    parts = [(False, fault.symptoms), (True, fault.knock_ons)]
    options = ((knock_on, s, problem) for knock_on, symptoms in parts for s in symptoms for problem in s.problems)
    return of(*min(options, key=unfitness)[1:])
