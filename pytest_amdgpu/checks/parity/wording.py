"""Puts what the check of each op found into an outcome."""

from collections import Counter

from msgspec.structs import replace

from pytest_amdgpu.checks.parity.findings import OpFindings, WrongOp
from pytest_amdgpu.results.causes import BY_CODE, Cause
from pytest_amdgpu.results.outcomes import Outcome


def with_op_findings(outcome: Outcome, found: OpFindings) -> Outcome:
    """A copy that says what was wrong and what was not checked. One that has already failed keeps its cause."""
    outcome = _with_coverage(outcome, found)
    if not found.wrong_ops:
        return outcome
    first, *others = found.wrong_ops
    faults = {wrong.known_fault.id: wrong.known_fault for wrong in found.wrong_ops if wrong.known_fault}
    sentences = [outcome.detail, f"The first wrong op: {first}.", _others(others)]
    for fault in faults.values():
        ops = ", ".join(dict.fromkeys(wrong.op for wrong in found.wrong_ops if wrong.known_fault == fault))
        sentences += [f"{ops} meets a known issue of PyTorch's own: {fault.summary}", fault.link]
    if first.known_fault and all(wrong.known_fault for wrong in others):
        outcome = replace(outcome, origin="pytorch", known_fault=first.known_fault.id)
    if outcome.status == "pass":
        outcome = outcome.failed(Cause.WRONG_OP, "", words=cause_in_words(first))
    return replace(outcome, detail=" ".join(filter(None, sentences))).with_metrics(
        {
            "first_wrong_op": first.op,
            "first_wrong_module": first.module or outcome.metrics.get("first_wrong_module", ""),
            "wrong_ops": [{"op": wrong.op, "module": wrong.module, "phase": wrong.phase} for wrong in found.wrong_ops],
            "max_rel_error": max(wrong.error for wrong in found.wrong_ops),
        }
    )


def cause_in_words(wrong: WrongOp) -> str:
    """Says how it is wrong. Its code is `wrong_op` in every case, since baselines list that."""
    cause = BY_CODE[wrong.difference.kind or "wrong_values"]
    how = "" if cause is Cause.WRONG_VALUES else f": {cause.value[0].lower()}{cause.value[1:]}"
    return f"{Cause.WRONG_OP.value}{how}"


def race_note(found: OpFindings) -> str:
    """Explains why outputs that differ from the CPU's were not judged: an op had several right answers."""
    return (
        f"Not checked: the outputs, which differ from the CPU's. {', '.join(found.races)} has several right "
        "answers here, from a repeated index or a tie, and a GPU may give any of them."
    )


def _others(others: list[WrongOp]) -> str:
    if not others:
        return ""
    places = Counter(wrong.op for wrong in others)
    named = [f"{op} in {count} place{'s' if count > 1 else ''}" for op, count in places.items()]
    return f"Also wrong: {', '.join(named)}."


def _with_coverage(outcome: Outcome, found: OpFindings) -> Outcome:
    calls: Counter[str] = Counter()
    notes = list(outcome.notes)
    for (op, reason), count in found.unchecked.items():
        calls[op] += count
        notes.append(f"Not checked: {op}, {count} call{'s' if count > 1 else ''} ({reason}).")
    if found.stopped_by:
        notes.append(f"Only the first {found.checked} ops were checked one by one: {found.stopped_by!r:.200}")
    if not found.checked:
        notes.append("No op at all was checked one by one.")
    return replace(outcome, notes=notes).with_metrics({"ops_checked": found.checked, "ops_unchecked": dict(calls)})
