"""One problem for each op that a model meets a fault in, so that a baseline can tell a new one from those it lists."""

from collections.abc import Iterable

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.blame.matcher import known_issue_raised
from pytest_amdgpu.checks.model_parity import Parity
from pytest_amdgpu.checks.parity import RaisingOp, WrongOp
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure


def kind_of(found: WrongOp | RaisingOp) -> str:
    """Without the module, since another layer meets the same fault."""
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
    if wrong_ops and (misfit := parity.misfit) and misfit.found.dtype != misfit.wanted.dtype:
        # No op is held to a dtype, so the wrong ones may not explain this.
        outcomes.append(failure(Cause.WRONG_OUTPUT, f"{misfit.name} has another dtype than on the CPU."))
    for outcome in outcomes:
        outcome.family, outcome.size = check, 1  # the smallest case words the cell, and that is the check's own
    return outcomes


def wrong_op_outcome(wrong: WrongOp) -> Outcome:
    outcome = failure(Cause.WRONG_OP, f"{wrong}.")
    outcome.kind = kind_of(wrong)
    if wrong.known_fault:
        outcome.origin, outcome.known_fault = "pytorch", wrong.known_fault.id
    return outcome


def _raising(raising: RaisingOp, backend: Backend) -> Outcome:
    outcome = raised(backend, raising.error)
    outcome.kind = kind_of(raising)
    if fault := known_issue_raised(raising.error, backend.device):
        outcome.origin, outcome.known_fault = "pytorch", fault.id
    return outcome
