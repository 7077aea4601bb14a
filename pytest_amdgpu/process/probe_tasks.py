"""The tasks with which the parent has a device probed."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.outcomes import Outcome


class Probe(Task, frozen=True):
    """Runs one of the small computations that tell whether the device works."""

    name: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_probe(context, self.name)


class CopyDtype(Task, frozen=True):
    """Tries whether a tensor of this dtype can go to the device and back."""

    dtype: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_dtype(context, self.dtype)


class TryCapability(Task, frozen=True):
    """Tries whether the device has a feature, such as autocast."""

    name: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.process import probes

        return probes.plan_capability(context, self.name)


class AskVersions(Task, frozen=True):
    """Fetches the library versions that are known only once the device has been used."""

    def plan(self, context: Context) -> Iterator[Step]:
        yield Step(lambda: Outcome(status=None, metrics={"versions": context.backend.late_versions()}), advisory=True)


class AskFreeMemory(Task, frozen=True):
    """Fetches the number of bytes that are free on the device."""

    def plan(self, context: Context) -> Iterator[Step]:
        yield Step(lambda: Outcome(status=None, metrics={"bytes": context.backend.memory_free()}), advisory=True)
