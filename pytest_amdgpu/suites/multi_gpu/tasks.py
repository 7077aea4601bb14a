"""The multi_gpu suite's work, as data. `chosen` is the index of the run's own card."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task


class InOneProcess(Task, frozen=True):
    """Computes on each GPU, or copies between them, from a single worker."""

    check: str
    dtype: str
    chosen: int

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.multi_gpu import plans

        return (plans.plan_compute if self.check == "compute" else plans.plan_copies)(context, self.chosen, self.dtype)


class Survey(Task, frozen=True):
    """Finds out which GPUs can form a process group for a check."""

    check: str
    dtype: str
    chosen: int
    seconds: float

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.multi_gpu import plans

        return plans.plan_survey(context, self.chosen, self.check, self.dtype, self.seconds)


class Join(Task, frozen=True):
    """Makes a worker one rank of a process group."""

    library: str
    file: str
    rank: int
    world: int

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.multi_gpu import plans

        return plans.plan_joining(context, self.library, self.file, self.rank, self.world)


class OnRank(Task, frozen=True):
    """Runs one rank's part of a check."""

    check: str
    dtype: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.multi_gpu import plans

        return plans.plan_on_rank(context, self.check, self.dtype)
