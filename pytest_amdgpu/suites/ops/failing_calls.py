"""Runs the failing cases of a matrix's cell again for `fix`, to learn which calls are behind them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_amdgpu.process.steps import Context, Step, Task
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.workarounds.rules import Rule


class CollectFailingCalls(Task, frozen=True):
    """Each case is a step, with the suite's verdict under `rules`. Its failing calls go into `folder`."""

    cell: OpCell
    kinds: tuple[tuple[str, str], ...]
    """The families and kinds of the cases that failed."""
    rules: tuple[Rule, ...]
    folder: str

    def plan(self, context: Context) -> Iterator[Step]:
        from pytest_amdgpu.numerics.precision import without_tf32
        from pytest_amdgpu.suites.ops.execution import observe
        from pytest_amdgpu.suites.ops.families import cases_for
        from pytest_amdgpu.suites.ops.tasks import seeds_for
        from pytest_amdgpu.suites.ops.verdict import Trial
        from pytest_amdgpu.workarounds.collecting import Collector
        from pytest_amdgpu.workarounds.guards import applied

        backend, seeds = context.backend, seeds_for(self.cell)
        collector = Collector(Path(self.folder), backend, backend.device.type == "cpu", notes_running=True)

        def run(trial: Trial) -> Outcome:
            with without_tf32(), applied(self.rules, backend.device.type):
                with suppress(Exception), collector:
                    observe(seeds.entry.as_tested, trial.case, backend.device)
                return trial.run(backend)

        for family, kind, case in cases_for(seeds, self.cell.families):
            if (family, kind) in self.kinds:
                trial = Trial(seeds.entry, case)
                yield Step(partial(run, trial), family, kind, partial(lambda x: "" if x.prepare() else None, trial))
