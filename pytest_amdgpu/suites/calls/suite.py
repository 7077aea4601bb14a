"""The parent's side of the calls suite: replays one cell's calls, and accounts for each that was not judged."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.recording import RecordedCall
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.suites.calls.cells import Key, cells_of, chosen
from pytest_amdgpu.suites.calls.corpus import in_dtype
from pytest_amdgpu.suites.calls.tasks import ReplayCalls

FAMILY = "recorded"
_UNJUDGED = ("not_run", "not_applicable")

Screen = Callable[[Device, Sequence[Call], str], list[str] | Outcome]
"""Says why each call must not run on a device at a depth, as `kernels/call_limits.py` does."""


def measure(key: CellKey, device: Device, depth: str, recording: Path | None, screen: Screen) -> Cell:
    """Replays all of a user's calls. Of the corpus it replays those that the depth chooses."""
    known = entries = cells_of(recording)[Key(key.name, key.dtype, key.phase)]
    if not recording:
        entries = [replace(entry, call=in_dtype(entry.call, key.dtype)) for entry in chosen(known, depth)]
    if fatal := device.fatal_dtype(key.dtype):
        return _naming(to_cell(key, [fatal]), entries)
    calls = [entry.call for entry in entries]
    if isinstance(screened := screen(device, calls, depth), Outcome):
        return to_cell(key, [screened])
    reasons = dict(zip(calls, screened, strict=True))
    safe = [entry for entry in entries if not reasons[entry.call]]
    result = device.supervisor.run(ReplayCalls([entry.call for entry in safe], family=FAMILY))
    outcomes = result.outcomes + [_not_run(call, reason) for call, reason in reasons.items() if reason]
    cases = {outcome.index: outcome for outcome in result.outcomes if outcome.family == FAMILY}
    failed = [safe[n] for n, case in cases.items() if case.status in (FAILING | {"unsupported"}) - {"not_run"}]
    judged = sum(case.status not in _UNJUDGED for case in cases.values())
    if not any(outcome.status in FAILING for outcome in result.outcomes):  # after a crash the rest are left out
        lost = [entry for number, entry in enumerate(safe) if number not in cases]
        outcomes += [_not_run(entry.call, "The host could not make its values and try it.") for entry in lost]
    gaps = Counter(x.detail for x in outcomes if x.family == FAMILY and x.status in _UNJUDGED)
    notes = [f"Judged {judged} of the {len(known)} recorded calls."]
    notes += [f"Not judged ({count}): {reason}" for reason, count in gaps.most_common(5)]
    if not recording:
        outcomes = _without_gaps(outcomes, has_judged=judged > 0)
    return _naming(to_cell(key, [Outcome(status=None, notes=notes), *outcomes], flaky=result.flaky), failed)


def _not_run(call: Call, reason: str) -> Outcome:
    return Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=reason, family=FAMILY, label=str(call))


def _without_gaps(outcomes: list[Outcome], has_judged: bool) -> list[Outcome]:
    """Nobody asked for one particular call of the corpus, so one that can't be run here is a note and no failure."""
    is_gap = [outcome.family == FAMILY and outcome.status == "not_run" for outcome in outcomes]
    return [
        Outcome(status=None if has_judged else "not_applicable", detail=outcome.detail) if gap else outcome
        for outcome, gap in zip(outcomes, is_gap, strict=True)
    ]


def _naming(cell: Cell, failed: list[RecordedCall]) -> Cell:
    """Adds the models that make the calls which failed, those that make most of them first."""
    models = [model for model, _ in Counter(model for entry in failed for model in entry.models).most_common()]
    return replace(cell, metrics=cell.metrics | {"models": models}) if models else cell
