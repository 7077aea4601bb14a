"""A program's report for the terminal."""

import textwrap
from pathlib import Path

from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.running import Result
from pytest_amdgpu.program.verdict import Verdict
from pytest_amdgpu.report import mapped_calls, predictions
from pytest_amdgpu.report.text import command_line, counted
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.metrics import BLOCKED, UNKNOWN
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.results.summary import script_path

_LABEL_WIDTH, _MOST_FILES = 14, 10


def lines(verdict: Verdict, cell: Cell, report: Path) -> list[str]:
    """Returns the report that `check` prints: a headline, and then labelled rows."""
    result, ending = verdict.result, verdict.result.ending
    if verdict.nothing_checked:
        hints = _row("Warning", predictions.warnings_for_target(verdict.outcomes))
        return [f"{cell.name}: nothing was checked. {cell.detail}", *hints, *_row("Files", file_notes(result))]
    rows = {"Ran": [_how_far(verdict)], "Reached": [_reached(verdict)], "Not reached": [_not_reached(verdict)]}
    if ending.failure:
        is_blocker = ending.culprit == "device" or (ending.how == "died" and not ending.culprit)
        rows["Blocker" if is_blocker else "Error"] = [verdict.outcomes[-1].detail, cell.hint]
    if "targets" in cell.metrics:
        rows = predictions.rows_for_target(cell, rows)
    elif cell.metrics.get("prediction") in (BLOCKED, UNKNOWN):
        rows["Predicted"] = cell.metrics["reasons"]
    for outcome in verdict.outcomes[:-1]:
        if outcome.family:
            rows.setdefault(outcome.family.capitalize(), []).append(outcome.detail)
    if cell.script:
        rows["Script"] = [f"To repeat the call alone: {command_line('python', report / script_path(cell))}"]
    if result.request.checks_values and (cell.script or cell.fallback_ops) and ending.culprit != "program":
        rows["Next"] = ["Run the same command with `fix` in place of `check`, to look for workarounds."]
    rows["Mapped"] = [] if "targets" in cell.metrics else mapped_calls.lines(cell.metrics["mapped_calls"])
    rows["Notes"] = list(dict.fromkeys(note for outcome in verdict.outcomes[:-1] for note in outcome.notes))
    rows["Files"] = file_notes(result)
    return [
        f"{cell.name}: {predictions.headline_for_target(cell, _headline(verdict))}",
        *(line for label, texts in rows.items() for line in _row(label, texts)),
    ]


def _headline(verdict: Verdict) -> str:
    ending = verdict.result.ending
    if failures := dict.fromkeys(_in_short(outcome, ending) for outcome in verdict.failures):
        return f"FAILED: {', '.join(failures)}"
    if ending.culprit == "tool":
        return "NOT CHECKED: a limit of this tool"
    if ending.how == "interrupted":
        return "INTERRUPTED, with no problem so far"
    return "NOT FINISHED" if ending.how == "refused" else "PASSED"


def _in_short(outcome: Outcome, ending: m.Ending) -> str:
    if outcome.family != m.ENDING:
        return {m.COMPILED: "wrong when compiled", m.ERRORS: "errors that it caught"}.get(
            outcome.family, outcome.family
        )
    if ending.culprit == "program":
        return "its own error"
    if ending.how == "died":
        return "it crashed or hung"
    return "an error" if ending.how == "raised" and not ending.culprit else "it can't run on this device"


def _how_far(verdict: Verdict) -> str:
    result, steps = verdict.result, counted(verdict.lead.steps, verdict.lead.unit)
    if result.ending.how == "refused":
        return f"Until it was stopped: {steps}."
    if result.stop:
        return f"Stopped after {steps}, {result.stop}."
    return f"{'To its end' if result.ran_to_its_end else 'Until it failed'}: {steps}."


def _reached(verdict: Verdict) -> str:
    coverage, processes = verdict.coverage, sum(seen.used_device for seen in verdict.result.processes)
    phases = " and ".join(phase for phase in m.PHASES if phase in coverage.phases).capitalize()
    calls = f"{counted(coverage.calls, 'call')} on the device" if coverage.calls else ""
    text = ", ".join(filter(None, [phases, calls, f"in {processes} processes" if processes > 1 else ""]))
    return text and f"{text}."


def _not_reached(verdict: Verdict) -> str:
    result = verdict.result
    if result.ran_to_its_end:
        return ""
    if not result.stop:
        return "The rest of the program."
    missing = " or ".join(phase for phase in m.PHASES if phase not in verdict.coverage.phases)
    rest = f"The rest of the program{f', with any {missing} that it has' if missing else ''}."
    return rest if result.port else f"{rest} To go further, give --steps a higher number, or make the run shorter."


def file_notes(result: Result) -> list[str]:
    """Says which files the program changed, and where their originals are."""
    files, originals = result.files, f"{result.files.folder}/originals"
    why = "It runs again" if result.request.program.runs_again else "It was cut short"
    why = "Its values were fake" if result.request.program.fakes_values else why
    lists = {
        f"It replaced or deleted these, and the originals are in {originals}": files.kept,
        "It moved": files.moved,
        f"{why}, so these are as they were before": files.restored,
        f"Its own versions are in {files.folder}/written": files.set_aside,
        f"These could NOT be put back, and the originals are in {originals}": files.not_restored,
        "New": files.new,
    }
    notes = [f"{text}: {_listed(paths)}." for text, paths in lists.items() if paths]
    if files.folder and any(len(paths) > _MOST_FILES for paths in lists.values()):
        notes.append(f"All are listed in {files.folder}/log.txt.")
    if result.left_running:
        notes.append(
            f"As under python, it left processes running ({result.left_running}). Their writes are not listed."
        )
    return notes


def _listed(paths: list[str]) -> str:
    more = len(paths) - _MOST_FILES
    return ", ".join(paths[:_MOST_FILES]) + (f" and {more:,} more" if more > 0 else "")


def _row(label: str, texts: list[str]) -> list[str]:
    body = textwrap.indent("\n".join(filter(None, texts)), " " * _LABEL_WIDTH)
    return (f"  {label}".ljust(_LABEL_WIDTH) + body[_LABEL_WIDTH:]).splitlines() if body else []
