"""What it means that a program raised, and whose failure that was."""

import dis
import traceback

from pytest_amdgpu.as_cuda.refusals import need_for_cuda
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.callers import place_of, user_path
from pytest_amdgpu.prediction.ledger import Ledger
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.program.each_op import EachOp
from pytest_amdgpu.program.messages import Culprit, Ending
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import failure
from pytest_amdgpu.results.secrets import masked

# It would fail on CUDA too.
_LEFT_ON_THE_CPU = ("Expected all tensors to be on the same device", "to numpy. Use Tensor.cpu()")
_NEVER_FROM_A_KERNEL = (ArithmeticError, KeyError, NameError, OSError, SyntaxError, StopIteration)
_LONGEST_STATEMENT = 100


def ending_by(error: BaseException, backend: Backend, ledger: Ledger, ops: EachOp) -> Ending:
    place, statement = place_of(traceback.extract_tb(error.__traceback__))
    outcome = raised(backend, error)
    if isinstance(error, SystemExit):
        outcome = failure(Cause.RAISED, f"It exits with {error.code!r}", "error")
    need, is_predicted = need_for_cuda(error), ledger.stopped_by_blocker(error)
    if need:
        outcome = failure(Cause.NEEDS_CUDA, f"{need[0]} At {place}.\nA way round: {need[1]}", "error", need[0])
    elif not is_predicted:
        outcome.detail = f"{outcome.detail.rstrip()}\nAt {place}: {statement}"
    if outcome.status == "unsupported":  # a gap is no fault in a suite, but it stops this program
        outcome.status = "error"
    outcome.statement = masked(statement)[:_LONGEST_STATEMENT]
    if need or is_predicted:
        return Ending("needs cuda" if need else "predicted", outcome, "device")
    culprit, evidence = _culprit(error, ops)
    outcome.detail += f"\n{evidence}" if evidence else ""
    return Ending("raised", outcome, culprit)


def _culprit(error: BaseException, ops: EachOp) -> tuple[Culprit | None, str]:
    """With the evidence. The program is never run again to find out: the one failing call has been."""
    if any(text in str(error) for text in _LEFT_ON_THE_CPU):
        return "program", ""
    if (call := ops.failed_call) and call.message in str(error):
        if call.fails_on_cpu is None:
            return None, f"The failing call is {call.text}. It could not be tried on the CPU."
        if call.fails_on_cpu:
            return "program", f"The same call fails on the CPU: {call.text}."
        return "device", f"The same call works on the CPU: {call.text}."
    if ops.has_found_wrong_ops:
        return None, "It may follow from the wrong results."
    if isinstance(error, (*_NEVER_FROM_A_KERNEL, SystemExit)) or _is_from_a_raise_of_its_own(error):
        return "program", ""
    return None, ""


def _is_from_a_raise_of_its_own(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or error.__cause__ or error.__context__ or not user_path(trace.tb_frame.f_code.co_filename):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
