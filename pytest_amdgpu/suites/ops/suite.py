"""The parent's side of the ops suite."""

import re
from itertools import compress

from msgspec.structs import replace

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.supervisor import TaskResult
from pytest_amdgpu.results.catalogue import BASE_FAMILIES, catalogue
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.findings.symptoms import separate_faults
from pytest_amdgpu.results.known_issues import KnownIssue, suspects
from pytest_amdgpu.results.outcomes import Outcome, cases_by_problem, deciding_case, to_cell
from pytest_amdgpu.results.support import as_working, ordinary_cases_pass
from pytest_amdgpu.suites.ops import limit_cases, limits
from pytest_amdgpu.suites.ops.cell import PARTNERS, OpCell
from pytest_amdgpu.suites.ops.recipes import BlameCases, ExplainCase, ListUncatalogued, RunCases

_MOST_OTHER_SCRIPTS = 2
_MOST_AVOIDED = 3
_OF_LARGE_LAUNCHES = ("grids", limit_cases.FAMILY, "search")
_NAMED_LAUNCH_LIMIT = re.compile(r"(than|exceeds?|most|<=?|limit\w*( of| is)?) \(?6553[56]\b|INT_MAX|32.?bit index")
_REFUSED_LAUNCH = re.compile(r"(CUDA|HIP) error: invalid (configuration )?argument")
_BATCH_ON_A_SHORT_AXIS = re.compile(r"nn\.functional\.(scaled_dot_product_attention|pad)\b")
"""PyTorch puts their batch on an axis of the launch grid that holds 65,535, for every vendor (pytorch#142228)."""


def uncatalogued_ops(device: Device) -> list[str]:
    """Asks the worker for the ops that its torch has and the shipped catalogue lacks."""
    outcomes = device.supervisor.run(ListUncatalogued()).outcomes
    return [name for outcome in outcomes[:1] for name in outcome.notes]


def measure(key: CellKey, device: Device, depth: str, families: tuple[str, ...]) -> Cell:
    """Tests one op in one dtype and phase on the device, and returns the result."""
    category = catalogue()[key.name].category
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal], category=category)
    mixes = "types" in families
    partners = tuple(dtype for dtype in PARTNERS if mixes and device.dtype_outcome(dtype).status == "pass")
    resets = device.supervisor.resets
    request, result = _run_cases(
        device, OpCell(key.name, key.dtype, key.phase == "backward", families, depth, partners)
    )
    outcomes = [within_launch_limits(key.name, case) for case in result.outcomes]
    for issue in suspects(key.name, key.dtype, key.phase):
        if device.supervisor.resets == resets:
            outcomes = _blamed(issue, outcomes, device, request)
    deciding = deciding_case(outcomes)
    if deciding and deciding.status in FAILING and deciding.family:
        for case in (deciding, *_of_other_faults(deciding, outcomes)):
            explained = _explained(case, device, request, has_reset=device.supervisor.resets > resets)
            outcomes = [explained if outcome is case else outcome for outcome in outcomes]
    if limit_cases.FAMILY in families:
        beyond = limits.run_limits(key, device, depth, outcomes, has_reset=device.supervisor.resets > resets)
        outcomes += [within_launch_limits(key.name, case) for case in beyond]
    cell = to_cell(key, outcomes, category=category, flaky=result.flaky)
    if cell.status == "unsupported" and "pass" in cell.cases and _op_works(outcomes, device, request):
        return as_working(cell)
    return cell


def _run_cases(device: Device, request: OpCell) -> tuple[OpCell, TaskResult]:
    """torch's CPU kernels have crashes of their own. The cell comes back without the cases that meet one."""
    result = device.supervisor.run(RunCases(request))
    if not result.unplannable:
        return request, result
    family, case = result.unplannable.family, result.unplannable.case
    if case and len(request.avoided) < _MOST_AVOIDED:
        request, result = _run_cases(device, replace(request, avoided=(*request.avoided, case)))
        result.note(f"A case was left out, since the CPU's own kernel crashes or hangs on it: {case}")
        return request, result
    if family in BASE_FAMILIES:
        detail = "There is no reference: the CPU crashes or hangs."
        return request, TaskResult([Outcome(status="not_applicable", detail=detail)])
    others = tuple(other for other in request.families if other != family)
    request, result = _run_cases(device, replace(request, families=others))
    result.note(f"The {family} family was left out: the CPU's own kernel crashes or hangs on its cases.")
    return request, result


def within_launch_limits(op: str, case: Outcome) -> Outcome:
    """The case, as `unsupported` if PyTorch refused a size that its kernel is not meant to take."""
    if _is_beyond_a_launch_limit(op, case):
        return case.failed(Cause.UNSUPPORTED, case.detail, "unsupported", case.cause)
    return case


def _is_beyond_a_launch_limit(op: str, case: Outcome) -> bool:
    if case.family not in _OF_LARGE_LAUNCHES or case.code != Cause.RAISED.code:
        return False
    is_known = _BATCH_ON_A_SHORT_AXIS.match(op) and _REFUSED_LAUNCH.search(case.detail)
    return bool(is_known or _NAMED_LAUNCH_LIMIT.search(case.detail))


def _op_works(outcomes: list[Outcome], device: Device, request: OpCell) -> bool:
    """Only the op's own samples can tell, so they are run now if the chosen families left them out."""
    source = catalogue()[request.name].source
    if source not in request.families:
        outcomes = device.supervisor.run(RunCases(replace(request, families=(source,))), confirm=False).outcomes
    return ordinary_cases_pass(outcomes)


def _blamed(issue: KnownIssue, outcomes: list[Outcome], device: Device, request: OpCell) -> list[Outcome]:
    """Labels the failing cases that this issue explains. A job of its own, so that its death costs the cell nothing."""
    suspected = [case.origin == "device" and _could_be(issue, case) for case in outcomes]
    failures = {case.index: case.status == "error" for case in compress(outcomes, suspected)}
    if not failures:
        return outcomes
    found = device.supervisor.run(BlameCases(request, issue.id, failures), confirm=False).outcomes
    if any(verdict.status for verdict in found):  # the probe crashed, hung or broke the device
        return outcomes
    explained = {verdict.index for verdict in found if verdict.known_fault}
    return [
        replace(case, origin="pytorch", known_fault=issue.id) if is_suspected and case.index in explained else case
        for case, is_suspected in zip(outcomes, suspected, strict=True)
    ]


def _could_be(issue: KnownIssue, case: Outcome) -> bool:
    if not case.family or _lost_the_device(case):
        return False
    if case.status == "error":
        return bool(issue.refusal and re.search(issue.refusal, case.detail))
    return case.status == "mismatch" and issue.is_silent


def _lost_the_device(case: Outcome) -> bool:
    return case.code in (Cause.DEVICE_LOST.code, Cause.GPU_HANG.code, Cause.GPU_MEMORY_FAULT.code)


def _of_other_faults(deciding: Outcome, outcomes: list[Outcome]) -> list[Outcome]:
    """The smallest case of each fault that the deciding case does not show, so that every finding has a script."""
    cases = cases_by_problem(outcomes)
    others = []
    for problems in separate_faults([problem for problem in cases if problem.status in FAILING and problem.family]):
        alike = [case for problem in problems for case in cases[problem]]
        if not any(case is deciding for case in alike) and (example := deciding_case(alike)):
            others.append(example)
    return others[:_MOST_OTHER_SCRIPTS]


def _explained(case: Outcome, device: Device, request: OpCell, has_reset: bool) -> Outcome:
    """The case with its script, its smallest input and the aten ops that it reaches."""
    # Only a mismatch or a plain exception is safe to run again, and none is once the op has reset the GPU.
    safe = not has_reset and case.status in ("mismatch", "error") and not _lost_the_device(case)
    for on_device in (True, False) if safe else (False,):
        for found in device.supervisor.run(ExplainCase(request, case.index, on_device), confirm=False).outcomes:
            if found.script:
                case = replace(case, script=found.script, aten_ops=[*case.aten_ops, *found.aten_ops])
                if found.detail:
                    return replace(case, detail=found.detail, label=found.label)
                again = ["The failing case passed when it was run again on its own."] if on_device else []
                return replace(case, notes=[*case.notes, *again])
    return case
