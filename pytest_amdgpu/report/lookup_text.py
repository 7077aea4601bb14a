"""What `lookup` says about one op in one matrix."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.terminal import describe
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Cell, Evidence, Matrix
from pytest_amdgpu.results.fallbacks import falls_back, ops_on_cpu, refused_ops
from pytest_amdgpu.results.lookup import Query, falls_back_in, find, reached, without_overload
from pytest_amdgpu.results.origins import explanations
from pytest_amdgpu.results.support import LEVELS, RUNS_THROUGH, Support, lacks, supports, verdict

_BACKENDS = {"directml": "DirectML", "rocm": "ROCm", "opencl": "OpenCL", "vulkan": "Vulkan", "cuda": "CUDA"}
_NAMES_SHOWN = 6
_LONGEST_REASON = 200


def answer(name: str, query: Query, matrix: Matrix, everything: bool) -> list[str]:
    """Words how well a device supports an op: a headline, and then the results behind it."""
    cells = list(filter(query.admits, find(name, matrix.cells)))
    of_ops = supports(replace(matrix, cells=cells))
    asked = " ".join([name, *query.dtypes, *query.phases])
    lines = [
        f"- {asked}: {_headline(name, cells, of_ops, matrix.environment.backend)} [{wording.evidence_label(matrix)}]",
        f"  From {describe(matrix.environment)} {matrix.run.started[:10]}".rstrip(),
    ]
    rows: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        rows[cell.suite, cell.name].append(cell)
    shown = list(rows.items())[: None if everything else _NAMES_SHOWN]
    for (suite, row_name), row in shown:
        support = f": {of_ops[row_name]}" if row[0].traits.is_catalogue else ""
        lines += [f"  - {suite}/{row_name}{support}", *_results(row, matrix.evidence)]
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown):,} more; --all lists them.")
    return lines


def _headline(name: str, cells: Sequence[Cell], of_ops: dict[str, Support], backend: str) -> str:
    place = f"on {_BACKENDS.get(backend, backend)}"
    if not cells:
        return f"not tested {place}"
    if any(without_overload(name) in refused_ops(cell) for cell in cells):
        return f"{LEVELS['unsupported']} {place}: it raises"
    is_aten = name.startswith("aten::")
    if not is_aten and len(of_ops) == 1 and all(cell.traits.is_catalogue for cell in cells):
        return f"{LEVELS[of_ops[cells[0].name].level]} {place}"
    if dtypes := sorted({cell.dtype for cell in cells if falls_back_in(name, cell)}):
        return f"CPU fallback {place}, in {', '.join(dtypes)}"
    if is_aten and "." in name and not any(name.lower() in reached(cell) for cell in cells):
        return f"this overload was not seen {place}; the op's others follow"
    failing = sum(cell.status not in ("pass", "not_applicable", "not_run") for cell in cells)
    # Cells that merely reach an ATen op may fall back for the sake of another.
    falling = 0 if is_aten else sum(map(falls_back, cells))
    fallbacks = f", {falling:,} with CPU fallback" if falling else ""
    return f"{failing:,} of {counted(len(cells), 'cell')} failing or unsupported {place}{fallbacks}"


def _results(cells: Sequence[Cell], evidence: Evidence) -> list[str]:
    alike: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        exceptions = wording.exceptions(cell, evidence)
        alike[wording.in_words(cell, evidence) + (f" ({exceptions})" if exceptions else "")].append(cell)
    lines = []
    for words, group in alike.items():
        phases: dict[str, list[str]] = defaultdict(list)
        for cell in group:
            phases[cell.phase].append(cell.dtype)
        places = "; ".join(f"{phase} in {', '.join(dtypes)}" for phase, dtypes in phases.items())
        first = group[0]
        is_explained = verdict(first, evidence) not in RUNS_THROUGH
        remarks = {
            "On the CPU": ", ".join(sorted({op for cell in group for op in ops_on_cpu(cell)})),
            "Why": first.detail.strip().partition("\n")[0][:_LONGEST_REASON] if is_explained else "",
            "Refused": first.detail.partition("\n")[0][:_LONGEST_REASON] if lacks(first) else "",
            "Origin": " ".join(dict.fromkeys(text for cell in group for text in explanations(cell))),
            "Fix": first.hint or first.metrics.get("workaround"),
        }
        lines += [f"      {words}: {places}", *(f"        {label}: {text}" for label, text in remarks.items() if text)]
    return lines
