"""Checks each op of a model's run against the CPU."""

from pytest_amdgpu.api.subject import Subject
from pytest_amdgpu.api.watching import unwatched
from pytest_amdgpu.checks.parity import check_run
from pytest_amdgpu.matrix.outcomes import Outcome
from pytest_amdgpu.prediction.ledger import Ledger, keeping


def check_each_op(subject: Subject, backward: bool, outcome: Outcome) -> None:
    with unwatched(), keeping(Ledger(carrying_on=True)):
        check_run(subject.model, lambda: subject.run(backward), outcome)
