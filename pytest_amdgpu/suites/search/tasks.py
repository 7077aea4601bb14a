"""What the parent asks of the worker, besides the replay of calls."""

from collections.abc import Iterator

from pytest_amdgpu.process.steps import Context, Step, Task

FAMILY = "search"


class DescribeSamples(Task, frozen=True):
    """Gives the calls that OpInfo's samples of an op make, as JSON in an outcome's notes."""

    name: str
    dtype: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.search.samples import plan_samples

        return plan_samples(self.name, self.dtype)


class CompileChain(Task, frozen=True):
    """Runs a chain of ops eagerly and compiled. The compile suite's trial judges it, and cuts it short if it fails."""

    lines: tuple[str, ...]
    dtype: str
    backward: bool
    sizes: tuple[int, int, int]
    is_dynamic: bool

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.suites.compiling.plans import compiled_step
        from pytest_amdgpu.suites.compiling.program import Program

        batch, tokens, width = self.sizes
        calls = (self.sizes, (batch, tokens + 3, width + 1)) if self.is_dynamic else (self.sizes,)
        kind = "dynamic shapes" if self.is_dynamic else "static shapes"
        yield compiled_step(context, Program(self.lines), self.dtype, self.backward, calls, kind)
