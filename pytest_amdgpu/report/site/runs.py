"""What the site keeps of each matrix, so that only one whole matrix is ever in memory."""

import hashlib
import re
import sys
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

import msgspec

from pytest_amdgpu.matrix.document import Cell, CellKey, Environment, Evidence, Matrix, RunInfo
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.site.gaps import Gap, gaps_of, workload_of

# The one metric by which a suite's cells are compared side by side: the first of these that a cell has.
_FIGURES = {
    "fallback": ("fallback_share",),
    "fp16": ("max_gradient_error", "output_error", "error"),
    "memory": ("largest_batch", "peak_bytes"),
    "throughput": ("samples_per_second",),
    "export": ("output_error",),
}
_BLANK = CellKey("", "", "", "forward").cell("not_run")


class Kind(NamedTuple):
    """All that a mark in the grid shows."""

    verdict: str
    falls_back: bool
    is_partial: bool


class Result(NamedTuple):
    cell: Cell
    """Without its texts, cases and metrics."""
    kind: Kind
    figure: tuple[str, float] | None
    gaps: tuple[Gap, ...]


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
    results: dict[str, Result]

    @property
    def date(self) -> str:
        return self.started.date().isoformat() if self.started else "undated"

    @property
    def label(self) -> str:
        return wording.label(self.evidence, self.is_routing_only, self.is_whole)


def summarise(matrix: Matrix, encoded: bytes) -> Run:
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


def _result(cell: Cell, evidence: Evidence) -> Result:
    names = ("id", "suite", "name", "dtype", "phase", "category", "status", "placement")
    kept: dict[str, Any] = {name: sys.intern(getattr(cell, name)) for name in names}
    if cell.fallback_ops:
        kept["fallback_ops"] = list(map(sys.intern, cell.fallback_ops))
    return Result(
        msgspec.structs.replace(_BLANK, **kept),
        Kind(wording.verdict(cell, evidence), wording.falls_back(cell), bool(wording.works_except(cell))),
        None if evidence == "predicted" else _figure(cell),
        gaps_of(cell, evidence) if workload_of(cell) else (),
    )


def _figure(cell: Cell) -> tuple[str, float] | None:
    for name in _FIGURES.get(cell.suite, ()):
        value = cell.metrics.get(name)
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max:
            return name, value
    return None
