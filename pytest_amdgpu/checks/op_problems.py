"""One problem for each op that a model meets a fault in, so that a baseline can tell a new one from those it lists."""

from collections.abc import Iterable

from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.blame.matcher import KnownIssue, known_issue_raised
from pytest_amdgpu.checks.model_parity import Parity
from pytest_amdgpu.checks.parity import RaisingOp, WrongOp, cause_in_words
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure


def kind_of(found: WrongOp | RaisingOp) -> str:
    """Names a failing op and its phase for a baseline. The module is left out, since other layers fail alike."""
    return f"{found.op} ({found.phase})"


def distinct(wrong_ops: Iterable[WrongOp]) -> list[WrongOp]:
    """One of each kind, and the device's own faults before PyTorch's."""
    by_kind: dict[str, WrongOp] = {}
    for wrong in sorted(wrong_ops, key=lambda wrong: wrong.known_fault is not None):
        by_kind.setdefault(kind_of(wrong), wrong)
    return list(by_kind.values())


def further_problems(check: str, parity: Parity, backend: Backend) -> list[Outcome]:
    """Those beside the check's own outcome, which stands for the first wrong op unless the model raised."""
    wrong_ops = distinct(parity.ops.wrong_ops)
    if parity.error:
        outcomes = [*(_raising(each, backend) for each in parity.ops.raising_ops), *map(wrong_op_outcome, wrong_ops)]
    else:
        outcomes = list(map(wrong_op_outcome, wrong_ops[1:]))
    is_explained = any(wrong.difference.kind == "wrong_dtype" for wrong in wrong_ops)
    if wrong_ops and not is_explained and (gap := parity.gap) and gap.difference.kind == "wrong_dtype":
        outcomes.append(failure(Cause.WRONG_OUTPUT, f"{gap.name} has another dtype than on the CPU."))
    # The smallest case words the cell, and that is the check's own.
    return [replace(outcome, family=check, size=1) for outcome in outcomes]


def wrong_op_outcome(wrong: WrongOp) -> Outcome:
    """Makes the failing outcome for an op that gave a wrong result."""
    outcome = failure(Cause.WRONG_OP, f"{wrong}.", words=cause_in_words(wrong))
    return _blamed(outcome.with_metrics({"max_rel_error": wrong.error}), kind_of(wrong), wrong.known_fault)


def _raising(raising: RaisingOp, backend: Backend) -> Outcome:
    issue = known_issue_raised(raising.error, backend.device)
    return _blamed(raised(backend, raising.error), kind_of(raising), issue)


def _blamed(outcome: Outcome, kind: str, issue: KnownIssue | None) -> Outcome:
    outcome = replace(outcome, kind=kind)
    return replace(outcome, origin="pytorch", known_fault=issue.id) if issue else outcome
