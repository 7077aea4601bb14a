"""The one sentence that says how a device did."""

from collections import Counter
from collections.abc import Sequence

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.routing import as_far_as_shown


def headline(matrix: Matrix, found: Sequence[Finding]) -> str:
    matrix = as_far_as_shown(matrix)
    verdicts = Counter(wording.verdict(cell, matrix.evidence) for cell in matrix.cells)
    checked = sum(count for verdict, count in verdicts.items() if verdict not in wording.SAYS_NOTHING)
    if not checked:
        return "Nothing was checked."
    through = sum(verdicts[verdict] for verdict in wording.RUNS_THROUGH)
    if matrix.evidence == "predicted":
        outcome = f"{through:,} of {counted(checked, 'cell')} {'has' if through == 1 else 'have'} no known blocker"
    elif wording.is_routing_only(matrix):
        outcome = f"The backend took {through:,} of {counted(checked, 'cell')}, whose values were not checked"
    else:
        outcome = f"The device passes {through:,} of {counted(checked, 'cell')}"
    so_far = "" if wording.is_whole(matrix) else " so far"
    return f"{outcome}{so_far}, with {_tally(found)}."


def _tally(found: Sequence[Finding]) -> str:
    own = [f for f in found if f.is_fault and f.origin == "device" and f.status != "not_run"]
    silent = sum(finding.severity == "critical" for finding in own)
    fatal = sum(finding.severity == "high" for finding in own)
    worst = [f"{silent:,} silently wrong on everyday input" if silent else "", f"{fatal:,} fatal" if fatal else ""]
    of_which = f" ({', '.join(filter(None, worst))})" if silent or fatal else ""
    others = {
        "known fault": (sum(finding.origin == "pytorch" for finding in found), " of PyTorch's"),
        "gap": (sum(finding.status == "unsupported" for finding in found), " in what it supports"),
    }
    parts = [f"{counted(len(own), 'fault') if own else 'no fault'} of its own{of_which}"]
    parts += [counted(count, noun) + whose for noun, (count, whose) in others.items() if count]
    if falling := {kernel for f in found if f.status == "pass" for kernel in f.kernels or f.ops}:
        parts.append(f"{counted(len(falling), 'op')} on the CPU")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
