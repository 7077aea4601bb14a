"""What the parent asks of the worker."""

from collections.abc import Iterator

import msgspec

from pytest_amdgpu.kernels.floor import Speed
from pytest_amdgpu.kernels.sizing import Work
from pytest_amdgpu.worker.steps import Context, Step, Task


class Setting(msgspec.Struct, frozen=True):
    """The circumstances in which a device is tried."""

    memory_bytes: float
    """What may be used of it."""
    on_host: bool
    """The host's processor does its work."""
    speed: Speed | None = None
    no_verdict: str = ""
    """Why no call can be called slow, if so."""


class MeasureSpeed(Task, frozen=True):
    dtype: str
    setting: Setting

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.kernels import steps

        return steps.plan_speed(context, self.dtype, self.setting)


class RunLayer(Task, frozen=True):
    rungs: list[Work]
    """The last is the one that is wanted."""
    setting: Setting

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.kernels import steps

        return steps.plan_layer(context, self.rungs, self.setting)


class DescribeLayer(Task, frozen=True):
    """Writes the script of a layer that raised, died or hung, and lists its ops, without the device."""

    work: Work

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.kernels import steps

        return steps.plan_description(context, self.work)
