"""Runs a program for `fix`: as `check` does, but carrying on past each failing call, which goes to the search."""

import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pytest_amdgpu.process import deaths
from pytest_amdgpu.program import guardian
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.call_log import LoggedCall
from pytest_amdgpu.program.running import ProgramRun, Result
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.workarounds.collecting import Failure, failures_in
from pytest_amdgpu.workarounds.rules import Workarounds
from pytest_amdgpu.workarounds.search import Search

_MOST_RUNS = 20


class _CollectingRun(ProgramRun):
    """Afterwards, `folder` has the failing calls and `fatal` the one that ended the process."""

    folder: Path
    workarounds: Workarounds
    fatal: Failure | None = None

    def _request(self, program: m.Program) -> m.Request:
        return replace(super()._request(program), workarounds=self.workarounds.encoded(), collects_failures=True)

    def _ending(self, processes: list[m.Seen], end: guardian.Exit) -> m.Ending:
        if (self._folder / m.FAILURES).is_dir():
            shutil.move(self._folder / m.FAILURES, self.folder)
        return super()._ending(processes, end)

    def _in_call(self, death: deaths.Death, calls: list[LoggedCall]) -> m.Ending:
        for logged in calls[:1]:
            symptom = "hangs" if death.is_a_hang or death.is_a_reset else "dies"
            detail = without_paths(f"In {logged.call.name}, the process {death.what}")
            self.fatal = Failure(logged.call, symptom, detail, place=logged.place)  # type: ignore[arg-type]
        return super()._in_call(death, calls)


def fix_program(
    program: m.Program, search: Search, folder: Path, keep_in: Path, timeout: float, show: Callable[[str], None]
) -> Result:
    """Adds the program's rules to the search, and returns its last run. `folder` is a temporary one."""
    for runs in range(1, _MOST_RUNS + 1):
        run = _CollectingRun(search.device, timeout, keep_in, show)
        run.folder, run.workarounds = folder / str(runs), Workarounds(rules=tuple(search.rules))
        result = run.check(program)
        if run.was_interrupted:
            raise KeyboardInterrupt
        fallbacks = [*result.announced_fallbacks, *(op for seen in result.processes for op, _, _ in seen.fallbacks)]
        search.fix_all(failures_in(run.folder), run.folder, fallbacks)
        if not run.fatal:
            return result
        unfixed = len(search.unfixed)
        search.fix(run.fatal, run.folder)
        if search.rules == list(run.workarounds.rules) or len(search.unfixed) > unfixed or result.files.not_restored:
            return result
        if runs < _MOST_RUNS:
            show(f"pytest-amdgpu: {run.fatal.detail}. The program's files have been put back, and it starts again.")
    return result
