"""The parent's side of the kernels suite."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.gpu_faults import RESET_METRIC
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.process.supervisor import TaskResult
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.outcomes import Outcome, deciding_case, to_cell
from pytest_amdgpu.suites.kernels import sizing
from pytest_amdgpu.suites.kernels.budgets import budget_for, setting_for
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.layers import layers
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.shapes import Convolution
from pytest_amdgpu.suites.kernels.tasks import DescribeLayer, MeasureSpeed, RunLayer

_SHORT_LIMIT, _LEAST_SECONDS = 1 / 6, 10
"""The share of --amd-timeout that one call gets at first. No call is sized to take more than about a second."""


@dataclass
class _Learnt:
    """About one device, in this run."""

    settings: dict[tuple[str, bool], Setting] = field(default_factory=dict)
    has_reset_when_timed: bool = False


_learnt: WeakKeyDictionary[Device, _Learnt] = WeakKeyDictionary()


def measure(key: CellKey, device: Device, depth: str, is_alone: bool = False) -> Cell:
    """Runs one layer. A cell that fails names the models that have the layer."""
    cell = _measure(key, device, depth, is_alone)
    has_failed = cell.status in (FAILING | {"unsupported"}) - {"not_run"}
    return replace(cell, metrics=cell.metrics | {"models": list(layers()[key.name].models)}) if has_failed else cell


def measured_setting(device: Device, dtype: str, is_alone: bool = False) -> tuple[Setting, Outcome | None]:
    """The device's setting with its speed, which is measured once. The outcome is given if that reset the GPU."""
    learnt = _learnt.setdefault(device, _Learnt())
    if (dtype, is_alone) not in learnt.settings:
        learnt.settings[dtype, is_alone], reset = _setting(device, dtype, learnt, is_alone)
        if reset:
            learnt.has_reset_when_timed = True
            detail = f"The plain product and sum that measure this device's speed did this.\n{reset.detail}"
            return learnt.settings[dtype, is_alone], replace(reset, detail=detail)
    return learnt.settings[dtype, is_alone], None


def _measure(key: CellKey, device: Device, depth: str, is_alone: bool) -> Cell:
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal])
    layer, backward = layers()[key.name], key.phase == "backward"
    is_predicted = device.detection.opened.info.evidence == "predicted"
    setting, reset = measured_setting(device, key.dtype, is_alone)
    if reset:
        return to_cell(key, [reset])
    budget = budget_for(layer, backward, "quick" if is_predicted else depth, setting)
    work, notes = sizing.fitted(sizing.Work(layer.shape, key.dtype, backward), budget)
    if setting.speed is None:
        notes.append(f"It was not timed: {setting.no_verdict}.")

    # On a GPU, a convolution's first call may search and compile for a minute or more.
    may_search = isinstance(layer.shape, Convolution) and not setting.on_host
    share = 1 if may_search else _SHORT_LIMIT
    result = _run(device, RunLayer(sizing.rungs(work, budget), setting), share, confirm=True)
    deciding = deciding_case(result.outcomes)
    if deciding is None:
        detail = " ".join(["The host could not check it.", *(note for o in result.outcomes for note in o.notes)])
        return to_cell(key, [Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=detail)])
    described = deciding
    if deciding.status in FAILING | {"unsupported"} and deciding.family and not deciding.script:
        for found in device.supervisor.run(DescribeLayer(work), confirm=False).outcomes:
            script = found.script if deciding.status in FAILING else ""
            described = replace(deciding, script=script, aten_ops=found.aten_ops)
    outcomes = [described if outcome is deciding else outcome for outcome in result.outcomes]
    cell = to_cell(key, [Outcome(status=None, notes=notes), *outcomes], flaky=result.flaky)
    return replace(cell, hint=cell.metrics.get("workaround", ""))


def _setting(device: Device, dtype: str, learnt: _Learnt, is_alone: bool) -> tuple[Setting, Outcome | None]:
    """Measures the device's speed. The outcome is that of a measurement which reset the GPU."""
    info = device.detection.opened.info
    setting = setting_for(info, is_alone)
    if info.evidence == "predicted":
        return replace(setting, no_verdict="a prediction has no speed"), None
    untimed = replace(setting, no_verdict="the plain product and sum that measure this device's speed failed")
    if learnt.has_reset_when_timed:
        return untimed, None
    for tried in dict.fromkeys((dtype, "float32")):  # a dtype that has no product may still have other ops
        found = deciding_case(_run(device, MeasureSpeed(tried, setting), 1 / 2, confirm=False).outcomes)
        if found and found.status == "pass":
            return replace(setting, speed=msgspec.convert(found.metrics, Speed)), None
        if found and RESET_METRIC in found.metrics:
            return untimed, found
    return untimed, None


def _run(device: Device, task: Task, share: float, confirm: bool) -> TaskResult:
    worker = device.supervisor.worker
    usual = worker.timeout
    worker.timeout = max(usual * share, min(usual, _LEAST_SECONDS))
    try:
        return device.supervisor.run(task, confirm)
    finally:
        worker.timeout = usual
