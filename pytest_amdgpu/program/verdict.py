"""A program's cell, and its report for the terminal."""

import textwrap

from pytest_amdgpu.api import placement
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.document import FAILING, Cell, CellKey
from pytest_amdgpu.matrix.outcomes import Outcome, to_cell
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.report import mapped_calls
from pytest_amdgpu.report.predictions import BLOCKED, UNKNOWN
from pytest_amdgpu.report.text import counted

_LABEL_WIDTH = 13


def outcomes_of(seen: m.Seen, allowed_fallbacks: list[str] | None) -> list[Outcome]:
    """With a list of the allowed fallbacks, any other fails."""
    outcomes = [*seen.outcomes, *_ending(seen)]
    for outcome in outcomes:
        if outcome.family == m.FALLBACKS and outcome.placement == "fallback" and allowed_fallbacks is not None:
            ops = outcome.fallback_ops or [""]
            if not all(placement.is_allowed(op, placement.patterns(allowed_fallbacks)) for op in ops):
                outcome.fail(Cause.CPU_FALLBACK, outcome.detail, "error")
    return outcomes


def _ending(seen: m.Seen) -> list[Outcome]:
    assert seen.ending
    outcome = seen.ending.failure or Outcome(status="pass")
    outcome.family, outcome.metrics = m.ENDING, {"steps": seen.steps, "mapped_calls": seen.mapped_calls}
    if seen.ending.is_own_bug:
        own = f"{Cause.PROGRAMS_OWN.value}, not the device's"
        outcome.fail(Cause.PROGRAMS_OWN, f"{own}: {outcome.detail}", "error")
    if seen.ending.how != "finished":
        outcome.notes.append("Not checked: the rest of the program.")
    predicted = next((found.metrics for found in seen.outcomes if "prediction" in found.metrics), {})
    if predicted.get("prediction") == BLOCKED and outcome.status == "pass":
        outcome.fail(Cause.PREDICTED, "It caught an exception that stood for a crash or a wrong result.", "error")
    return [outcome]


def cell_of(key: CellKey, seen: m.Seen, outcomes: list[Outcome]) -> Cell:
    assert seen.ending
    if not seen.used_device and seen.ending.how != "needs cuda":
        detail = seen.ending.failure.detail if seen.ending.failure else ""
        return key.cell("not_applicable", detail=detail or "It never used the device.")
    said = [
        f"{each.family.capitalize()}: {each.detail}" for each in outcomes if each.detail and each.family != m.ENDING
    ]
    return to_cell(key, [Outcome(status=None, notes=said), *outcomes])


def lines(cell: Cell, seen: m.Seen, outcomes: list[Outcome]) -> list[str]:
    assert seen.ending
    if cell.status == "not_applicable":
        return [f"{cell.name}: nothing was checked. {cell.detail}"]
    failing = dict.fromkeys(_in_short(outcome) for outcome in outcomes if outcome.status in FAILING)
    rows = {"Ran": [_how_far(seen)]}
    if seen.ending.failure:
        rows["Error" if seen.ending.is_own_bug else "Blocker"] = [seen.ending.failure.detail, cell.hint]
    if cell.metrics.get("prediction") in (BLOCKED, UNKNOWN):
        rows["Predicted"] = cell.metrics["reasons"]
    for outcome in outcomes:
        if outcome.family and outcome.family != m.ENDING:
            rows.setdefault(outcome.family.capitalize(), []).append(outcome.detail)
    rows["Mapped"] = mapped_calls.lines(seen.mapped_calls)
    rows["Notes"] = [note for outcome in outcomes for note in outcome.notes]
    verdict = f"FAILED: {', '.join(failing)}" if failing else "PASSED"
    return [f"{cell.name}: {verdict}", *(line for label, texts in rows.items() for line in _row(label, texts))]


def _in_short(outcome: Outcome) -> str:
    if outcome.family != m.ENDING:
        return outcome.family
    return "its own error" if outcome.code == Cause.PROGRAMS_OWN.code else "a blocker"


def _how_far(seen: m.Seen) -> str:
    assert seen.ending
    steps = counted(seen.steps, seen.unit)
    if seen.ending.how == "stopped":
        return f"Stopped after {steps}, which is enough; --steps changes that."
    return f"{'To its end' if seen.ending.how == 'finished' else 'Until it failed'}: {steps}."


def _row(label: str, texts: list[str]) -> list[str]:
    body = textwrap.indent("\n".join(filter(None, texts)), " " * _LABEL_WIDTH)
    return (f"  {label}".ljust(_LABEL_WIDTH) + body[_LABEL_WIDTH:]).splitlines() if body else []
