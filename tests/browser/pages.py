"""Making matrices, and reading their pages."""

from pytest_amdgpu.matrix.document import CellKey, Environment, Matrix


def cell(cell_id, status="pass", **fields):
    return CellKey.parse(cell_id).cell(status, **fields)


def matrix_of(*cells, device_name="Radeon"):
    environment = Environment(backend="sim", device_name=device_name, torch="2.10.0")
    return Matrix(complete=True, evidence="simulated", environment=environment, cells=list(cells))


def button(page, cell_id):
    return page.locator(f'[data-cell="{cell_id}"]')


def matches(page):
    found = page.locator("td:not(.dimmed) > [data-cell]:visible")
    return set(found.evaluate_all("buttons => buttons.map(button => button.dataset.cell)"))


def words(locator):
    return " ".join(locator.inner_text().split())


def details_text(page):
    return words(page.locator("#details"))
