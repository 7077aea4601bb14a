"""One column for each environment, from all its runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, get_args

from pytest_amdgpu.base.dtypes import KNOWN
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.headline import headline_of
from pytest_amdgpu.report.site.gaps import FALLBACK, Gap, workload_of
from pytest_amdgpu.report.site.runs import Kind, Result, Run, Target
from pytest_amdgpu.results.diff import Difference, compare
from pytest_amdgpu.results.document import Environment, Evidence
from pytest_amdgpu.results.findings.finding import Finding, seriousness
from pytest_amdgpu.results.support import Support, by_op, count_levels

_CONTROLS = ("cpu", "cuda")
"""Backends that are there to be compared with."""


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
    changes: tuple[str, ...]
    """What a model must change to get through, if that is all it takes."""

    @property
    def words(self) -> str:
        outcome = "runs" if self.kind.verdict == "pass" else wording.STATUS_LOOKS[self.kind.verdict].label
        return f"{outcome}, with a change" if self.changes else outcome


@dataclass(frozen=True)
class Column:
    """One device and software setup on the site, with its latest results and its history."""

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
        changed = "with workarounds" if self.runs[-1].info.options.get("--amd-workarounds") else ""
        others = filter(None, [changed, found.arch, found.os])
        return [*(f"{name} {value}" for name, value in named.items() if value), *others]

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

    @property
    def unplaced_count(self) -> int:
        """The passing cells whose work may have run on the CPU."""
        return sum(result.kind.verdict == "pass" and result.cell.placement == "unknown" for result in self.results)

    @cached_property
    def op_count(self) -> int:
        return len({result.cell.name for result in self.results if result.cell.traits.is_catalogue})

    @cached_property
    def standings(self) -> dict[tuple[str, str], Standing]:
        """By workload and dtype, since a backend that lacks bfloat16 still runs the model."""
        groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in self.results:
            if workload := workload_of(result.cell):
                groups[workload, result.cell.dtype].append(result)
        latest = self.runs[-1]
        success = "no_known_blocker" if latest.evidence == "predicted" else "pass"
        return {
            key: _standing(results, "unchecked" if latest.is_routing_only else success)
            for key, results in groups.items()
        }

    @cached_property
    def supports(self) -> dict[str, Support]:
        """By the op's name."""
        return by_op((result.cell, result.support) for result in self.results if result.cell.traits.is_catalogue)

    @property
    def levels(self) -> dict[str, int]:
        """How many ops have each level of support."""
        return count_levels(self.supports.values())

    @cached_property
    def findings(self) -> list[tuple[Run, Finding]]:
        """The worst first, each with those of its cells that no later run has measured again."""
        current = [
            (run, replace(finding, cells=cells))
            for run in reversed(self.shown_runs)
            for finding in run.findings
            if (cells := tuple(cell_id for cell_id in finding.cells if self.sources[cell_id] is run))
        ]
        return sorted(current, key=lambda pair: seriousness(pair[1]))

    @property
    def headline(self) -> str:
        verdicts = {result.cell.id: result.kind.verdict for result in self.results}
        found, latest = [finding for _, finding in self.findings], self.runs[-1]
        return headline_of(verdicts, found, latest.evidence, latest.is_routing_only, self.is_whole)

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for run in self.shown_runs for caveat in run.caveats))

    @property
    def targets(self) -> list[Target]:
        """Each from the newest run that predicts for it."""
        return list({target.name: target for run in self.runs for target in run.targets}.values())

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
    """AMD hardware first and the controls last, since a phone shows only the first two."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.column].append(run)
    columns = [Column(sorted(group, key=_age)) for group in groups.values()]
    return sorted(columns, key=_place)


def _age(run: Run) -> tuple[object, ...]:
    """Oldest first. --amd-rerun keeps a run's start, and adds to its duration."""
    return run.started is not None, run.started or 0, run.info.seconds


def _place(column: Column) -> tuple[bool, int]:
    is_control = column.environment.backend in _CONTROLS and not column.is_amd
    return is_control, get_args(Evidence).index(column.runs[0].evidence)


def workload_rows(columns: Iterable[Column]) -> list[tuple[str, str]]:
    """Lists the rows of the table of models, from all columns, in the order in which they are shown."""
    keys = {key for column in columns for key in column.standings}
    return sorted(keys, key=lambda key: (KNOWN.index(key[1]) if key[1] in KNOWN else len(KNOWN), key))


def _standing(results: list[Result], success: str) -> Standing:
    """`success` is the best verdict that the column's evidence allows."""
    gaps: dict[Gap, list[Result]] = defaultdict(list)
    for result in results:
        for gap in result.gaps:
            gaps[gap].append(result)
    # Only the fallback suite tries a workaround, but the other suites meet the same gap.
    avoidable = {gap for result in results for gap in result.avoidable}
    obstacles = [gap for gap in gaps if gap.verdict != FALLBACK]
    blockers = [gap for gap in obstacles if gap not in avoidable]
    blocked = [result for result in results if any(gap in blockers for gap in result.gaps)]
    clear = [result for result in results if not any(gap in obstacles for gap in result.gaps)]
    # A known blocker says more than a cell that did not run.
    deciding = min(blocked or clear or results, key=lambda result: wording.rank(result.kind.verdict))
    needs_change = bool(obstacles) and not blockers
    is_settled = needs_change and (not clear or deciding.kind.verdict == "not_applicable")
    kind = Kind(
        success if is_settled else deciding.kind.verdict,
        any(gap.verdict == FALLBACK for gap in gaps) or any(result.kind.falls_back for result in blocked),
        bool(blocked) and all(result.kind.is_partial for result in blocked),
    )
    in_order = sorted(gaps, key=lambda gap: (gap.verdict == FALLBACK, gap in avoidable))
    changes = tuple(dict.fromkeys(gap.advice for gap in obstacles)) if needs_change else ()
    shown = gaps[obstacles[0]][0] if needs_change else deciding
    return Standing(kind, shown.cell.id, {gap: gaps[gap] for gap in in_order}, changes)
