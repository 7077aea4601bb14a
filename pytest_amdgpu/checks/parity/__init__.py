"""Checks every aten op of a model against the CPU, in higher precision, from that op's own inputs.

No tolerance on a model's output catches a 1% fault in float16, and none can say where it is. This does both.
"""

from pytest_amdgpu.checks.parity.checker import OpChecker, OpFindings, RaisingOp, WrongOp
from pytest_amdgpu.checks.parity.running import EachOp, check_each_op
from pytest_amdgpu.checks.parity.wording import add_to_outcome, race_note

__all__ = ["EachOp", "OpChecker", "OpFindings", "RaisingOp", "WrongOp", "add_to_outcome", "check_each_op", "race_note"]
