"""Which findings of one matrix another has too. It goes by cells, since the two may group them differently."""

from collections.abc import Iterable

from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding, findings
from pytest_amdgpu.results.routing import as_far_as_shown
from pytest_amdgpu.results.triggers import ORDINARY


class Counterpart:
    """The other matrix."""

    def __init__(self, matrix: Matrix, found: Iterable[Finding] | None = None) -> None:
        found = findings(matrix) if found is None else list(found)
        self._ids = {finding.id for finding in found}
        self._shown = {(at.cell, at.nature, at.theme) for finding in found for at in finding.occurrences}
        cells = as_far_as_shown(matrix).cells
        self._measured = {cell.id for cell in cells if cell.status not in ("not_run", "not_applicable")}

    def measured(self, finding: Finding) -> bool:
        """Whether it ran any of the finding's cells."""
        return any(cell_id in self._measured for cell_id in finding.cells)

    def shares(self, finding: Finding) -> bool:
        """In most of the cells that both measured, and in each of their dtypes."""
        if finding.origin == "pytorch" and finding.id in self._ids:
            return True
        both = [at for at in finding.occurrences if at.cell in self._measured]
        shared = [at for at in both if {(at.cell, at.nature, theme) for theme in (at.theme, ORDINARY)} & self._shown]
        if finding.id not in self._ids:  # a wider fault that fails the same cells is another fault
            shared = [at for at in shared if (at.cell, at.nature, at.theme) in self._shown]
        return 2 * len(shared) > len(both) and {at.dtype for at in shared} == {at.dtype for at in both}

    def has_any_of(self, finding: Finding) -> bool:
        return finding.id in self._ids or self.shares(finding)


def new_and_fixed(old: Matrix, new: Matrix) -> tuple[list[Finding], list[Finding]]:
    """Neither is said of a finding whose cells only one of the two has measured."""
    then, now = findings(old), findings(new)
    before, after = Counterpart(old, then), Counterpart(new, now)
    return (
        [finding for finding in now if before.measured(finding) and not before.has_any_of(finding)],
        [finding for finding in then if after.measured(finding) and not after.has_any_of(finding)],
    )
