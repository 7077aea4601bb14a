"""One column for each environment, from all its runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

from pytest_amdgpu.base.dtypes import KNOWN
from pytest_amdgpu.matrix.diff import Difference, compare
from pytest_amdgpu.matrix.document import Environment, Evidence
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.site.gaps import FALLBACK, Gap, workload_of
from pytest_amdgpu.report.site.runs import Kind, Result, Run


class Step(NamedTuple):
    """A point of a trend."""

    run: Run
    totals: dict[str, int]
    fallback_count: int
    difference: Difference | None
    """From what the earlier runs had shown."""


class Standing(NamedTuple):
    """How one workload fares in one dtype."""

    kind: Kind
    cell_id: str
    """The cell that decides."""
    gaps: dict[Gap, list[Result]]


@dataclass(frozen=True)
class Column:
    runs: list[Run]
    """The oldest first."""

    @property
    def key(self) -> str:
        return self.runs[-1].column

    @property
    def environment(self) -> Environment:
        return self.runs[-1].environment

    @property
    def is_amd(self) -> bool:
        return self.runs[-1].evidence == "amd-hardware"

    @property
    def facts(self) -> list[str]:
        found = self.environment
        named = {"torch": found.torch, "driver": found.driver, **found.versions, "from the profile": found.profile}
        return [*(f"{name} {value}" for name, value in named.items() if value), *filter(None, [found.arch, found.os])]

    @cached_property
    def sources(self) -> dict[str, Run]:
        """Each cell's newest measurement. Suites are often run apart, and a narrow run must not hide a wide one."""
        sources: dict[str, Run] = {}
        for run in self.runs:
            for cell_id, result in run.results.items():
                if result.kind.verdict != "not_run" or cell_id not in sources:
                    sources[cell_id] = run
        return sources

    @cached_property
    def results(self) -> list[Result]:
        return [run.results[cell_id] for cell_id, run in self.sources.items()]

    @cached_property
    def shown_runs(self) -> list[Run]:
        keys = {run.key for run in self.sources.values()}
        return [run for run in self.runs if run.key in keys or run is self.runs[-1]]

    @property
    def is_whole(self) -> bool:
        return all(run.is_whole for run in self.shown_runs)

    @property
    def label(self) -> str:
        return wording.label(self.runs[-1].evidence, self.runs[-1].is_routing_only, self.is_whole)

    @property
    def date(self) -> str:
        return " to ".join(dict.fromkeys([self.shown_runs[0].date, self.shown_runs[-1].date]))

    @property
    def depth(self) -> str:
        return ", ".join(dict.fromkeys(run.info.depth for run in self.shown_runs if run.info.depth))

    @cached_property
    def totals(self) -> dict[str, int]:
        return wording.count_verdicts(result.kind.verdict for result in self.results)

    @cached_property
    def fallback_count(self) -> int:
        return sum(result.kind.falls_back for result in self.results)

    @cached_property
    def op_count(self) -> int:
        return len({result.cell.name for result in self.results if result.cell.suite == "ops"})

    @cached_property
    def standings(self) -> dict[tuple[str, str], Standing]:
        """By workload and dtype, since a backend that lacks bfloat16 still runs the model."""
        groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in self.results:
            if workload := workload_of(result.cell):
                groups[workload, result.cell.dtype].append(result)
        return {key: _standing(results) for key, results in groups.items()}

    def trend(self) -> Iterator[Step]:
        earlier: dict[str, Result] = {}
        for run in self.runs:
            results = run.results.values()
            measured = {result.cell.id: result for result in results if result.kind.verdict != "not_run"}
            old, new = ([result.cell for result in side.values()] for side in (earlier, measured))
            totals = wording.count_verdicts(result.kind.verdict for result in results)
            fallback_count = sum(result.kind.falls_back for result in results)
            yield Step(run, totals, fallback_count, compare(old, new) if earlier else None)
            earlier |= measured


def columns_of(runs: Iterable[Run]) -> list[Column]:
    """AMD hardware first, and otherwise in the order given."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.column].append(run)
    columns = [
        Column(sorted(group, key=lambda run: (run.started is not None, run.started or 0))) for group in groups.values()
    ]
    return sorted(columns, key=lambda column: get_args(Evidence).index(column.runs[0].evidence))


def workload_rows(columns: Iterable[Column]) -> list[tuple[str, str]]:
    keys = {key for column in columns for key in column.standings}
    return sorted(keys, key=lambda key: (KNOWN.index(key[1]) if key[1] in KNOWN else len(KNOWN), key))


def _standing(results: list[Result]) -> Standing:
    gaps: dict[Gap, list[Result]] = defaultdict(list)
    for result in results:
        for gap in result.gaps:
            gaps[gap].append(result)
    blocked = [result for result in results if any(gap.verdict != FALLBACK for gap in result.gaps)]
    # A known blocker says more than a cell that did not run.
    deciding = min(blocked or results, key=lambda result: wording.rank(result.kind.verdict))
    kind = Kind(
        deciding.kind.verdict,
        any(result.kind.falls_back for result in results),
        bool(blocked) and all(result.kind.is_partial for result in blocked),
    )
    return Standing(kind, deciding.cell.id, dict(sorted(gaps.items(), key=lambda item: item[0].verdict == FALLBACK)))
