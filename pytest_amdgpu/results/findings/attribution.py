"""Puts each symptom down to a kernel, from which cells reach that kernel and which of them fail."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.fallbacks import refused_ops
from pytest_amdgpu.results.findings import kernels
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, WRONG, Fault, Scope, Symptom
from pytest_amdgpu.results.triggers import ORDINARY, leading_theme

_LIKELY = 0.5
"""A kernel is suspected if this share of the cells that reach it fail alike."""
_SPREADING = 0.2
"""A fault with a trigger is taken to be set off inside other ops if this share of them fail alike."""
_MISSHAPEN = frozenset({Cause.WRONG_SHAPE.code, Cause.WRONG_DTYPE.code, Cause.WRONG_RESULT_COUNT.code})
"""The next op raises on such a result."""
_SILENT = ("not_applicable", "not_run")


class _Evidence:
    """Counts over the cells of single ops."""

    def __init__(self, cells: Iterable[Cell], symptoms: Iterable[Symptom]) -> None:
        ops = [cell for cell in cells if cell.traits.is_single_op]
        forward = {(c.name, c.dtype): kernels.kernels_of(c.aten_ops) for c in ops if c.phase == "forward"}
        # A backward cell lists only the backward pass, and runs the forward one too.
        self.reach = {c.id: kernels.kernels_of(c.aten_ops) | forward.get((c.name, c.dtype), frozenset()) for c in ops}
        self._reaching: Counter[tuple[str, str]] = Counter()
        self._alone: dict[tuple[str, str], list[str]] = defaultdict(list)
        for cell in ops:
            if cell.status not in _SILENT:
                self._reaching.update((kernel, cell.dtype) for kernel in self.reach[cell.id])
                if len(working := self.working_kernels(cell)) == 1:
                    self._alone[next(iter(working)), cell.dtype].append(cell.id)
        self._shown: set[tuple[str, str, str]] = set()
        self._failing: Counter[tuple[str | None, ...]] = Counter()
        for symptom in symptoms:
            shown = symptom.cell.id, symptom.nature, symptom.words
            for theme in [symptom.theme] if shown in self._shown else [symptom.theme, None]:
                self._failing.update(_key(kernel, symptom, theme) for kernel in self.reach.get(symptom.cell.id, ()))
            self._shown.add(shown)

    def working_kernels(self, cell: Cell) -> frozenset[str]:
        reached = self.reach[cell.id]
        return reached - kernels.INCIDENTAL or reached

    def sole_kernel(self, cell: Cell) -> str | None:
        """If it runs only one, apart from that one's forward pass."""
        working = self.working_kernels(cell)
        is_sole = len(set(map(kernels.stem, working))) == 1
        return max(working, key=lambda kernel: (kernels.is_backward(kernel), kernel)) if is_sole else None

    def failing_share(self, kernel: str, like: Symptom, theme: str | None = None) -> float:
        return self._failing[_key(kernel, like, theme)] / max(self._reaching[kernel, like.cell.dtype], 1)

    def failing_count(self, kernel: str, like: Symptom) -> int:
        return self._failing[_key(kernel, like, None)]

    def is_cleared(self, kernel: str, like: Symptom) -> bool:
        """The cells that run nothing else are free of this."""
        alone = self._alone.get((kernel, like.cell.dtype), [])[:20]
        return bool(alone) and not any((cell_id, like.nature, like.words) in self._shown for cell_id in alone)


def _key(kernel: str, symptom: Symptom, theme: str | None) -> tuple[str | None, ...]:
    return kernel, symptom.cell.dtype, symptom.nature, symptom.words, theme


class _Docket:
    """The faults found so far."""

    def __init__(self) -> None:
        self._at: dict[tuple[Scope, str], dict[tuple[str, str], Fault]] = defaultdict(dict)

    def charge(self, scope: Scope, site: str, symptom: Symptom) -> None:
        fresh = Fault(scope, site, symptom.nature, symptom.theme, kernels={site} if scope == "kernel" else set())
        self._at[scope, site].setdefault((symptom.nature, symptom.theme), fresh).add(symptom)

    def in_kernels(self, names: Iterable[str]) -> list[Fault]:
        return [fault for name in sorted(names) for fault in self._at.get(("kernel", name), {}).values()]

    def faults(self) -> list[Fault]:
        return [fault for faults in self._at.values() for fault in _without_echoes(list(faults.values()))]


def attribute(cells: Sequence[Cell], symptoms: Sequence[Symptom]) -> list[Fault]:
    """Groups symptoms into faults, each under the kernel or the workload that best explains it."""
    evidence, docket = _Evidence(cells, symptoms), _Docket()

    def plainest_first(symptom: Symptom) -> tuple[object, ...]:
        cell = symptom.cell
        reach = len(evidence.working_kernels(cell)), cell.phase != "forward", len(evidence.reach[cell.id])
        return *reach, not cell.traits.is_catalogue, symptom.nature != WRONG, cell.id

    for symptom in sorted((s for s in symptoms if s.cell.traits.is_single_op), key=plainest_first):
        _of_op(symptom, evidence, docket)
    for symptom in symptoms:
        if not symptom.cell.traits.is_single_op:
            _of_workload(symptom, docket)
    return docket.faults()


def _of_op(symptom: Symptom, evidence: _Evidence, docket: _Docket) -> None:
    cell = symptom.cell
    reached = evidence.reach[cell.id]
    suspect = _best_suspect(symptom, evidence)
    earlier = docket.in_kernels(reached)
    alike = [fault for fault in earlier if fault.nature == symptom.nature and symptom.words in fault.words]
    if _speaks_for_itself(symptom, evidence.sole_kernel(cell), alike):
        alike = []
    in_dtype = [fault for fault in alike if cell.dtype in fault.dtypes]
    explaining = (
        [fault for fault in in_dtype if cell.dtype in fault.broad_dtypes or fault.theme == symptom.theme]
        or [f for f in in_dtype if evidence.failing_share(f.site, symptom, symptom.theme) > _SPREADING][:1]
        or [f for f in earlier if symptom.nature != WRONG and _spoils_later_ops(f, symptom, surely=True)][:1]
    )
    if not explaining and suspect is None:
        by_share = sorted(alike, key=lambda fault: -evidence.failing_share(fault.site, symptom))
        explaining = (by_share or [f for f in earlier if _spoils_later_ops(f, symptom, surely=False)])[:1]
    elif not explaining and suspect and not _is_front(suspect, cell):
        # As a fault of its own it could seem broad, and then claim every cell that reaches the kernel.
        explaining = [f for f in in_dtype if f.site == suspect and _is_front(suspect, f.symptoms[0].cell)][:1]
    for fault in explaining:
        fault.knock_ons.append(symptom)
    if not explaining:
        docket.charge(*(("kernel", suspect) if suspect else ("op", cell.name)), symptom)


def _speaks_for_itself(symptom: Symptom, sole: str | None, alike: Sequence[Fault]) -> bool:
    """Another op, or a backward formula, may hand the kernel quite other input than it was given."""
    if sole is None or any(fault.site != sole for fault in alike):
        return False
    return _is_front(sole, symptom.cell) or any(f.theme == symptom.theme for f in alike if f.theme != ORDINARY)


def _is_front(kernel: str, cell: Cell) -> bool:
    """The cell's cases reach the kernel as they are."""
    return kernels.is_own(kernel, cell.name) and kernels.is_backward(kernel) == (cell.phase != "forward")


def _best_suspect(symptom: Symptom, evidence: _Evidence) -> str | None:
    cell = symptom.cell
    if symptom.nature == MISSING and (lacking := kernels.kernels_of(refused_ops(cell))):
        return min(lacking)  # it raised before it could be counted among the kernels that the cell reached
    if sole := evidence.sole_kernel(cell):
        return sole
    refused = kernels.kernels_of(re.findall(r"Could not run '(aten::[\w.]+)'", cell.detail))
    if symptom.nature == MISSING and (named := refused & evidence.reach[cell.id]):
        return min(named)

    def suspicion(kernel: str) -> tuple[object, ...]:
        share, count = evidence.failing_share(kernel, symptom), evidence.failing_count(kernel, symptom)
        is_own = kernels.is_own(kernel, cell.name)
        return kernel not in kernels.INCIDENTAL, round(share, 1), count, is_own, kernels.is_backward(kernel), kernel

    likely = [
        kernel
        for kernel in evidence.reach[cell.id]
        if not evidence.is_cleared(kernel, symptom)
        and (evidence.failing_share(kernel, symptom) >= _LIKELY or kernels.is_own(kernel, cell.name))
    ]
    return max(likely, key=suspicion, default=None)


def _spoils_later_ops(fault: Fault, symptom: Symptom, surely: bool) -> bool:
    """A wrong result can make a later op raise, or read out of bounds."""
    if fault.nature != WRONG or symptom.nature in (MISSING, FALLBACK) or symptom.cell.dtype not in fault.dtypes:
        return False
    is_set_off = fault.theme in (ORDINARY, symptom.theme)
    return is_set_off and bool(fault.codes & _MISSHAPEN) if surely else is_set_off


def _of_workload(symptom: Symptom, docket: _Docket) -> None:
    cell = symptom.cell
    named = kernels.wrong_kernels(cell) if symptom.nature == WRONG else frozenset()
    for kernel in sorted(named):
        alike = [fault for fault in docket.in_kernels([kernel]) if fault.nature == WRONG]
        if alike:
            min(alike, key=lambda fault: fault.theme != ORDINARY).knock_ons.append(symptom)
        else:
            docket.charge("kernel", kernel, symptom)
    if not named:
        docket.charge("workload", workload_of(cell), symptom)


def workload_of(cell: Cell) -> str:
    """Names the model that a cell runs, without its variant, such as `.autocast`."""
    model = cell.name.partition(".")[0]
    return model if not cell.traits.is_users and model in kernels.model_roles() else cell.name


def _without_echoes(faults: list[Fault]) -> list[Fault]:
    """Of one site. In another dtype, the same fault may show in fewer kinds of case."""
    kept: list[Fault] = []
    faults = _without_disguises(faults)
    for fault in sorted(faults, key=lambda fault: (fault.theme != ORDINARY, _leads(fault, faults) is not None)):
        if leader := _leads(fault, kept):
            leader.absorb(fault, directly=False)
        else:
            kept.append(fault)
    return kept


def _without_disguises(faults: list[Fault]) -> list[Fault]:
    """Of one site. An op that itself makes the input which sets a kernel's fault off seems to have another trigger."""
    direct = [f for f in faults if f.scope != "kernel" or any(_is_front(f.site, s.cell) for s in f.symptoms)]
    kept = list(direct)
    for fault in (fault for fault in faults if fault not in direct):
        alike = [d for d in direct if d.nature == fault.nature and d.words & fault.words and d.dtypes & fault.dtypes]
        if alike:
            max(alike, key=lambda other: len(other.all_symptoms)).absorb(fault, directly=False)
        else:
            kept.append(fault)
    return kept


def _leads(fault: Fault, others: list[Fault]) -> Fault | None:
    alike = {o.theme: o for o in others if o is not fault and o.nature == fault.nature and o.words & fault.words}
    if ORDINARY in alike and alike[ORDINARY].broad_dtypes:
        return alike[ORDINARY]
    return alike.get(leading_theme(fault.theme, alike))
