"""What the site keeps of each matrix, so that only one whole matrix is ever in memory."""

import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.html_data import culprit_of, exceptions_of, figures_of, is_broken
from pytest_amdgpu.report.site.gaps import Gap, avoidable, gaps_of, workload_of
from pytest_amdgpu.results.document import Cell, CellKey, Environment, Evidence, Matrix, RunInfo
from pytest_amdgpu.results.fallbacks import falls_back
from pytest_amdgpu.results.findings.finding import Example, Finding
from pytest_amdgpu.results.metrics import VERDICTS
from pytest_amdgpu.results.support import Support, in_cell, verdict

_BLANK = CellKey("", "", "", "forward").cell("not_run")
_NO_EXAMPLE = Example("", "", "", False)
_LONGEST_MESSAGE = 240


class Kind(NamedTuple):
    """All that a mark in the grid shows."""

    verdict: str
    falls_back: bool
    is_partial: bool
    is_broken: bool = False
    culprit: str = ""
    """Who is at fault, if the device is not."""


class Result(NamedTuple):
    """The part of one cell that the site's tables and search need."""

    cell: Cell
    """Without its texts, cases and metrics."""
    kind: Kind
    figures: tuple[tuple[str, float], ...]
    gaps: tuple[Gap, ...]
    avoidable: tuple[Gap, ...]
    """The gaps whose advice was seen to get the model through."""
    support: Support
    aten_ops: tuple[str, ...]
    messages: tuple[str, ...]
    notes: tuple[str, ...]
    """What a reader must know to compare its figures."""


class Target(NamedTuple):
    """What a run predicts for one ROCm card."""

    name: str
    card: str
    system: str
    build: str
    prediction: str
    alike: int
    """How many of the `total` tests have this prediction."""
    total: int
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """The part of one matrix that the site needs: its environment, findings and results."""

    key: str
    """The name of its folder."""
    column: str
    environment: Environment
    evidence: Evidence
    info: RunInfo
    is_whole: bool
    is_routing_only: bool
    started: datetime | None
    caveats: list[str]
    uncatalogued_ops: list[str]
    targets: list[Target]
    findings: list[Finding]
    results: dict[str, Result]

    @property
    def date(self) -> str:
        return self.started.date().isoformat() if self.started else "undated"

    @property
    def label(self) -> str:
        return wording.label(self.evidence, self.is_routing_only, self.is_whole)


def summarise(matrix: Matrix, found: Sequence[Finding], encoded: bytes = b"") -> Run:
    """Reduces a matrix to what the site keeps of it.

    `encoded` is the matrix as it is saved, which tells it from a site's other runs.
    """
    column, started = _column_key(matrix), _moment(matrix.run.started)
    day = started.date().isoformat() if started else "undated"
    return Run(
        key=f"{column}-{day}-{hashlib.sha256(encoded).hexdigest()[:8]}",
        column=column,
        environment=matrix.environment,
        evidence=matrix.evidence,
        info=matrix.run,
        is_whole=wording.is_whole(matrix),
        is_routing_only=wording.is_routing_only(matrix),
        started=started,
        caveats=wording.caveats(matrix),
        uncatalogued_ops=matrix.uncatalogued_ops,
        targets=_targets(matrix),
        findings=list(map(_brief, found)),
        results={sys.intern(cell.id): _result(cell, matrix.evidence) for cell in matrix.cells},
    )


def _column_key(matrix: Matrix) -> str:
    """The same in every build, so that links and badges last. Unlike evidence never shares a column."""
    found = matrix.environment
    identity = (found.backend, found.device_name, found.arch, found.driver, found.torch, found.os, found.profile)
    everything: tuple[object, ...] = (
        *identity,
        sorted(found.versions.items()),
        matrix.evidence,
        wording.is_routing_only(matrix),
    )
    # Results with workarounds are not the device's own, so they must not replace those.
    everything += tuple(filter(None, [matrix.run.options.get("--amd-workarounds")]))
    words = "-".join(re.findall(r"[a-z0-9]+", f"{found.backend} {found.device_name}".lower()))[:32].rstrip("-")
    return f"{words or 'device'}-{hashlib.sha256(ascii(everything).encode()).hexdigest()[:8]}"


def _moment(text: str) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _brief(finding: Finding) -> Finding:
    """Without its example and script."""
    cells = tuple(map(sys.intern, finding.cells))
    return replace(finding, cells=cells, example=_NO_EXAMPLE, occurrences=frozenset())


def _messages(cell: Cell) -> tuple[str, ...]:
    """What a reader may paste into the search: the errors of its cases."""
    errors = [problem for problem in cell.problems if problem.status != "mismatch"]
    is_an_error = cell.status not in ("pass", "mismatch", "not_applicable", "not_run")
    texts = [cell.detail if is_an_error else "", *(text for x in errors for text in (x.detail, x.cause))]
    lines = (text.strip().partition("\n")[0][:_LONGEST_MESSAGE] for text in texts)
    return tuple(dict.fromkeys(map(sys.intern, filter(None, lines))))


def _targets(matrix: Matrix) -> list[Target]:
    """The worst of the predictions for each ROCm target, over the tests or programs that have one."""
    predictions: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for cell in matrix.cells:
        listed = cell.metrics.get("targets")
        for one in listed if isinstance(listed, list) else ():
            if isinstance(one, dict) and one.get("prediction") in VERDICTS:
                predictions[str(one.get("target"))].append(one)
    targets = []
    for name, every in predictions.items():
        every.sort(key=lambda one: VERDICTS.index(one["prediction"]))
        worst = every[0]
        reasons = (str(reason) for one in every if isinstance(one.get("reasons"), list) for reason in one["reasons"])
        alike = sum(one["prediction"] == worst["prediction"] for one in every)
        card, system, build = (str(worst.get(key, "")) for key in ("card", "system", "build"))
        said = tuple(dict.fromkeys(reasons))
        targets.append(Target(name, card, system, build, worst["prediction"], alike, len(every), said))
    return targets


@lru_cache(maxsize=4096, typed=True)
def _shared(value: Any) -> Any:
    """The first of equal values. Most cells are alike, and a site keeps those of every run."""
    return value


def _result(cell: Cell, evidence: Evidence) -> Result:
    names = ("id", "suite", "name", "dtype", "phase", "category", "status", "placement")
    kept: dict[str, Any] = {name: sys.intern(getattr(cell, name)) for name in names}
    if cell.fallback_ops:
        kept["fallback_ops"] = list(map(sys.intern, cell.fallback_ops))
    is_partial = bool(exceptions_of(cell, evidence))
    kind = Kind(verdict(cell, evidence), falls_back(cell), is_partial, is_broken(cell, evidence), culprit_of(cell))
    gaps = gaps_of(cell, evidence) if workload_of(cell) else ()
    return Result(
        msgspec.structs.replace(_BLANK, **kept),
        _shared(kind),
        () if evidence == "predicted" else tuple(figures_of(cell).items()),
        gaps,
        avoidable(cell, gaps),
        _shared(in_cell(cell, evidence)),
        _shared(tuple(map(sys.intern, cell.aten_ops))),
        _messages(cell),
        tuple(cell.notes) if cell.traits.runs_workloads else (),
    )
