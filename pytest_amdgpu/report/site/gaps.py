"""Which cells run a model, and what stands in its way."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pytest_amdgpu.base.advice import advice_for, explanations, table, workaround_in
from pytest_amdgpu.report.html_data import is_of_inference_mode
from pytest_amdgpu.results import support
from pytest_amdgpu.results.document import Cell, Evidence
from pytest_amdgpu.results.fallbacks import falls_back, ops_on_cpu
from pytest_amdgpu.results.lookup import aten_names
from pytest_amdgpu.results.outcomes import general_cause
from pytest_amdgpu.results.summary import cause_in_words

FALLBACK = "fallback"
_WHOLE_STEPS = ("training", "inference")
_USE_NO_GRAD = "directml-inference-mode"


class Gap(NamedTuple):
    """Equal for every workload that it affects."""

    verdict: str
    """Or `FALLBACK`, which slows a model without blocking it."""
    text: str
    advice: str = ""
    is_of_mode: bool = False
    """It is met only under inference_mode."""


def workload_of(cell: Cell) -> str:
    """Empty for ops, probes, optimizers on their own, data loaders, exports and the search for the largest batch."""
    if cell.traits.is_users:
        return cell.name
    name = cell.name.removesuffix(".autocast")
    # The fallback suite takes a step apart into its phases. After a dot comes what else is done with a model.
    runs_a_step = cell.phase in _WHOLE_STEPS or cell.traits.measures_fallbacks
    return name if runs_a_step and "." not in name and name != "dataloader" else ""


def gaps_of(cell: Cell, evidence: Evidence) -> tuple[Gap, ...]:
    """Lists what keeps a model's cell from running wholly on the device: its blockers and its fallbacks."""
    verdict = support.verdict(cell, evidence)
    blockers = [] if verdict in support.RUNS_THROUGH | support.SAYS_NOTHING else _blockers(cell, verdict)
    unnamed = ["an op that the backend does not name"] if falls_back(cell) and not blockers else []
    fallbacks = [op for op in ops_on_cpu(cell) or unnamed if op not in (gap.text for gap in blockers)]
    return tuple(dict.fromkeys([*blockers, *(Gap(FALLBACK, op, workaround_in(op)) for op in fallbacks)]))


def avoidable(cell: Cell, gaps: Sequence[Gap]) -> tuple[Gap, ...]:
    """The blockers that this cell has got past: under no_grad, or in the trial of a known workaround."""
    blockers = [gap for gap in gaps if gap.verdict != FALLBACK]
    if len(blockers) == 1 and blockers[0].advice and "workaround" in cell.metrics and advice_for(cell.detail):
        return tuple(blockers)
    return tuple(gap for gap in blockers if gap.is_of_mode)


def _blockers(cell: Cell, verdict: str) -> list[Gap]:
    first_line = cell.detail.strip().partition("\n")[0]
    in_any_mode = {cause_in_words(problem) for problem in cell.problems if not is_of_inference_mode(problem)}
    is_only_mode = bool(cell.problems) and not in_any_mode
    missing = _missing(first_line) if verdict in ("unsupported", "blocked") and not is_only_mode else []
    gaps = [Gap(verdict, name, workaround_in(name)) for name in missing]
    for problem in cell.problems:
        cause = cause_in_words(problem)
        text = _without_exception_type(cause)
        if cause not in in_any_mode:
            gaps.append(Gap(problem.status, f"{text} (inference_mode)", table()[_USE_NO_GRAD].fix, is_of_mode=True))
        elif not missing or problem.status != cell.status:
            gaps.append(Gap(problem.status, text, _advice(cause)))
    reason = _without_exception_type(general_cause(first_line)) or "no reason was recorded"
    return gaps or [Gap(verdict, reason, _advice(first_line))]


def _advice(message: str) -> str:
    return next((known.fix for known in explanations(message)), "") or workaround_in(message)


def _missing(message: str) -> list[str]:
    """A cause leaves out the op's name, but two missing ops are two gaps."""
    # With no autocast or sparse tensors, torch blames whichever op came first.
    if feature := re.search(r"from the '(Autocast|Sparse|Quantized|Nested)\w*' backend", message):
        return ["autocast" if feature[1] == "Autocast" else f"{feature[1].lower()} tensors"]
    return aten_names(message)


def _without_exception_type(cause: str) -> str:
    return re.sub(r"^(Runtime|NotImplemented)Error: ", "", cause)
