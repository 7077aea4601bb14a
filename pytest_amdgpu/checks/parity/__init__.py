"""Checks every aten op of a model against the CPU, in higher precision, from that op's own inputs.

No tolerance on a model's output catches a 1% bug in float16, and none can say where it is. This does both.
"""

from pytest_amdgpu.checks.parity.checker import EachOp, OpChecker, check_each_op
from pytest_amdgpu.checks.parity.findings import OpFindings, RaisingOp, WrongOp
from pytest_amdgpu.checks.parity.wording import cause_in_words, race_note, with_op_findings

__all__ = [
    "EachOp",
    "OpChecker",
    "OpFindings",
    "RaisingOp",
    "WrongOp",
    "cause_in_words",
    "check_each_op",
    "race_note",
    "with_op_findings",
]
