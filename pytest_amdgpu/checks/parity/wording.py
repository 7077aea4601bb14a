"""Puts what the check of each op found into an outcome."""

from collections import Counter

from pytest_amdgpu.checks.parity.checker import OpFindings, WrongOp
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome


def add_to_outcome(found: OpFindings, outcome: Outcome) -> None:
    """An outcome that has already failed keeps its cause."""
    _add_coverage(found, outcome)
    if not found.wrong_ops:
        return
    first, *others = found.wrong_ops
    faults = {wrong.known_fault.id: wrong.known_fault for wrong in found.wrong_ops if wrong.known_fault}
    sentences = [outcome.detail, f"The first wrong op: {first}.", _others(others)]
    for fault in faults.values():
        ops = ", ".join(dict.fromkeys(wrong.op for wrong in found.wrong_ops if wrong.known_fault == fault))
        sentences += [f"{ops} meets a known fault of PyTorch's own: {fault.summary}", fault.link]
    if first.known_fault and all(wrong.known_fault for wrong in others):
        outcome.origin, outcome.known_fault = "pytorch", first.known_fault.id
    if outcome.status == "pass":
        outcome.fail(Cause.WRONG_OP, "")
    outcome.detail = " ".join(sentence for sentence in sentences if sentence)
    outcome.metrics.update(
        {
            "first_wrong_op": first.op,
            "first_wrong_module": first.module or outcome.metrics.get("first_wrong_module", ""),
            "wrong_ops": [{"op": wrong.op, "module": wrong.module, "phase": wrong.phase} for wrong in found.wrong_ops],
        }
    )


def race_note(found: OpFindings) -> str:
    """For a model whose outputs differ from the CPU's."""
    return (
        f"Not checked: the outputs, which differ from the CPU's. {', '.join(found.races)} writes different values to a "
        "repeated index, and a GPU may keep any of them."
    )


def _others(others: list[WrongOp]) -> str:
    if not others:
        return ""
    places = Counter(wrong.op for wrong in others)
    named = [f"{op} in {count} place{'s' if count > 1 else ''}" for op, count in places.items()]
    return f"Also wrong: {', '.join(named)}."


def _add_coverage(found: OpFindings, outcome: Outcome) -> None:
    calls: Counter[str] = Counter()
    for (op, reason), count in found.unchecked.items():
        calls[op] += count
        outcome.notes.append(f"Not checked: {op}, {count} call{'s' if count > 1 else ''} ({reason}).")
    outcome.metrics.update({"ops_checked": found.checked, "ops_unchecked": dict(calls)})
    if found.stopped_by:
        outcome.notes.append(f"Only the first {found.checked} ops were checked one by one: {found.stopped_by!r:.200}")
    if not found.checked:
        outcome.notes.append("No op at all was checked one by one.")
