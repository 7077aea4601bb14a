"""Checks each op of a model's run against the CPU."""

from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker, add_to_outcome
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
        add_to_outcome(checker, outcome, stopped_by=error)
    else:
        add_to_outcome(checker, outcome)
