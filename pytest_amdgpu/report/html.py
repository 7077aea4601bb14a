"""matrix.html: one page that needs no other file and makes no request."""

from pytest_amdgpu.matrix.document import Matrix
from pytest_amdgpu.matrix.findings.finding import findings
from pytest_amdgpu.matrix.origins import only_pytorch_fails
from pytest_amdgpu.matrix.summary import CAVEATS
from pytest_amdgpu.report import wording
from pytest_amdgpu.report.html_data import page_data
from pytest_amdgpu.report.html_suites import summarise_suites
from pytest_amdgpu.report.pages import render_page

_SCRIPTS = (
    "filters.js",
    "grid.js",
    "cell_table.js",
    "suite_fallback.js",
    "suite_fp16.js",
    "suite_memory.js",
    "suite_throughput.js",
    "suite_export.js",
    "suites.js",
    "main.js",
)


def render(matrix: Matrix) -> str:
    """The page, to be saved as UTF-8."""
    found = findings(matrix)
    of_device, of_pytorch = ([f for f in found if f.origin == origin] for origin in ("device", "pytorch"))
    suites = summarise_suites(matrix)
    caveats = [CAVEATS.get(matrix.evidence), wording.is_routing_only(matrix) and wording.ROUTING_CAVEAT]
    return render_page(
        "matrix.html.j2",
        _SCRIPTS,
        page_data(matrix, found, suites),
        matrix=matrix,
        caveat=" ".join(caveat for caveat in caveats if caveat),
        is_whole=wording.is_whole(matrix),
        totals=wording.count_verdicts(wording.verdict(cell, matrix.evidence) for cell in matrix.cells),
        op_count=len({cell.name for cell in matrix.cells if cell.suite == "ops"}),
        fallback_count=sum(map(wording.falls_back, matrix.cells)),
        unknown_placement_count=sum(
            cell.placement == "unknown" and wording.verdict(cell, matrix.evidence) == "pass" for cell in matrix.cells
        ),
        has_partial=matrix.evidence != "predicted" and any(map(wording.works_except, matrix.cells)),
        findings=of_device,
        known_faults=of_pytorch,
        only_pytorch_count=sum(map(only_pytorch_fails, matrix.cells)),
        suites=suites,
    )
