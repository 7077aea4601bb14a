"""Made-up matrices, and how the commands and the site that read them scale."""

import random
import shutil
import statistics
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measuring import TOOL, Bench
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Cell, CellKey, Environment, Matrix, Phase, Problem, Status
from pytest_amdgpu.results.storage import encode

_FEW, _MANY = 2, 20
_ROUNDS = 15
_FILTERS = (
    "q=a",
    "q=conv",
    "q=aten::lerp.Scalar_out",
    "status=failing",
    "status=crash&dtype=float16",
    "category=reduction",
    "fallback=1",
    "differ=1",
    "",
)
# From the change of the filter to the end of the layout. The reset is drawn first, so nothing is left over from it.
_TIME_A_FILTER = """async (filter) => {
    const apply = (hash) => {
        history.replaceState(null, "", `#${hash}`);
        dispatchEvent(new Event("hashchange"));
        document.body.offsetHeight;
    };
    apply("q=no such op");
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const start = performance.now();
    apply(filter);
    return performance.now() - start;
}"""


def _made_up_matrix() -> Matrix:
    cells = []
    for name, listing in catalogue().items():
        phases: dict[Phase, list[str]] = {"forward": listing.forward, "backward": listing.backward}
        reached = [f"aten::{name.removeprefix('nn.functional.')}", "aten::empty.memory_format", "aten::copy_"]
        keys = [CellKey("ops", name, dtype, phase) for phase, dtypes in phases.items() for dtype in dtypes]
        cells += [key.cell("pass", category=listing.category, cases={"pass": 4}, aten_ops=reached) for key in keys]
    environment = Environment(backend="sim", device_name="Made up", torch="2.10.0")
    return Matrix(complete=True, evidence="simulated", environment=environment, cells=cells)


def _variation(matrix: Matrix, number: int) -> Matrix:
    chance = random.Random(number)
    statuses: list[Status] = ["crash", "mismatch", "error", "unsupported"]

    def varied(cell: Cell) -> Cell:
        if chance.random() < 0.2:
            cell = replace(cell, placement="fallback", fallback_ops=cell.aten_ops[:1])
        if chance.random() < 0.2:
            problem = Problem("opinfo", "", chance.choice(statuses), f"Cause {chance.randrange(40)}", 1)
            script = f"import torch\n\ndata = torch.tensor({[chance.random() for _ in range(60)]})\n"
            cell = replace(cell, status=problem.status, problems=[problem], detail=problem.cause, script=script)
        return cell

    environment = replace(matrix.environment, device_name=f"Made-up device {number}")
    return replace(matrix, evidence="simulated", environment=environment, cells=list(map(varied, matrix.cells)))


def _copy(cell: Cell, number: int) -> Cell:
    """With ops and kernels of its own, so that the findings multiply too."""
    name, ops = f"{cell.name}.copy{number}", [op.replace("::", f"::k{number}") for op in cell.aten_ops]
    return replace(cell, id=f"{cell.suite}/{name}/{cell.dtype}/{cell.phase}", name=name, aten_ops=ops)


def write_matrices(folder: Path, count: int, cells: int | None = None, copies: int = 1) -> list[Path]:
    """Writes matrices in which a fifth of the cells fail. Each has the catalogue's first `cells`, `copies` times."""
    whole = _made_up_matrix()
    chosen = whole.cells[:cells]
    matrix = replace(whole, cells=[*chosen, *(_copy(cell, n) for n in range(1, copies) for cell in chosen)])
    folder.mkdir()
    paths = [folder / f"{number}.json" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(encode(_variation(matrix, number)))
    return paths


def growth(bench: Bench) -> None:
    """Ten times the input should take no more than ten times the time and the memory."""

    def compare(name: str, large: list[Path], small: list[Path], *options: str) -> None:
        more, less = bench.fastest(*(partial(bench.run, *TOOL, name, *paths, *options) for paths in (large, small)))
        bench.ratio(f"{name} on ten times the input, time", more, less, most=10)
        bench.figure(f"{name} on ten times the input, memory", more.peak / less.peak, most=10)

    if bench.wants("findings"):
        tenfold, once = (write_matrices(bench.folder / f"times-{n}", 1, copies=n) for n in (10, 1))
        compare("findings", tenfold, once)
    if bench.wants("report"):
        paths = write_matrices(bench.folder / "matrices", _MANY)
        compare("report", paths, paths[:_FEW], "--out=site")


def browser(bench: Bench) -> None:
    """Times each filter on a small and a large site, which take turns."""
    from playwright.sync_api import sync_playwright

    paths = write_matrices(bench.folder / "matrices", _MANY)
    with sync_playwright() as playwright:
        sites = [bench.folder / f"site-{count}" for count in (_FEW, _MANY)]
        for count, folder in zip((_FEW, _MANY), sites, strict=True):
            bench.run(*TOOL, "report", *paths[:count], "--out", folder)
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        pages = [chromium.new_page(viewport={"width": 1440, "height": 900}) for _ in sites]
        for page, folder in zip(pages, sites, strict=True):
            page.goto((folder / "index.html").as_uri())
        for name in filter(bench.wants, _FILTERS):
            rounds = [[page.evaluate(_TIME_A_FILTER, name) for page in pages] for _ in range(_ROUNDS)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            what = f"filtering {_MANY} matrices by {name or 'nothing'}, to {_FEW}"
            bench.figure(what, many / few, f"{many:.1f} ms against {few:.1f} ms", most=2)
