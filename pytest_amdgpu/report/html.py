"""matrix.html: the web app with one run in it. It needs no other file and makes no request."""

from pytest_amdgpu.report.site import index
from pytest_amdgpu.report.site.details import details_of
from pytest_amdgpu.report.site.runs import summarise
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.routing import as_far_as_shown


def render(matrix: Matrix) -> str:
    """The page, to be saved as UTF-8."""
    matrix = as_far_as_shown(matrix)
    found = findings(matrix)
    return index.render_run(summarise(matrix, found), details_of(matrix, found))
