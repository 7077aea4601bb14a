"""An SVG badge for one environment. Only a whole run on AMD hardware gets a colour."""

import re
import unicodedata
from typing import NamedTuple

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.pages import render_template
from pytest_amdgpu.report.site.columns import Column
from pytest_amdgpu.report.text import printable
from pytest_amdgpu.results.support import LEVELS, RUNS_THROUGH

_DARK, _GREY, _WARNING, _WHITE, _BLACK = "#444c56", "#6b7480", "#ffd54a", "#ffffff", "#241c00"
_COLOURS = ((0.95, "#1a7f37"), (0.75, "#9a6700"), (0.0, "#cf222e"))
_LONGEST_NAME = 48
_PADDING = 6


class Segment(NamedTuple):
    text: str
    fill: str
    ink: str = _WHITE

    @property
    def width(self) -> int:
        """An estimate, to which the text is then fitted."""
        wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in self.text)
        return round(6.3 * len(self.text) + 5 * wide) + 2 * _PADDING


def render(column: Column) -> str:
    """Draws the badge that names a device and gives its score."""
    name = f"{column.environment.backend} on {column.environment.device_name}"
    name = re.sub("[\ufffe\uffff]", " ", printable(name))  # XML forbids them
    subject = Segment(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…", _DARK)
    total = len(column.results)
    counted = total - column.totals.get("not_applicable", 0)
    best = next((verdict for verdict in column.totals if verdict in RUNS_THROUGH), None)
    if best:
        score = f"{wording.STATUS_LOOKS[best].label}: {column.totals[best]:,} of {total:,} cells"
    else:
        score = f"none of {total:,} cells got through"
    if column.fallback_count:
        score += f"; {column.fallback_count:,} with CPU fallback"
    if levels := column.levels:
        best_level = next(iter(levels))
        score += f"; {LEVELS[best_level]}: {levels[best_level]:,} of {sum(levels.values()):,} ops"
    if column.is_amd and column.is_whole and counted:
        share = column.totals.get("pass", 0) / counted
        segments = [subject, Segment(score, next(colour for least, colour in _COLOURS if share >= least))]
    else:
        segments = [Segment(column.label, _WARNING, _BLACK), subject, Segment(score, _GREY)]
    return render_template("badge.svg.j2", segments=segments, padding=_PADDING, date=column.date)
