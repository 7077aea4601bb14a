"""What it means that a program raised, and whose failure that was."""

import dis
import re
import traceback

from msgspec.structs import replace

from pytest_amdgpu.as_cuda.refusals import need_for_cuda
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.checks.callers import place_of, user_path
from pytest_amdgpu.prediction.ledger import Ledger
from pytest_amdgpu.process.steps import raised
from pytest_amdgpu.program.device_errors import LEFT_ON_THE_CPU, FailedCall, chain_of
from pytest_amdgpu.program.each_call import EachCall
from pytest_amdgpu.program.messages import Culprit, Ending, Request
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import failure
from pytest_amdgpu.results.secrets import masked

_NEVER_FROM_A_KERNEL = (ArithmeticError, KeyError, ModuleNotFoundError, NameError, OSError, SyntaxError, StopIteration)
_OF_OUR_MODE = re.compile(r"__torch_dispatch__|[dD]ispatch ?[mM]ode|pytest_amdgpu")
_OF_OUR_MAPPING = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|libcuda\.so|nvcuda\.dll|NVML")
_OF_OUR_SIMULATION = re.compile(r"\bsim\b|(?i:privateuse)")
_STARTED_WRONGLY = {
    r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|environment variable RANK expected": (
        "It expects a launcher. Check that: `pytest-amdgpu check torchrun --nproc_per_node=1 SCRIPT`."
    ),
    r"name 'get_ipython' is not defined": "It was made from a notebook. Check the notebook itself.",
    r"EOFError: EOF when reading a line": "A checked program gets no input. Give it its answers as arguments.",
}
_LONGEST_STATEMENT = 100


def ending_by(
    error: BaseException, call: FailedCall | None, request: Request, backend: Backend, ledger: Ledger, calls: EachCall
) -> Ending:
    """Works out how the program ended, and whose failure that was, from the exception that ended it.

    `call` is the one on the device that raised the error, if any did.
    """
    place, statement = place_of(traceback.extract_tb(error.__traceback__))
    at = f"At {place}: {statement}" if place else ""
    outcome = raised(backend, error)
    if isinstance(error, SystemExit):
        outcome = failure(Cause.RAISED, f"It exits with {error.code!r}", "error")
    # A missing op is no failure in a suite, but it stops this program.
    status = "error" if outcome.status == "unsupported" else outcome.status
    outcome = replace(outcome, status=status, statement=masked(statement)[:_LONGEST_STATEMENT])
    if request.is_prediction and (found := ledger.explain(error)):
        outcome = outcome.failed(Cause.PREDICTED, ledger.describe(found), "error", found.text)
        return Ending("predicted", outcome, "device" if found.effect == "raises" else "tool")
    if limit := next((link for link in chain_of(error) if isinstance(link, ToolLimit)), None):
        return Ending("raised", replace(outcome, detail=masked(_lines(str(limit), at))), "tool")
    if not backend.target and (need := need_for_cuda(error)):
        detail = f"{need[0]} At {place}.\nWorkaround: {need[1]}"
        return Ending("needs cuda", outcome.failed(Cause.NEEDS_CUDA, detail, "error", need[0]), "device")
    if ledger.stopped_by_blocker(error):
        return Ending("predicted", outcome, "device")
    culprit, evidence = (call.culprit, call.evidence) if call else _without_a_call(error, request, calls)
    detail = masked(_lines(outcome.detail.rstrip(), at, evidence))
    return Ending("raised", replace(outcome, detail=detail, script=call.script if call else ""), culprit)


def _lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _without_a_call(error: BaseException, request: Request, calls: EachCall) -> tuple[Culprit | None, str]:
    """The culprit, with the evidence or the advice."""
    text = f"{type(error).__name__}: {error}"
    if advice := next((advice for sign, advice in _STARTED_WRONGLY.items() if re.search(sign, text)), ""):
        return None, advice
    if any(sign in text for sign in LEFT_ON_THE_CPU):
        return "program", ""
    if not isinstance(error, OSError) and _OF_OUR_MODE.search(text):
        return "tool", "It comes from the way in which this tool watches each call."
    if request.maps_cuda and _OF_OUR_MAPPING.search(text):
        return "tool", "It looked for CUDA in a way that the mapping does not cover."
    if request.info.evidence == "simulated" and not isinstance(error, OSError) and _OF_OUR_SIMULATION.search(text):
        return "tool", "It has met the simulated device's own name, which no GPU has."
    if re.search(r"Could not run '.*' with arguments from the '(Autocast|Autograd)?PrivateUse1'", text):
        return "device", ""  # the dispatcher found no kernel before our mode saw the call
    if calls.has_found_wrong_ops:
        return None, "It may follow from the wrong results."
    if isinstance(error, _NEVER_FROM_A_KERNEL) or _is_from_a_raise_of_its_own(error):
        return "program", ""
    return None, ""


def _is_from_a_raise_of_its_own(error: BaseException) -> bool:
    """Not an assertion, nor a complaint about the GPU: either may be the program's way of noticing the device."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if not trace or error.__cause__ or error.__context__ or not user_path(trace.tb_frame.f_code.co_filename):
        return False
    if isinstance(error, AssertionError) or re.search(r"(?i)cuda|gpu|nvidia|device", str(error)):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
