"""The few sentences that say how a device did."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Evidence, Matrix
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.support import RUNS_THROUGH, SAYS_NOTHING, verdict

_OF_OPS = {
    "works": ("works", "work"),
    "unchecked": ("runs (values unchecked)", "run (values unchecked)"),
    "no_known_blocker": ("has no known blocker", "have no known blocker"),
    "partly": ("is partly supported", "are partly supported"),
    "cpu": ("runs on the CPU", "run on the CPU"),
    "unsupported": ("is not supported", "are not supported"),
    "fails": ("fails", "fail"),
    "untested": ("was not judged", "were not judged"),
}


def headline(matrix: Matrix, found: Sequence[Finding]) -> str:
    """Sums up one run in a few sentences."""
    matrix = as_far_as_shown(matrix)
    verdicts = {cell.id: verdict(cell, matrix.evidence) for cell in matrix.cells}
    return headline_of(verdicts, found, matrix.evidence, wording.is_routing_only(matrix), wording.is_whole(matrix))


def headline_of(
    verdicts: Mapping[str, str], found: Sequence[Finding], evidence: Evidence, routing_only: bool, whole: bool
) -> str:
    """Says how many tests pass, and how many bugs were found.

    `verdicts` are by the id of their cell. Its total is that of every table: all of the cells.
    """
    counts = Counter(verdicts.values())
    unjudged = sum(counts[name] for name in SAYS_NOTHING)
    if unjudged == len(verdicts):
        return "Nothing was checked."
    through = sum(counts[name] for name in RUNS_THROUGH)
    share = f"{through:,} of {counted(len(verdicts), 'test')}{'' if whole else ' so far'}"
    if evidence == "predicted":
        outcome = f"{share} {'has' if through == 1 else 'have'} no known blocker"
    elif routing_only:
        outcome = f"The backend took {share}, whose values were not checked"
    else:
        outcome = f"The device passes {share}"
    outcome += f"; {unjudged:,} {'was' if unjudged == 1 else 'were'} not judged." if unjudged else "."
    explained = {cell_id for finding in found if finding.status != "pass" for cell_id in finding.cells}
    failing = {cell_id for cell_id, name in verdicts.items() if name in wording.FAILING_VERDICTS - SAYS_NOTHING}
    unexplained = _agreeing(len(failing - explained), "test fails", "tests fail")
    doubt = unexplained and f"{unexplained} with no evidence that the device is the cause."
    return " ".join(filter(None, [outcome, _bugs(found, evidence), doubt, _others(found)]))


def ops_in_words(levels: Mapping[str, int]) -> str:
    """A sentence from the number of ops at each level of support, or "" if no op was tested."""
    parts = [_agreeing(count, *_OF_OPS[level]) for level, count in levels.items()]
    return f"Of {counted(sum(levels.values()), 'op')}, {listed(parts, len(parts))}." if parts else ""


def _agreeing(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}" if count else ""


def _bugs(found: Sequence[Finding], evidence: Evidence) -> str:
    own = [f for f in found if f.is_fault and f.origin == "device" and f.status != "not_run"]
    how = ("is predicted", "are predicted") if evidence == "predicted" else ("was found in it", "were found in it")
    if not own:
        return f"No bug {how[0]}."
    silent = sum(finding.severity == "critical" for finding in own)
    fatal = sum(finding.status in ("crash", "timeout") for finding in own)
    worst = [
        _agreeing(silent, "gives wrong results in common calls", "give wrong results in common calls"),
        _agreeing(fatal, "crashes or hangs", "crash or hang"),
    ]
    which = " and ".join(filter(None, worst))
    if len(own) == 1:
        return f"1 bug {how[0]}{which and f', which {which[2:]}'}."
    return f"{len(own):,} bugs {how[1]}{which and f', of which {which}'}."


def _others(found: Sequence[Finding]) -> str:
    falling = {kernel for f in found if f.status == "pass" for kernel in f.kernels or f.ops}
    gaps = sum(finding.status == "unsupported" and finding.origin == "device" for finding in found)
    origins = Counter(finding.origin for finding in found)
    parts = [
        _agreeing(origins["pytorch"], "known issue in PyTorch itself", "known issues in PyTorch itself"),
        _agreeing(gaps, "unsupported feature", "unsupported features"),
        _agreeing(len(falling), "kernel that runs on the CPU", "kernels that run on the CPU"),
        _agreeing(origins["tool"], "false alarm of this tool", "false alarms of this tool"),
    ]
    return f"The results also show {listed(list(filter(None, parts)), 4)}." if any(parts) else ""
