"""A program's cell, and its report for the terminal."""

import textwrap

from pytest_amdgpu.checks import placement
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.report import mapped_calls
from pytest_amdgpu.report.predictions import BLOCKED, UNKNOWN
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.metrics import Metrics
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.privacy import without_paths

_LABEL_WIDTH, _MOST_FILES = 13, 10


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
    if seen.ending.culprit == "program":
        own = f"{Cause.PROGRAMS_OWN.value}, not the device's"
        outcome.fail(Cause.PROGRAMS_OWN, f"{own}: {outcome.detail}", "error")
    if not seen.ran_to_its_end:
        outcome.notes.append("Not checked: the rest of the program.")
    predicted = next((found.metrics for found in seen.outcomes if "prediction" in found.metrics), Metrics())
    if predicted.get("prediction") == BLOCKED and outcome.status == "pass":
        outcome.fail(Cause.PREDICTED, "It caught an exception that stood for a crash or a wrong result.", "error")
    return [outcome]


def cell_of(key: CellKey, seen: m.Seen, outcomes: list[Outcome]) -> Cell:
    assert seen.ending
    notes = [f"Files: {without_paths(note)}" for note in _file_notes(seen)]
    if not seen.used_device and seen.ending.how not in ("needs cuda", "refused"):
        detail = seen.ending.failure.detail if seen.ending.failure else ""
        return key.cell("not_applicable", detail=detail or "It never used the device.", notes=notes)
    said = [
        f"{each.family.capitalize()}: {each.detail}" for each in outcomes if each.detail and each.family != m.ENDING
    ]
    return to_cell(key, [Outcome(status=None, notes=said + notes), *outcomes])


def lines(cell: Cell, seen: m.Seen, outcomes: list[Outcome]) -> list[str]:
    assert seen.ending
    if cell.status == "not_applicable":
        return [f"{cell.name}: nothing was checked. {cell.detail}", *file_rows(seen)]
    failing = dict.fromkeys(_in_short(outcome, seen.ending) for outcome in outcomes if outcome.status in FAILING)
    rows = {"Ran": [_how_far(seen)]}
    if seen.ending.failure:
        rows["Blocker" if seen.ending.culprit == "device" or seen.ending.how == "died" else "Error"] = [
            seen.ending.failure.detail,
            cell.hint,
        ]
    if cell.metrics.get("prediction") in (BLOCKED, UNKNOWN):
        rows["Predicted"] = cell.metrics["reasons"]
    for outcome in outcomes:
        if outcome.family and outcome.family != m.ENDING:
            rows.setdefault(outcome.family.capitalize(), []).append(outcome.detail)
    rows["Mapped"] = mapped_calls.lines(seen.mapped_calls)
    rows["Notes"] = [note for outcome in outcomes for note in outcome.notes]
    verdict = f"FAILED: {', '.join(failing)}" if failing else "PASSED"
    if seen.ending.how in ("refused", "interrupted"):
        verdict = verdict if len(failing) > bool(seen.ending.failure) else "NOT FINISHED"
    body = [line for label, texts in rows.items() for line in _row(label, texts)]
    return [f"{cell.name}: {verdict}", *body, *file_rows(seen)]


def file_rows(seen: m.Seen) -> list[str]:
    return _row("Files", _file_notes(seen))


def _file_notes(seen: m.Seen) -> list[str]:
    files, originals = seen.files, f"{seen.files.folder}/originals"
    lists = {
        f"It replaced or deleted these, and the originals are in {originals}": files.kept,
        "It moved": files.moved,
        "It was cut short, so these are as they were before": files.restored,
        f"Its own versions are in {files.folder}/written": files.set_aside,
        f"These could NOT be put back, and the originals are in {originals}": files.not_restored,
        "New": files.new,
    }
    notes = [f"{text}: {_listed(paths)}." for text, paths in lists.items() if paths]
    if files.folder and any(len(paths) > _MOST_FILES for paths in lists.values()):
        notes.append(f"All are listed in {files.folder}/log.txt.")
    if seen.left_running:
        notes.append(f"As under python, it left processes running ({seen.left_running}). Their writes are not listed.")
    return notes


def _listed(paths: list[str]) -> str:
    more = len(paths) - _MOST_FILES
    return ", ".join(paths[:_MOST_FILES]) + (f" and {more:,} more" if more > 0 else "")


def _in_short(outcome: Outcome, ending: m.Ending) -> str:
    if outcome.family != m.ENDING:
        return outcome.family
    if ending.culprit == "program":
        return "its own error"
    return "an error" if ending.how == "raised" and not ending.culprit else "a blocker"


def _how_far(seen: m.Seen) -> str:
    assert seen.ending
    steps = counted(seen.steps, seen.unit)
    if seen.ending.how in ("interrupted", "refused"):
        return f"Until it was stopped: {steps}."
    if seen.was_stopped:
        return f"Stopped after {steps}, which is enough; --steps changes that."
    return f"{'To its end' if seen.ran_to_its_end else 'Until it failed'}: {steps}."


def _row(label: str, texts: list[str]) -> list[str]:
    body = textwrap.indent("\n".join(filter(None, texts)), " " * _LABEL_WIDTH)
    return (f"  {label}".ljust(_LABEL_WIDTH) + body[_LABEL_WIDTH:]).splitlines() if body else []
