"""The tasks of the ops suite."""

from collections.abc import Iterator
from typing import ClassVar

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.suites.ops.cell import OpCell


class ListUncatalogued(Task, frozen=True):
    """Finds the ops that this torch has and the shipped catalogue lacks."""

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.ops import tasks

        return tasks.plan_uncatalogued()


class _CellTask(Task, frozen=True):
    cell: OpCell
    reuses_memory: ClassVar[bool] = True


class RunCases(_CellTask, frozen=True):
    """Runs and judges every case of one cell."""

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.ops import tasks

        return tasks.plan_cell(context, self.cell)


class ExplainCase(_CellTask, frozen=True):
    """Describes one failing case of a cell, with a script that repeats it."""

    index: int
    on_device: bool

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.ops import tasks

        return tasks.plan_explanation(context, self.cell, self.index, self.on_device)


class BlameCases(_CellTask, frozen=True):
    """Tries whether a known issue in PyTorch explains some of a cell's failures."""

    issue_id: str
    failures: dict[int, bool]
    """By a case's index, whether it raised the issue's own error."""

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.ops import blame

        return blame.plan_blame(context, self.cell, self.issue_id, self.failures)
