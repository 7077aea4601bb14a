"""Which ops really ran on the CPU. A backend announces a fallback before it finds that the CPU has no kernel either."""

import re

from pytest_amdgpu.results.document import Cell

_NO_KERNEL = re.compile(r"Could not run '(aten::\w+)")


def refused_ops(cell: Cell) -> set[str]:
    """The ATen ops, without their overloads, for which torch said that it has no kernel."""
    if cell.status == "pass" and not cell.problems:
        return set()
    return {op for text in (cell.detail, *(x.detail for x in cell.problems)) for op in _NO_KERNEL.findall(text)}


def ops_on_cpu(cell: Cell) -> list[str]:
    """The cell's fallbacks, without those that raised."""
    refused = refused_ops(cell) if cell.fallback_ops else ()
    return [op for op in cell.fallback_ops if op.partition(".")[0] not in refused]


def falls_back(cell: Cell) -> bool:
    """Whether some of its work ran on the CPU, or is predicted to."""
    if cell.fallback_ops and not ops_on_cpu(cell):
        return False
    return cell.placement == "fallback" or cell.metrics.get("prediction") == "falls back"
