"""Which ops really ran on the CPU. A backend announces a fallback before it finds that the CPU has no kernel either."""

import re

from pytest_amdgpu.results.document import Cell

_NO_CPU_KERNEL = re.compile(r"Could not run (?:'(aten::\w+)[\w.]*'|…) with arguments from the 'CPU' backend")


def refused_ops(cell: Cell) -> set[str]:
    """The ATen ops, without their overloads, that were handed to the CPU and have no kernel there either."""
    if cell.status == "pass" and not cell.problems:
        return set()
    texts = [cell.detail, *(text for problem in cell.problems for text in (problem.detail, problem.cause))]
    found = {op for text in texts for op in _NO_CPU_KERNEL.findall(text)}
    if found == {""} and len(cell.fallback_ops) == 1:  # a cause leaves out the name
        return {cell.fallback_ops[0].partition(".")[0]}
    return found - {""}


def ops_on_cpu(cell: Cell) -> list[str]:
    """The cell's fallbacks, without those that raised."""
    refused = refused_ops(cell) if cell.fallback_ops else ()
    return [op for op in cell.fallback_ops if op.partition(".")[0] not in refused]


def falls_back(cell: Cell) -> bool:
    """Whether some of its work ran on the CPU, or is predicted to."""
    if cell.fallback_ops and not ops_on_cpu(cell):
        return False
    return cell.placement == "fallback" or cell.metrics.get("prediction") == "falls back"
