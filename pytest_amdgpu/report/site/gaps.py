"""Which cells run a model, and what stands in its way."""

import re
from typing import NamedTuple

from pytest_amdgpu.matrix.document import Cell, Evidence
from pytest_amdgpu.matrix.lookup import aten_names
from pytest_amdgpu.matrix.outcomes import general_cause
from pytest_amdgpu.report import looks
from pytest_amdgpu.workloads.names import ALL as WORKLOADS

FALLBACK = "fallback"
_RUNNING_SUITES = ("fallback", "fp16", "memory", "throughput")


class Gap(NamedTuple):
    """Equal for every workload that it affects."""

    verdict: str
    """Or `FALLBACK`, which slows a model without blocking it."""
    text: str


def workload_of(cell: Cell) -> str:
    """Empty for ops, probes, optimizers on their own, exports and the search for the largest batch."""
    if cell.suite == "models":
        return cell.name
    name = cell.name.removesuffix(".autocast")
    return name if cell.suite in _RUNNING_SUITES and name in WORKLOADS else ""


def gaps_of(cell: Cell, evidence: Evidence) -> tuple[Gap, ...]:
    verdict = looks.verdict(cell, evidence)
    gaps: list[Gap] = []
    if verdict not in looks.RUNS_THROUGH | looks.SAYS_NOTHING:
        first_line = cell.detail.strip().partition("\n")[0]
        # A cause leaves out the op's name, and two missing ops are two gaps.
        missing = aten_names(first_line) if verdict in ("unsupported", "blocked") else []
        gaps += [Gap(verdict, op) for op in missing]
        gaps += [
            Gap(
                problem.status, _without_exception_type(problem.cause) + (f" ({problem.kind})" * _is_mode(problem.kind))
            )
            for problem in cell.problems
            if not (missing and problem.status == cell.status)
        ]
        gaps = gaps or [Gap(verdict, _without_exception_type(general_cause(first_line)) or "no reason was recorded")]
    if looks.falls_back(cell):
        gaps += [Gap(FALLBACK, op) for op in cell.fallback_ops or ["an op that the backend does not name"]]
    return tuple(dict.fromkeys(gaps))


def _is_mode(kind: str) -> bool:
    """A model that fails only in this mode has a way round, which the reader should see."""
    return kind == "inference_mode"


def _without_exception_type(cause: str) -> str:
    return re.sub(r"^(Runtime|NotImplemented)Error: ", "", cause)
