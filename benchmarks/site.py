"""The site with 20 full matrices against the site with two: `python -m benchmarks.site [MATRIX]`.

The matrices are variations of MATRIX, or else of one that is made up from the catalogue. It needs Chromium.
"""

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace
from playwright.sync_api import Page, sync_playwright

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Cell, CellKey, Environment, Matrix, Phase, Problem, Status
from pytest_amdgpu.results.storage import encode, read_matrix

FEW, MANY = 2, 20
MOST_FOR_BUILDING, MOST_FOR_FILTERING = MANY / FEW, 2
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


def made_up_matrix() -> Matrix:
    cells = []
    for name, listing in catalogue().items():
        phases: dict[Phase, list[str]] = {"forward": listing.forward, "backward": listing.backward}
        reached = [f"aten::{name.removeprefix('nn.functional.')}", "aten::empty.memory_format", "aten::copy_"]
        keys = [CellKey("ops", name, dtype, phase) for phase, dtypes in phases.items() for dtype in dtypes]
        cells += [key.cell("pass", category=listing.category, cases={"pass": 4}, aten_ops=reached) for key in keys]
    environment = Environment(backend="sim", device_name="Made up", torch="2.10.0")
    return Matrix(complete=True, evidence="simulated", environment=environment, cells=cells)


def variation(matrix: Matrix, number: int) -> Matrix:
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


def build(paths: list[Path], folder: Path) -> tuple[float, int]:
    """The processor seconds and the peak memory of the command."""
    command = [sys.executable, "-m", "pytest_amdgpu", "report", *map(str, paths), "--out", str(folder)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    seconds, peak = 0.0, 0
    while process.status() != psutil.STATUS_ZOMBIE:
        seconds, peak = sum(process.cpu_times()[:2]), max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.wait():
        sys.exit("The site was not built.")
    return seconds, peak


def filter_times(pages: list[Page]) -> dict[str, list[float]]:
    """Each filter's median milliseconds on each page, measured turn and turn about."""
    times = {}
    for name in _FILTERS:
        rounds = [[page.evaluate(_TIME_A_FILTER, name) for page in pages] for _ in range(_ROUNDS)]
        times[name] = [statistics.median(one_page) for one_page in zip(*rounds, strict=True)]
    return times


def main() -> int:
    matrix = read_matrix(Path(sys.argv[1])) if sys.argv[1:] else made_up_matrix()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        paths = [Path(scratch, f"{number}.json") for number in range(MANY)]
        for number, path in enumerate(paths):
            path.write_bytes(encode(variation(matrix, number)))
        sites = {count: Path(scratch, f"site-{count}") for count in (FEW, MANY)}
        few, many = (build(paths[:count], folder) for count, folder in sites.items())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        pages = [browser.new_page(viewport={"width": 1440, "height": 900}) for _ in sites]
        for page, folder in zip(pages, sites.values(), strict=True):
            page.goto((folder / "index.html").as_uri())
        times = filter_times(pages)

    seconds, memory = many[0] / few[0], many[1] / few[1]
    print(f"{MANY} matrices of {len(matrix.cells):,} cells against {FEW}:")
    print(f"building: {seconds:.1f} times the time ({few[0]:.1f} s to {many[0]:.1f} s)")
    print(f"building: {memory:.1f} times the memory ({few[1] >> 20} MiB to {many[1] >> 20} MiB)")
    for name, (before, after) in times.items():
        print(f"filtering by {name or 'nothing'}: {after / before:.2f} times ({before:.1f} ms to {after:.1f} ms)")
    slowest = max(after / before for before, after in times.values())
    return int(max(seconds, memory) > MOST_FOR_BUILDING or slowest > MOST_FOR_FILTERING)


if __name__ == "__main__":
    sys.exit(main())
