"""What the parent asks of the worker."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.sizing import Work


class MeasureSpeed(Task, frozen=True):
    """Finds the device's rates, against which layers are judged slow."""

    dtype: str
    setting: Setting

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.kernels import steps

        return steps.plan_speed(context, self.dtype, self.setting)


class RunLayer(Task, frozen=True):
    """Runs and judges one layer, working up to its full size."""

    rungs: list[Work]
    """The last is the one that is wanted."""
    setting: Setting

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.kernels import steps

        return steps.plan_layer(context, self.rungs, self.setting)


class DescribeLayer(Task, frozen=True):
    """Writes the script of a layer that raised, died or hung, and lists its ops, without the device."""

    work: Work

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.kernels import steps

        return steps.plan_description(context, self.work)
