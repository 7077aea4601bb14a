"""What the site keeps of each matrix, so that only one whole matrix is ever in memory."""

import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

import msgspec

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.finding_text import sections
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.html_data import exceptions_of, figures_of, is_broken
from pytest_amdgpu.report.site.gaps import Gap, avoidable, gaps_of, workload_of
from pytest_amdgpu.results.document import Cell, CellKey, Environment, Evidence, Matrix, RunInfo
from pytest_amdgpu.results.findings.finding import Finding

_BLANK = CellKey("", "", "", "forward").cell("not_run")


class Kind(NamedTuple):
    """All that a mark in the grid shows."""

    verdict: str
    falls_back: bool
    is_partial: bool
    is_broken: bool = False


class Result(NamedTuple):
    cell: Cell
    """Without its texts, cases and metrics."""
    kind: Kind
    figures: tuple[tuple[str, float], ...]
    gaps: tuple[Gap, ...]
    avoidable: tuple[Gap, ...]
    """The gaps whose advice was seen to get the model through."""


class Brief(NamedTuple):
    """A finding, without its example and script."""

    id: str
    title: str
    severity: str
    group: str
    models: tuple[str, ...]
    advice: str
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    key: str
    """The name of its folder."""
    column: str
    environment: Environment
    evidence: Evidence
    info: RunInfo
    is_whole: bool
    is_routing_only: bool
    started: datetime | None
    headline: str
    findings: list[Brief]
    results: dict[str, Result]

    @property
    def date(self) -> str:
        return self.started.date().isoformat() if self.started else "undated"

    @property
    def label(self) -> str:
        return wording.label(self.evidence, self.is_routing_only, self.is_whole)


def summarise(matrix: Matrix, found: Sequence[Finding], encoded: bytes) -> Run:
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
        headline=headline(matrix, found),
        findings=[_brief(finding, heading) for heading, group in sections(found).items() for finding in group],
        results={sys.intern(cell.id): _result(cell, matrix.evidence) for cell in matrix.cells},
    )


def _column_key(matrix: Matrix) -> str:
    """The same in every build, so that links and badges last. Unlike evidence never shares a column."""
    found = matrix.environment
    identity = (found.backend, found.device_name, found.arch, found.driver, found.torch, found.os, found.profile)
    everything = (*identity, sorted(found.versions.items()), matrix.evidence, wording.is_routing_only(matrix))
    words = "-".join(re.findall(r"[a-z0-9]+", f"{found.backend} {found.device_name}".lower()))[:32].rstrip("-")
    return f"{words or 'device'}-{hashlib.sha256(ascii(everything).encode()).hexdigest()[:8]}"


def _moment(text: str) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def _brief(finding: Finding, group: str) -> Brief:
    cells = tuple(map(sys.intern, finding.cells))
    return Brief(finding.id, finding.title, finding.severity, group, finding.models, sys.intern(finding.advice), cells)


def _result(cell: Cell, evidence: Evidence) -> Result:
    names = ("id", "suite", "name", "dtype", "phase", "category", "status", "placement")
    kept: dict[str, Any] = {name: sys.intern(getattr(cell, name)) for name in names}
    if cell.fallback_ops:
        kept["fallback_ops"] = list(map(sys.intern, cell.fallback_ops))
    is_partial = bool(exceptions_of(cell, evidence))
    gaps = gaps_of(cell, evidence) if workload_of(cell) else ()
    return Result(
        msgspec.structs.replace(_BLANK, **kept),
        Kind(wording.verdict(cell, evidence), wording.falls_back(cell), is_partial, is_broken(cell, evidence)),
        () if evidence == "predicted" else tuple(figures_of(cell).items()),
        gaps,
        avoidable(cell, gaps),
    )
