"""How results and evidence are worded, so that no rendering claims more than was measured."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.results.document import FAILING, WORST_FIRST, Cell, Evidence, Matrix
from pytest_amdgpu.results.fallbacks import falls_back
from pytest_amdgpu.results.false_alarms import is_of_an_older_release, only_false_alarms
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.summary import CAVEATS
from pytest_amdgpu.results.support import verdict, works_except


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


def rank(name: str) -> int:
    """Of a verdict. The worst has the lowest."""
    return _RANKED.index(name)


def is_predicted_speed(cell: Cell, evidence: Evidence) -> bool:
    """Such a cell has timed the simulation, which says nothing about the device that it imitates."""
    return evidence == "predicted" and cell.traits.measures_speed


def in_words(cell: Cell, evidence: Evidence) -> str:
    """Words a cell's verdict, with any fallback, and says so if the device is not to blame."""
    words = STATUS_LOOKS[verdict(cell, evidence)].label + (" with CPU fallback" if falls_back(cell) else "")
    if only_false_alarms(cell):
        return f"{words}, a false alarm of this tool"
    return f"{words}, PyTorch's own fault" if only_pytorch_fails(cell) else words


def count_verdicts(verdicts: Iterable[str]) -> dict[str, int]:
    """Totals verdicts, in the order in which reports show them."""
    counts = Counter(verdicts)
    return {name: counts[name] for name in STATUS_LOOKS if name in counts}


def is_routing_only(matrix: Matrix) -> bool:
    """Whether a run shows only where calls go, because its device computes no values."""
    return matrix.environment.computes_nothing or any("routing" in cell.metrics for cell in matrix.cells)


def caveats(matrix: Matrix) -> list[str]:
    """Lists what a reader has to know before trusting a run's results."""
    routing = ROUTING_CAVEAT if is_routing_only(matrix) else ""
    workarounds = matrix.run.options.get("--amd-workarounds")
    changed = workarounds and f"Measured with workarounds, so this is not the device by itself: {workarounds}."
    return list(filter(None, [CAVEATS.get(matrix.evidence), routing, changed, _older_judge(matrix)]))


def _older_judge(matrix: Matrix) -> str:
    if not is_of_an_older_release(matrix):
        return ""
    return (
        f"Judged by pytest-amdgpu {matrix.run.tool_version}, which is older than this release, {VERSION}. "
        "The false alarms that we know of are marked as ours. Measure again before you quote it."
    )


def is_whole(matrix: Matrix) -> bool:
    """Whether a run was finished, and is not just one shard of several."""
    return matrix.complete and matrix.run.shard in ("", "1/1")


def label(evidence: Evidence, routing_only: bool, whole: bool) -> str:
    """Words what kind of device gave some results, and whether they are partial."""
    parts = [EVIDENCE_LABELS[evidence]]
    if routing_only:
        parts.append("routing only")
    if not whole:
        parts.append("incomplete")
    return "; ".join(parts)


def evidence_label(matrix: Matrix) -> str:
    """Words what kind of device a matrix comes from, and whether it is partial."""
    return label(matrix.evidence, is_routing_only(matrix), is_whole(matrix))


def exceptions(cell: Cell, evidence: Evidence) -> str:
    """Words the kinds of case in which an otherwise working op fails, or returns ""."""
    kinds = ", ".join(works_except(cell))
    usual = "no known blocker" if evidence == "predicted" else "runs" if "routing" in cell.metrics else "works"
    return kinds and f"{usual}, except: {kinds}"
