"""The parent's side of the ops suite."""

from collections.abc import Iterator
from typing import Any

from pytest_amdgpu.matrix.document import FAILING, Cell, CellKey
from pytest_amdgpu.matrix.outcomes import Outcome, deciding_case, to_cell
from pytest_amdgpu.ops.catalogue import catalogue
from pytest_amdgpu.ops.depth import BASE_FAMILIES
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.worker.supervisor import TaskResult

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
    deciding = deciding_case(result.outcomes)
    if deciding and deciding.status in FAILING and deciding.family:
        result.outcomes += _explain(deciding, device, parameters)
    return to_cell(key, result.outcomes, category=category, flaky=result.flaky)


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
    safe = case.status in ("mismatch", "error") and not case.detail.startswith("The device was lost")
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
