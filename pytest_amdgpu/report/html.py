"""matrix.html: one page that needs no other file and makes no request."""

from collections.abc import Sequence

from pytest_amdgpu.report import wording
from pytest_amdgpu.report.headline import headline
from pytest_amdgpu.report.html_data import exceptions_of, is_broken, page_data, summarise_suites
from pytest_amdgpu.report.pages import render_page
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding, findings
from pytest_amdgpu.results.origins import only_pytorch_fails
from pytest_amdgpu.results.routing import as_far_as_shown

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


def render(matrix: Matrix, found: Sequence[Finding] | None = None, site: str = "") -> str:
    """The page, to be saved as UTF-8. `site` is the address of the site that it is part of."""
    matrix = as_far_as_shown(matrix)
    found = findings(matrix) if found is None else found
    suites = summarise_suites(matrix)
    checks_values = matrix.evidence != "predicted" and not wording.is_routing_only(matrix)
    return render_page(
        "matrix.html.j2",
        _SCRIPTS,
        page_data(matrix, found, suites),
        matrix=matrix,
        caveat=" ".join(wording.caveats(matrix)),
        evidence_label=wording.evidence_label(matrix),
        headline=headline(matrix, found),
        site=site,
        is_whole=wording.is_whole(matrix),
        totals=wording.count_verdicts(wording.verdict(cell, matrix.evidence) for cell in matrix.cells),
        op_count=len({cell.name for cell in matrix.cells if cell.traits.is_catalogue}),
        fallback_count=sum(map(wording.falls_back, matrix.cells)),
        unknown_placement_count=sum(
            cell.placement == "unknown" and wording.verdict(cell, matrix.evidence) == "pass" for cell in matrix.cells
        ),
        has_partial=checks_values and any(exceptions_of(cell, matrix.evidence) for cell in matrix.cells),
        has_broken=any(is_broken(cell, matrix.evidence) for cell in matrix.cells),
        only_pytorch_count=sum(map(only_pytorch_fails, matrix.cells)),
        suites=suites,
    )
