"""Checks each op of a model's run against the CPU."""

from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.models.subject import Subject
from pytest_amdgpu.models.watching import unwatched
from pytest_amdgpu.prediction.ledger import Ledger, keeping


def check_each_op(subject: Subject, backward: bool, outcome: Outcome) -> None:
    tracker = ModuleTracker(subject.model)
    checker = OpChecker(tracker)
    try:
        with unwatched(), keeping(Ledger(carrying_on=True)), tracker.attached(), checker:
            subject.run(backward)
    except Exception as error:
        outcome.notes.append(f"Only the first {checker.checked} ops were checked one by one: {error!r:.200}")
    outcome.metrics["ops_checked"] = checker.checked
    if checker.wrong:
        outcome.status, outcome.cause, outcome.detail = "mismatch", "Wrong op", f"The first wrong op: {checker.wrong}."
        outcome.metrics.update(first_wrong_op=checker.wrong.op, first_wrong_module=checker.wrong.module)
