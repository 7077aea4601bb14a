"""The tasks with which the parent has a device probed."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.outcomes import Outcome


class Probe(Task, frozen=True):
    name: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_probe(context, self.name)


class CopyDtype(Task, frozen=True):
    dtype: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_dtype(context, self.dtype)


class TryCapability(Task, frozen=True):
    name: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_capability(context, self.name)


class AskVersions(Task, frozen=True):
    def plan(self, context: Context) -> Iterator[Step]:
        yield Step(lambda: Outcome(status=None, metrics={"versions": context.backend.late_versions()}), advisory=True)


class AskFreeMemory(Task, frozen=True):
    def plan(self, context: Context) -> Iterator[Step]:
        yield Step(lambda: Outcome(status=None, metrics={"bytes": context.backend.memory_free()}), advisory=True)
