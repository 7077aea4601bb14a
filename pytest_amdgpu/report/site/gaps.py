"""Which cells run a model, and what stands in its way."""

import re
from typing import NamedTuple

from pytest_amdgpu.matrix.document import Cell, Evidence
from pytest_amdgpu.matrix.lookup import aten_names
from pytest_amdgpu.matrix.outcomes import general_cause
from pytest_amdgpu.matrix.summary import cause_in_words
from pytest_amdgpu.report import wording

FALLBACK = "fallback"
_WHOLE_STEPS = ("training", "inference")


class Gap(NamedTuple):
    """Equal for every workload that it affects."""

    verdict: str
    """Or `FALLBACK`, which slows a model without blocking it."""
    text: str


def workload_of(cell: Cell) -> str:
    """Empty for ops, probes, optimizers on their own, data loaders, exports and the search for the largest batch."""
    if cell.suite == "models":
        return cell.name
    name = cell.name.removesuffix(".autocast")
    # The fallback suite takes a step apart into its phases. After a dot comes what else is done with a model.
    runs_a_step = cell.phase in _WHOLE_STEPS or cell.suite == "fallback"
    return name if runs_a_step and "." not in name and name != "dataloader" else ""


def gaps_of(cell: Cell, evidence: Evidence) -> tuple[Gap, ...]:
    verdict = wording.verdict(cell, evidence)
    blockers = [] if verdict in wording.RUNS_THROUGH | wording.SAYS_NOTHING else _blockers(cell, verdict)
    unnamed = ["an op that the backend does not name"] if wording.falls_back(cell) and not blockers else []
    # An op that the CPU lacks too is first handed to it, and is still only one gap.
    fallbacks = [op for op in cell.fallback_ops or unnamed if op not in (gap.text for gap in blockers)]
    return tuple(dict.fromkeys([*blockers, *(Gap(FALLBACK, op) for op in fallbacks)]))


def _blockers(cell: Cell, verdict: str) -> list[Gap]:
    first_line = cell.detail.strip().partition("\n")[0]
    missing = _missing(first_line) if verdict in ("unsupported", "blocked") else []
    gaps = [Gap(verdict, name) for name in missing]
    for problem in cell.problems:
        if not missing or problem.status != cell.status:
            # A model that fails only in this mode has a way round, which the reader should see.
            mode = " (inference_mode)" if problem.kind == "inference_mode" else ""
            gaps.append(Gap(problem.status, _without_exception_type(cause_in_words(problem)) + mode))
    return gaps or [Gap(verdict, _without_exception_type(general_cause(first_line)) or "no reason was recorded")]


def _missing(message: str) -> list[str]:
    """A cause leaves out the op's name, but two missing ops are two gaps."""
    # With no autocast or sparse tensors, torch blames whichever op came first.
    if feature := re.search(r"from the '(Autocast|Sparse|Quantized|Nested)\w*' backend", message):
        return ["autocast" if feature[1] == "Autocast" else f"{feature[1].lower()} tensors"]
    return aten_names(message)


def _without_exception_type(cause: str) -> str:
    return re.sub(r"^(Runtime|NotImplemented)Error: ", "", cause)
