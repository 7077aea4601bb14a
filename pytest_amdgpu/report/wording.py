"""How results and evidence are worded, so that no rendering claims more than was measured."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pytest_amdgpu.report.predictions import BLOCKED, CLEAR, FALLS_BACK
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.document import FAILING, WORST_FIRST, Cell, Evidence, Matrix, Status
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.summary import CAVEATS, kind_label
from pytest_amdgpu.results.support import lacks

_HARMLESS: frozenset[Status] = frozenset({"pass", "not_applicable"})


class StatusLook(NamedTuple):
    symbol: str
    label: str
    meaning: str


# Every status, and the four verdicts that stand in for one where no values were compared. In the order of totals.
STATUS_LOOKS: dict[str, StatusLook] = {
    "pass": StatusLook("✓", "pass", "Every case passed, apart from any that it lists as unsupported."),
    "unchecked": StatusLook("○", "ran (values unchecked)", "The backend took the call. Its result was not checked."),
    "no_known_blocker": StatusLook("◇", "no known blocker", "A prediction: the profile lists nothing in its way."),
    "crash": StatusLook("✕", "crash", "The process died."),
    "timeout": StatusLook("T", "timeout", "A case hung."),
    "mismatch": StatusLook("≠", "mismatch", "A wrong result, with no error."),
    "leak": StatusLook("L", "leak", "Device memory kept growing."),
    "error": StatusLook("!", "error", "An exception that does not say the op is unsupported."),
    "blocked": StatusLook("B", "blocked", "A prediction: it needs something that the profile lacks."),
    "slow": StatusLook("S", "slow", "Right, but far slower than this device should be."),
    "not_run": StatusLook("?", "not run", "The run did not get to it."),
    "unsupported": StatusLook("∅", "unsupported", "The backend says that it lacks this."),
    "unknown": StatusLook("~", "unknown", "This kind of run can't tell."),
    "not_applicable": StatusLook("·", "not applicable", "No such op, or no reference to compare with."),
}
_RANKED_AFTER = {"error": ("blocked",), "unsupported": ("unknown", "no_known_blocker", "unchecked")}
"""Where the four stand-ins go among the statuses."""
_RANKED = [name for status in WORST_FIRST for name in (status, *_RANKED_AFTER.get(status, ()))]
RUNS_THROUGH = frozenset({"pass", "unchecked", "no_known_blocker"})
SAYS_NOTHING = frozenset({"not_run", "unknown", "not_applicable"})
FAILING_VERDICTS = frozenset({*FAILING, "blocked"})

EVIDENCE_LABELS: dict[Evidence, str] = {
    "amd-hardware": "AMD hardware",
    "other-hardware": "another vendor's GPU, not AMD hardware",
    "software": "software, not AMD hardware",
    "simulated": "simulated, not AMD hardware",
    "predicted": "predicted, not measured on AMD hardware",
    "unknown": "not known to be AMD hardware",
}
ROUTING_CAVEAT = "Routing only: it shows what falls back, is refused or aborts, and nothing about values or speed."

_PREDICTIONS = {BLOCKED: "blocked", FALLS_BACK: "no_known_blocker", CLEAR: "no_known_blocker"}


def verdict(cell: Cell, evidence: Evidence) -> str:
    """A key of `STATUS_LOOKS`: the status, unless that would pass off a prediction or mere routing as a check."""
    if evidence == "predicted":
        if "prediction" in cell.metrics:
            return _PREDICTIONS.get(str(cell.metrics["prediction"]), "unknown")
        return "no_known_blocker" if cell.status == "pass" else cell.status
    if cell.status == "not_applicable" and "routing" in cell.metrics:
        return "unchecked" if cell.metrics["routing"] == "ran" else "unknown"
    return cell.status


def rank(name: str) -> int:
    """Of a verdict. The worst has the lowest."""
    return _RANKED.index(name)


def falls_back(cell: Cell) -> bool:
    return cell.placement == "fallback" or cell.metrics.get("prediction") == FALLS_BACK


def is_predicted_speed(cell: Cell, evidence: Evidence) -> bool:
    """Such a cell has timed the simulation, which says nothing about the device that it imitates."""
    return evidence == "predicted" and cell.traits.measures_speed


def in_words(cell: Cell, evidence: Evidence) -> str:
    words = STATUS_LOOKS[verdict(cell, evidence)].label + (" with CPU fallback" if falls_back(cell) else "")
    return f"{words}, PyTorch's own fault" if only_pytorch_fails(cell) else words


def count_verdicts(verdicts: Iterable[str]) -> dict[str, int]:
    counts = Counter(verdicts)
    return {name: counts[name] for name in STATUS_LOOKS if name in counts}


def is_routing_only(matrix: Matrix) -> bool:
    return matrix.environment.computes_nothing or any("routing" in cell.metrics for cell in matrix.cells)


def caveats(matrix: Matrix) -> list[str]:
    routing = ROUTING_CAVEAT if is_routing_only(matrix) else ""
    workarounds = matrix.run.options.get("--amd-workarounds")
    changed = workarounds and f"Measured with workarounds, so this is not the device by itself: {workarounds}."
    return list(filter(None, [CAVEATS.get(matrix.evidence), routing, changed]))


def is_whole(matrix: Matrix) -> bool:
    return matrix.complete and matrix.run.shard in ("", "1/1")


def label(evidence: Evidence, routing_only: bool, whole: bool) -> str:
    parts = [EVIDENCE_LABELS[evidence]]
    if routing_only:
        parts.append("routing only")
    if not whole:
        parts.append("incomplete")
    return "; ".join(parts)


def evidence_label(matrix: Matrix) -> str:
    return label(matrix.evidence, is_routing_only(matrix), is_whole(matrix))


def works_except(cell: Cell) -> list[str]:
    """The case kinds that go wrong in a cell that passes, or whose ordinary samples do; empty for any other."""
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


def exceptions(cell: Cell, evidence: Evidence) -> str:
    kinds = ", ".join(works_except(cell))
    return kinds and f"{'no known blocker' if evidence == 'predicted' else 'works'}, except: {kinds}"
