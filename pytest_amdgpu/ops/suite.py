"""The parent's side of the ops suite."""

import re
from collections.abc import Iterator
from typing import Any

from pytest_amdgpu.matrix.catalogue import catalogue
from pytest_amdgpu.matrix.document import FAILING, Cell, CellKey
from pytest_amdgpu.matrix.known_faults import KnownFault, suspects
from pytest_amdgpu.matrix.outcomes import Outcome, deciding_case, to_cell
from pytest_amdgpu.matrix.support import as_working, ordinary_cases_pass
from pytest_amdgpu.ops.depth import BASE_FAMILIES
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.worker.supervisor import DEVICE_LOST, TaskResult

_TASKS = "pytest_amdgpu.ops.tasks"
PARTNERS = ("bool", "int64", "int32", "uint8", "float16", "float32", "float64")
"""The dtypes that the `types` family mixes in, where the device has them."""


def cells(settings: Settings) -> Iterator[CellKey]:
    for name, listing in catalogue().items():
        if listing.source == "opinfo" or settings.families != ("opinfo",):
            # An op with no dtype still gets a cell, which says why.
            yield from (CellKey("ops", name, dtype, "forward") for dtype in listing.forward or ["float32"])
            yield from (CellKey("ops", name, dtype, "backward") for dtype in listing.backward)


def uncatalogued_ops(device: Device) -> list[str]:
    outcomes = device.supervisor.run(f"{_TASKS}:plan_uncatalogued", {}).outcomes
    return [name for outcome in outcomes[:1] for name in outcome.notes]


def measure(key: CellKey, device: Device, settings: Settings) -> Cell:
    category = catalogue()[key.name].category
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal], category=category)
    mixes = "types" in settings.families
    parameters: dict[str, Any] = {
        "name": key.name,
        "dtype": key.dtype,
        "backward": key.phase == "backward",
        "depth": settings.depth,
        "families": settings.families,
        "partners": [dtype for dtype in PARTNERS if mixes and device.dtype_outcome(dtype).status == "pass"],
    }
    result = _run_cell(device, parameters)
    for fault in suspects(key.name, key.dtype, key.phase):
        _blame(fault, result.outcomes, device, parameters)
    deciding = deciding_case(result.outcomes)
    if deciding and deciding.status in FAILING and deciding.family:
        result.outcomes += _explain(deciding, device, parameters)
    cell = to_cell(key, result.outcomes, category=category, flaky=result.flaky)
    if cell.status == "unsupported" and "pass" in cell.cases and _op_works(result.outcomes, device, parameters):
        return as_working(cell)
    return cell


def _op_works(outcomes: list[Outcome], device: Device, parameters: dict[str, Any]) -> bool:
    """Only the op's own samples can tell, so they are run now if the chosen families left them out."""
    source = catalogue()[parameters["name"]].source
    if source not in parameters["families"]:
        request = {**parameters, "families": [source]}
        outcomes = device.supervisor.run(f"{_TASKS}:plan_cell", request, confirm=False).outcomes
    return ordinary_cases_pass(outcomes)


def _blame(fault: KnownFault, outcomes: list[Outcome], device: Device, parameters: dict[str, Any]) -> None:
    """Labels the failing cases that this fault explains. A job of its own, so that its death costs the cell nothing."""
    cases = {case.index: case for case in outcomes if case.origin == "device" and _could_be(fault, case)}
    if not cases:
        return
    failures = {str(index): case.status == "error" for index, case in cases.items()}
    request = {**parameters, "fault_id": fault.id, "failures": failures}
    found = device.supervisor.run("pytest_amdgpu.ops.blame:plan_blame", request, confirm=False).outcomes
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
    return case.cause == DEVICE_LOST


def _run_cell(device: Device, parameters: dict[str, Any]) -> TaskResult:
    """torch's CPU kernels have crashes of their own. A family that meets one is taken out of `parameters`."""
    result = device.supervisor.run(f"{_TASKS}:plan_cell", parameters)
    family = result.unplannable
    if not family:
        return result
    if family in BASE_FAMILIES:
        return TaskResult([Outcome(status="not_applicable", detail="There is no reference: the CPU crashes or hangs.")])
    parameters["families"] = [other for other in parameters["families"] if other != family]
    result = _run_cell(device, parameters)
    result.note(f"The {family} family was left out: the CPU's own kernel crashes or hangs on one of its cases.")
    return result


def _explain(case: Outcome, device: Device, parameters: dict[str, Any]) -> list[Outcome]:
    """Gives the deciding case its script and its smallest input, and returns what else was learnt."""
    # Only a mismatch or a plain exception is safe to run again.
    safe = case.status in ("mismatch", "error") and not _lost_the_device(case)
    for on_device in (True, False) if safe else (False,):
        request = {**parameters, "index": case.index, "on_device": on_device}
        for found in device.supervisor.run(f"{_TASKS}:plan_explanation", request, confirm=False).outcomes:
            if found.script:
                case.script = found.script
                if found.detail:
                    case.detail, case.label = found.detail, found.label
                elif on_device:
                    case.notes.append("The failing case passed when it was run again on its own.")
                return [Outcome(status=None, aten_ops=found.aten_ops)]
    return []
