"""Words what a run means for its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import FAILING, Cell
from pytest_amdgpu.results.gate import Gate

_MOST_LISTED = 15


def _has_failed(cell: Cell) -> bool:
    """A refusal is only a gap in the suites, but it fails a user's own test."""
    return cell.status in FAILING - {"not_run"} or (cell.traits.is_users and cell.status == "unsupported")


@dataclass(frozen=True)
class GateReport:
    """The part of a run's summary that compares it with the baseline."""

    gate: Gate
    cells: Sequence[Cell]
    regressions: dict[str, str]
    stale: list[str]
    changes_of_environment: list[str]
    why_speed_is_not_gated: str
    was_updated: bool

    def notices(self) -> list[str]:
        gate, notices = self.gate, []
        if gate.name:
            new = sum(cell.id not in gate.entries and cell.status != "not_run" for cell in self.cells)
            tolerated = sum(_has_failed(cell) and gate.tolerates(cell) for cell in self.cells)
            uncovered = gate.entries.keys() - {cell.id for cell in self.cells} - set(self.stale)
            counts = [
                counted(len(self.regressions), "regression"),
                f"{counted(tolerated, 'failure')} tolerated",
                f"{counted(new, 'test')} {'added' if self.was_updated else 'not in it'}" if new else "",
                f"{len(uncovered):,} of its tests not in this run" if uncovered else "",
            ]
            name = f"{gate.name}, updated" if self.was_updated else gate.name
            notices.append(f"Baseline {name}: {', '.join(filter(None, counts))}.")
        if self.changes_of_environment:
            notices.append(f"The baseline is from another environment: {'; '.join(self.changes_of_environment)}.")
        if self.why_speed_is_not_gated:
            notices.append(f"Throughput was NOT gated: {self.why_speed_is_not_gated}.")
        elif gate.speeds:
            compared = gate.timed_in_both(self.cells)
            notices.append(f"Throughput was compared with the earlier run's in {counted(compared, 'test')}.")
        return notices

    def lists(self) -> dict[str, list[tuple[str, str]]]:
        """Under each heading, cells with what there is to say of them."""
        if not self.gate.name and not self.gate.speeds:
            return {}
        improved = [(cell.id, how) for cell in self.cells if (how := self.gate.improvement(cell))]
        new = [(cell.id, what) for cell in self.cells if (what := self.gate.novelty(cell))]
        lists = {
            "Regressions": sorted(self.regressions.items()),
            "Improved" if self.was_updated else "Improved; keep that with --amd-update-baseline": improved,
            "New since the baseline was written; they gate once it is updated": new,
            "Stale; delete these lines": [(cell_id, "no such test exists") for cell_id in self.stale],
        }
        return {heading: rows for heading, rows in lists.items() if rows}

    def lines(self) -> list[str]:
        lines = self.notices()
        for heading, rows in self.lists().items():
            lines += [f"{heading}:", *(f"  {cell_id}: {what}" for cell_id, what in rows[:_MOST_LISTED])]
            if len(rows) > _MOST_LISTED:
                lines.append(f"  ... and {len(rows) - _MOST_LISTED:,} more.")
        return lines
