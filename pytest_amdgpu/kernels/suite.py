"""The parent's side of the kernels suite."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.kernels import sizing
from pytest_amdgpu.kernels.budgets import budget_for, setting_for
from pytest_amdgpu.kernels.floor import Speed
from pytest_amdgpu.kernels.layers import layers
from pytest_amdgpu.kernels.setting import Setting
from pytest_amdgpu.kernels.shapes import Convolution
from pytest_amdgpu.kernels.tasks import DescribeLayer, MeasureSpeed, RunLayer
from pytest_amdgpu.matrix.causes import Cause
from pytest_amdgpu.matrix.document import FAILING, Cell, CellKey
from pytest_amdgpu.matrix.outcomes import Outcome, deciding_case, to_cell
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.worker.steps import Task
from pytest_amdgpu.worker.supervisor import TaskResult

_SHORT_LIMIT, _LEAST_SECONDS = 1 / 6, 10
"""The share of --amd-timeout that one call gets at first. No call is sized to take more than about a second."""
_MOST_STALLS = 2
"""After so many in one op, dtype and phase, its other layers are not tried."""


@dataclass
class _Learnt:
    """About one device, in this run."""

    settings: dict[str, Setting] = field(default_factory=dict)
    stalled: list[CellKey] = field(default_factory=list)


_learnt: WeakKeyDictionary[Device, _Learnt] = WeakKeyDictionary()


def measure(key: CellKey, device: Device, depth: str, is_alone: bool = False) -> Cell:
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal])
    learnt = _learnt.setdefault(device, _Learnt())
    layer, backward = layers()[key.name], key.phase == "backward"
    stalled = [other for other in learnt.stalled if layers()[other.name].shape.op == layer.shape.op]
    alike = [other.name for other in stalled if (other.dtype, other.phase) == (key.dtype, key.phase)]
    if len(alike) >= _MOST_STALLS:
        detail = f"It was not tried, since {' and '.join(alike)} stalled. Give --amd-rerun this cell to try it."
        return to_cell(key, [Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=detail)])
    is_predicted = device.detection.opened.info.evidence == "predicted"
    if key.dtype not in learnt.settings:
        learnt.settings[key.dtype] = _setting(device, key.dtype, not is_predicted, is_alone)
    setting = learnt.settings[key.dtype]
    budget = budget_for(layer, backward, "quick" if is_predicted else depth, setting)
    work, notes = sizing.fitted(sizing.Work(layer.shape, key.dtype, backward), budget)
    if setting.speed is None:
        notes.append(f"It was not timed: {setting.no_verdict}.")

    # On a GPU, a convolution's first call may search and compile for a minute or more.
    may_search = isinstance(layer.shape, Convolution) and not setting.on_host
    is_known = any(other.name == key.name for other in stalled)
    share = 1 if may_search and not is_known else _SHORT_LIMIT
    result = _run(device, RunLayer(sizing.rungs(work, budget), setting), share, confirm=not is_known)
    deciding = deciding_case(result.outcomes)
    if deciding is None:
        detail = " ".join(["The host could not check it.", *(note for o in result.outcomes for note in o.notes)])
        return to_cell(key, [Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=detail)])
    if deciding.status == "timeout":
        learnt.stalled.append(key)
    if deciding.status in FAILING | {"unsupported"} and deciding.family and not deciding.script:
        for found in device.supervisor.run(DescribeLayer(work), confirm=False).outcomes:
            deciding.script = found.script if deciding.status in FAILING else ""
            deciding.aten_ops = found.aten_ops
    cell = to_cell(key, [Outcome(status=None, notes=notes), *result.outcomes], flaky=result.flaky)
    return replace(cell, hint=cell.metrics.get("workaround", ""))


def _setting(device: Device, dtype: str, timed: bool, is_alone: bool) -> Setting:
    setting = setting_for(device.detection.opened.info, is_alone)
    if not timed:
        return replace(setting, no_verdict="a prediction has no speed")
    for tried in dict.fromkeys((dtype, "float32")):  # a dtype that has no product may still have other ops
        found = deciding_case(_run(device, MeasureSpeed(tried, setting), 1 / 2, confirm=False).outcomes)
        if found and found.status == "pass":
            return replace(setting, speed=msgspec.convert(found.metrics, Speed))
    return replace(setting, no_verdict="the plain product and sum that measure this device's speed failed")


def _run(device: Device, task: Task, share: float, confirm: bool) -> TaskResult:
    worker = device.supervisor.worker
    usual = worker.timeout
    worker.timeout = max(usual * share, min(usual, _LEAST_SECONDS))
    try:
        return device.supervisor.run(task, confirm)
    finally:
        worker.timeout = usual
