"""The parent's side of the ops suite."""

import re

from msgspec.structs import replace

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.supervisor import TaskResult
from pytest_amdgpu.results.catalogue import BASE_FAMILIES, catalogue
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.findings.symptoms import separate_faults
from pytest_amdgpu.results.known_issues import KnownFault, suspects
from pytest_amdgpu.results.outcomes import Outcome, cases_by_problem, deciding_case, to_cell
from pytest_amdgpu.results.support import as_working, ordinary_cases_pass
from pytest_amdgpu.suites.ops.cell import PARTNERS, OpCell
from pytest_amdgpu.suites.ops.recipes import BlameCases, ExplainCase, ListUncatalogued, RunCases

_MOST_OTHER_SCRIPTS = 2
_MOST_AVOIDED = 3
_NAMED_LAUNCH_LIMIT = re.compile(r"(than|exceeds?|most|<=?|limit\w*( of| is)?) \(?6553[56]\b")
_REFUSED_LAUNCH = re.compile(r"(CUDA|HIP) error: invalid (configuration )?argument")
_BATCH_ON_A_SHORT_AXIS = re.compile(r"nn\.functional\.(scaled_dot_product_attention|pad)\b")
"""PyTorch puts their batch on an axis of the launch grid that holds 65,535, for every vendor (pytorch#142228)."""


def uncatalogued_ops(device: Device) -> list[str]:
    outcomes = device.supervisor.run(ListUncatalogued()).outcomes
    return [name for outcome in outcomes[:1] for name in outcome.notes]


def measure(key: CellKey, device: Device, depth: str, families: tuple[str, ...]) -> Cell:
    category = catalogue()[key.name].category
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal], category=category)
    mixes = "types" in families
    partners = tuple(dtype for dtype in PARTNERS if mixes and device.dtype_outcome(dtype).status == "pass")
    resets = device.supervisor.resets
    request, result = _run_cases(
        device, OpCell(key.name, key.dtype, key.phase == "backward", families, depth, partners)
    )
    for case in result.outcomes:
        if _is_beyond_a_launch_limit(key.name, case):
            case.fail(Cause.UNSUPPORTED, case.detail, "unsupported", case.cause)
    for fault in suspects(key.name, key.dtype, key.phase):
        if device.supervisor.resets == resets:
            _blame(fault, result.outcomes, device, request)
    deciding = deciding_case(result.outcomes)
    if deciding and deciding.status in FAILING and deciding.family:
        for case in (deciding, *_of_other_faults(deciding, result.outcomes)):
            result.outcomes += _explain(case, device, request, has_reset=device.supervisor.resets > resets)
    cell = to_cell(key, result.outcomes, category=category, flaky=result.flaky)
    if cell.status == "unsupported" and "pass" in cell.cases and _op_works(result.outcomes, device, request):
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


def _is_beyond_a_launch_limit(op: str, case: Outcome) -> bool:
    """Whether PyTorch refused a size that its kernel is not meant to take."""
    if case.family != "grids" or case.code != Cause.RAISED.code:
        return False
    is_known = _BATCH_ON_A_SHORT_AXIS.match(op) and _REFUSED_LAUNCH.search(case.detail)
    return bool(is_known or _NAMED_LAUNCH_LIMIT.search(case.detail))


def _op_works(outcomes: list[Outcome], device: Device, request: OpCell) -> bool:
    """Only the op's own samples can tell, so they are run now if the chosen families left them out."""
    source = catalogue()[request.name].source
    if source not in request.families:
        outcomes = device.supervisor.run(RunCases(replace(request, families=(source,))), confirm=False).outcomes
    return ordinary_cases_pass(outcomes)


def _blame(fault: KnownFault, outcomes: list[Outcome], device: Device, request: OpCell) -> None:
    """Labels the failing cases that this fault explains. A job of its own, so that its death costs the cell nothing."""
    cases = {case.index: case for case in outcomes if case.origin == "device" and _could_be(fault, case)}
    if not cases:
        return
    failures = {index: case.status == "error" for index, case in cases.items()}
    found = device.supervisor.run(BlameCases(request, fault.id, failures), confirm=False).outcomes
    if not any(verdict.status for verdict in found):  # else the witness crashed, hung or broke the device
        for verdict in found:
            if verdict.known_fault:
                cases[verdict.index].origin, cases[verdict.index].known_fault = verdict.origin, verdict.known_fault


def _could_be(fault: KnownFault, case: Outcome) -> bool:
    if not case.family or _lost_the_device(case):
        return False
    if case.status == "error":
        return bool(fault.refusal and re.search(fault.refusal, case.detail))
    return case.status == "mismatch" and fault.is_silent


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


def _explain(case: Outcome, device: Device, request: OpCell, has_reset: bool) -> list[Outcome]:
    """Gives a case its script and its smallest input, and returns what else was learnt."""
    # Only a mismatch or a plain exception is safe to run again, and none is once the op has reset the GPU.
    safe = not has_reset and case.status in ("mismatch", "error") and not _lost_the_device(case)
    for on_device in (True, False) if safe else (False,):
        for found in device.supervisor.run(ExplainCase(request, case.index, on_device), confirm=False).outcomes:
            if found.script:
                case.script = found.script
                if found.detail:
                    case.detail, case.label = found.detail, found.label
                elif on_device:
                    case.notes.append("The failing case passed when it was run again on its own.")
                return [Outcome(status=None, aten_ops=found.aten_ops)]
    return []
