"""The parent's side of the `limits` family."""

import os
from collections.abc import Iterator
from typing import ClassVar

from pytest_amdgpu.backends.displays import may_drive_a_display
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops.limit_cases import LimitCell, extents_of


class RunLimits(Task, frozen=True):
    """Runs a cell's cases in turn, for as long as they pass and the device has the room and the speed."""

    cell: LimitCell
    reuses_memory: ClassVar[bool] = True

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.ops.limit_steps import plan_limits

        return plan_limits(context, self.cell)


def run_limits(key: CellKey, device: Device, depth: str, earlier: list[Outcome], has_reset: bool) -> list[Outcome]:
    """The outcomes of a cell's cases. One that is not run leaves a note that says why.

    `earlier` has the outcomes of the other families.
    """
    info, backward = device.detection.opened.info, key.phase == "backward"
    extents = extents_of(key.name, key.dtype, backward, depth)
    if not extents or info.computes_nothing or info.evidence == "predicted":
        return []
    judged = [case for case in earlier if case.status]
    fails_sooner = any(case.family == "grids" and case.status != "pass" for case in judged)
    if has_reset or fails_sooner or (judged and all(case.status != "pass" for case in judged)):
        return [Outcome(status=None, notes=["The cases at the 32-bit limits were not run: smaller ones do not pass."])]
    why_not = ""
    if info.software:
        why_not = "a processor takes too long over gigabytes"
    elif depth != "full" and (info.integrated or may_drive_a_display(info)):
        why_not = "this GPU may drive a display or share the host's memory, so that takes --amd-depth=full"
    sharers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    cell = LimitCell(key.name, key.dtype, backward, extents, why_not, info.software, sharers)
    outcomes = device.supervisor.run(RunLimits(cell)).outcomes
    if not judged and not any(case.status for case in outcomes):
        return [Outcome(status="not_applicable", detail=" ".join(note for case in outcomes for note in case.notes))]
    return outcomes
