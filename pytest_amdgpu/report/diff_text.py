"""The difference between two matrices, for a terminal, for Markdown and as JSON."""

from dataclasses import replace
from typing import Any, NamedTuple

from pytest_amdgpu.report.finding_text import first_line
from pytest_amdgpu.report.terminal import describe
from pytest_amdgpu.report.text import counted, markdown_text
from pytest_amdgpu.report.wording import evidence_label, in_words
from pytest_amdgpu.results.diff import Change, Difference
from pytest_amdgpu.results.document import FAILING, Cell, Evidence, Matrix
from pytest_amdgpu.results.findings.comparison import new_and_fixed
from pytest_amdgpu.results.merge import changed_conditions, conditions_of
from pytest_amdgpu.results.privacy import hider_for
from pytest_amdgpu.results.summary import first_few

_LONGEST_REASON = 200


class Entry(NamedTuple):
    id: str
    old: str
    new: str
    reason: str


class DiffText:
    """Sorts the changes between two runs into sections, and words them in each format."""

    def __init__(self, old: Matrix, new: Matrix, difference: Difference) -> None:
        self.old, self.new, self.difference = old, new, difference
        sections = {
            "Regressions": [self._entry(change) for change in difference.regressions],
            "Fixes": [self._entry(change) for change in difference.fixes],
            "Other changes": [self._entry(change) for change in difference.other_changes],
            "New cells": [Entry(cell.id, "", _words(cell, new.evidence), _reason(cell)) for cell in difference.added],
            "Removed cells": [Entry(cell.id, _words(cell, old.evidence), "", "") for cell in difference.removed],
        }
        # Names are hidden only now: done before comparing, that could give one cell two ids.
        hide = hider_for(old, new)
        self.sections = {title: [Entry(*map(hide, entry)) for entry in found] for title, found in sections.items()}
        self.headings = {"old": hide(_heading(old)), "new": hide(_heading(new))}
        changed = changed_conditions(*(conditions_of(matrix.environment, matrix.run) for matrix in (old, new)))
        self.conditions = {hide(name): (hide(then), hide(now)) for name, (then, now) in changed.items()}
        self.findings = {
            title: [replace(finding, id=hide(finding.id), title=hide(finding.title)) for finding in found]
            for title, found in zip(("New findings", "Fixed findings"), new_and_fixed(old, new), strict=True)
        }

    def plain(self) -> list[str]:
        lines = self._preamble()
        for title, found in self.findings.items():
            lines += ["", f"{title} ({len(found):,}):", *map(first_line, found)] if found else []
        for title, entries in self.sections.items():
            lines += ["", f"{title} ({len(entries):,}):"] if entries else []
            for entry in entries:
                change = " -> ".join(filter(None, [entry.old, entry.new]))
                lines.append(f"  - {entry.id}: {change}" + (f" ({entry.reason})" if entry.reason else ""))
        return [*lines, "", self._conclusion()]

    def markdown(self) -> list[str]:
        lines = [f"**{self._conclusion()}**", "", *(f"- {markdown_text(line)}" for line in self._preamble())]
        for title, found in self.findings.items():
            if found:
                lines += [
                    "",
                    f"### {title} ({len(found):,})",
                    "",
                    "| Severity | Finding | Cells | Id |",
                    "|---|---|---|---|",
                ]
                rows = ((f.severity, f.title, f"{len(f.cells):,}", f.id) for f in found)
                lines += [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
        for title, entries in self.sections.items():
            if entries:
                lines += ["", f"### {title} ({len(entries):,})", "", "| Cell | Old | New | Why |", "|---|---|---|---|"]
                lines += [f"| {' | '.join(map(markdown_text, entry))} |" for entry in entries]
        return lines

    def data(self) -> dict[str, Any]:
        names = ("regressions", "fixes", "other_changes", "added", "removed")
        return {
            **self.headings,
            "conditions": {name: {"old": then, "new": now} for name, (then, now) in self.conditions.items()},
            **{
                name: [{"id": f.id, "title": f.title, "severity": f.severity, "origin": f.origin} for f in found]
                for name, found in zip(("new_findings", "fixed_findings"), self.findings.values(), strict=True)
            },
            **{
                name: [entry._asdict() for entry in entries]
                for name, entries in zip(names, self.sections.values(), strict=True)
            },
            "unchanged": self.difference.unchanged,
        }

    def _preamble(self) -> list[str]:
        lines = [f"{side.title()}: {heading}" for side, heading in self.headings.items()]
        if self.conditions:
            lines.append(
                f"Changed: {'; '.join(f'{name} {then} -> {now}' for name, (then, now) in self.conditions.items())}"
            )
        if (self.old.run.depth, self.old.run.families) != (self.new.run.depth, self.new.run.families):
            lines.append("The runs differ in depth or case families, so a change may come from the cases alone.")
        fresh, fixed = map(len, self.findings.values())
        if fresh or fixed:
            lines.append(f"{counted(fresh, 'new finding')} and {fixed:,} fixed.")
        return lines

    def _conclusion(self) -> str:
        found = self.difference
        fixes = "1 fix" if len(found.fixes) == 1 else f"{len(found.fixes):,} fixes"
        failing = sum(cell.status in FAILING for cell in found.added)
        added = f"{len(found.added):,} new" + (f" ({failing:,} failing)" if failing else "")
        changes = f"{counted(len(found.regressions), 'regression')} and {fixes}"
        return f"{changes} in {counted(found.compared, 'cell')} compared; {added}, {len(found.removed):,} removed."

    def _entry(self, change: Change) -> Entry:
        reasons = [
            f"now on the CPU: {', '.join(change.worse.fallbacks)}" if change.worse.fallbacks else "",
            f"no longer on the CPU: {', '.join(change.ended_fallbacks)}" if change.ended_fallbacks else "",
            f"no longer supported: {', '.join(change.lost_support)}" if change.lost_support else "",
            f"now supported: {', '.join(change.gained_support)}" if change.gained_support else "",
            first_few(change.worse.problems),
            "fewer cases fail, or by less" if change.fewer_failures and not change.worse else "",
            *change.cost_changes,
            _reason(change.new),
        ]
        old, new = _words(change.old, self.old.evidence), _words(change.new, self.new.evidence)
        return Entry(change.new.id, old, new, "; ".join(filter(None, reasons)))


def _heading(matrix: Matrix) -> str:
    facts = [describe(matrix.environment), matrix.run.started[:10], f"[{evidence_label(matrix)}]"]
    return " ".join(filter(None, facts))


def _words(cell: Cell, evidence: Evidence) -> str:
    return in_words(cell, evidence) + (", flaky" if cell.flaky else "")


def _reason(cell: Cell) -> str:
    return "" if cell.status == "pass" else cell.detail.strip().partition("\n")[0][:_LONGEST_REASON]
