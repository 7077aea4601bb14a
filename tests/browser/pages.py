"""Making matrices, and reading their pages."""

from pytest_amdgpu.results.document import CellKey, Environment, Matrix, RunInfo
from pytest_amdgpu.results.storage import encode


def cell(cell_id, status="pass", **fields):
    return CellKey.parse(cell_id).cell(status, **fields)


def matrix_of(*cells, device_name="Radeon", evidence="simulated", complete=True, started="", shard="", **environment):
    found = Environment(**{"backend": "sim", "device_name": device_name, "torch": "2.10.0", **environment})
    run = RunInfo(started=started, shard=shard)
    return Matrix(complete=complete, evidence=evidence, environment=found, run=run, cells=list(cells))


def saved(folder, *matrices):
    """The matrices' paths, as a command's arguments."""
    paths = [folder / f"given-{number}.json" for number in range(len(matrices))]
    for path, matrix in zip(paths, matrices, strict=True):
        path.write_bytes(encode(matrix))
    return list(map(str, paths))


def button(page, cell_id):
    return page.locator(f'[data-cell="{cell_id}"]')


def matches(page):
    found = page.locator("td:not(.dimmed) > [data-cell]:visible")
    return set(found.evaluate_all("buttons => buttons.map(button => button.dataset.cell)"))


def words(locator):
    return " ".join(locator.inner_text().split())


def details_text(page):
    return words(page.locator("#details"))
