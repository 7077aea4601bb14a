"""What it means that a program raised."""

import traceback

from pytest_amdgpu.as_cuda.refusals import need_for_cuda
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.callers import place_of
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.outcomes import failure, general_cause
from pytest_amdgpu.prediction.ledger import Ledger
from pytest_amdgpu.program.messages import Ending
from pytest_amdgpu.worker.steps import raised

# It would fail on CUDA too, and can't on the CPU.
_LEFT_ON_THE_CPU = ("Expected all tensors to be on the same device", "to numpy. Use Tensor.cpu()")
_LONGEST_STATEMENT = 100


def ending_by(error: BaseException, backend: Backend, ledger: Ledger) -> Ending:
    if isinstance(error, SystemExit) and not error.code:
        return Ending("finished")
    place, statement = place_of(traceback.extract_tb(error.__traceback__))
    outcome = raised(backend, error)
    if isinstance(error, SystemExit):
        outcome = failure(Cause.RAISED, f"It exits with {error.code!r}", "error")
    need = need_for_cuda(error)
    if need:
        outcome = failure(Cause.NEEDS_CUDA, f"{need[0]} At {place}.\nA way round: {need[1]}", "error", need[0])
    elif not ledger.stopped_by_blocker(error):
        outcome.detail = f"{outcome.detail.rstrip()}\nAt {place}: {statement}"
    if outcome.status == "unsupported":  # a gap is no fault in a suite, but it stops this program
        outcome.status = "error"
    outcome.statement = statement[:_LONGEST_STATEMENT]
    if need or ledger.stopped_by_blocker(error):
        return Ending("needs cuda" if need else "predicted", outcome)
    signature = f"{type(error).__name__} at {place}" if place else general_cause(outcome.detail)
    return Ending("raised", outcome, signature, any(text in str(error) for text in _LEFT_ON_THE_CPU))
