"""How often sim-directml agrees with the real plugin, and what a training step on it costs.

The two need different versions of torch, so `measure` runs once in each environment, into one folder.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any

from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.storage import read_matrix

# The aim for cells is 99%. docs/measurements.md says what is short of it; this keeps what has been reached, less
# the few cells that the null adapter's garbage moves from run to run.
LEAST_CELLS, LEAST_MODELS, MOST_TIME = 0.975, 0.95, 2.0
BACKENDS = ("directml", "sim-directml")
_BLOCKING = {"crash", "timeout", "unsupported", "error"}
# The null adapter computes nothing, and torch's checks of values then raise these. A real adapter would not.
_FROM_GARBAGE = (
    r"ind(ex|ices).* out of (range|bounds)|out of range: tried|(target'? (is )?|start )out of range|Pivots given"
    r"|offsets\[|is singular|is zero and using it|BatchLinearAlgebra|weights sum to zero|negative entry|elements of std"
)


def measure(backend: str, folder: Path, what: str) -> None:
    if what != "models":
        options = ["--amd-suite=ops", "--amd-dtypes=float32", "--amd-depth=quick", "-n2", "-q", "--tb=no", "-rN"]
        command = ["pytest_amdgpu", "run", f"--amd-backend={backend}", f"--amd-report={folder / backend}", *options]
        subprocess.run([sys.executable, "-m", *command], stdout=subprocess.DEVNULL)
    if what != "ops":
        (folder / f"{backend}.json").write_text(json.dumps(_run_models(backend), indent=1))


def _run_models(backend_name: str) -> dict[str, Any]:
    import torch

    from benchmarks.unseen_models import SUBJECTS
    from pytest_amdgpu.backends import registry
    from pytest_amdgpu.checks.fallback import watch_fallbacks
    from pytest_amdgpu.checks.placement import Fallbacks
    from pytest_amdgpu.results.outcomes import general_cause

    torch.set_num_threads(1)
    results = {}
    for name, subject in SUBJECTS.items():
        reading, writing = os.pipe()
        if not (child := os.fork()):
            backend, found, blocker = registry.create(backend_name), Fallbacks(), ""
            backend.device = backend.open(0)
            try:
                with watch_fallbacks(backend, found):
                    subject(backend.device)
            except Exception as error:
                blocker = "a crash" if getattr(error, "status", "") == "crash" else general_cause(str(error))
            os.write(writing, json.dumps({"fallbacks": sorted(found.ops), "blocker": blocker}).encode())
            os._exit(0)
        os.close(writing)
        with open(reading) as pipe:
            results[name] = json.loads(pipe.read() or '{"blocker": "a crash"}')
        os.waitpid(child, 0)
        if results[name]["blocker"] == "a crash":  # a dead process can't say what fell back
            results[name].pop("fallbacks", None)
    return results


def _blockers(cell: Cell) -> set[str]:
    return {p.cause for p in cell.problems if p.status in _BLOCKING and not re.search(_FROM_GARBAGE, p.cause)}


def _agree(real: Cell, predicted: Cell) -> bool:
    if predicted.status == "mismatch" and not _blockers(predicted):
        return real.status != "pass"  # no more can be said of a wrong result, where nothing is computed
    if _blockers(real) or _blockers(predicted):
        return bool(_blockers(real) and _blockers(predicted))
    return (real.placement == "fallback") == (predicted.placement == "fallback")


def compare(folder: Path) -> bool:
    real, predicted = ({cell.id: cell for cell in read_matrix(folder / name).cells} for name in BACKENDS)
    shared = [key for key in real if "not_applicable" not in (real[key].status, predicted[key].status)]
    differing = [key for key in shared if not _agree(real[key], predicted[key])]
    for key in differing:
        print(key)
        for name, cell in zip(BACKENDS, (real[key], predicted[key]), strict=True):
            causes = {cause[:110] for cause in _blockers(cell)} or [cell.status]
            print(f"    {name}: {' '.join(cell.fallback_ops) or cell.placement} {' | '.join(causes)}")
    models, predictions = (json.loads((folder / f"{name}.json").read_text()) for name in BACKENDS)
    wrong = [name for name in models if models[name] != predictions[name]]
    for name in wrong:
        print(f"{name}\n    directml: {models[name]}\n    sim-directml: {predictions[name]}")
    missed = [name for name in wrong if models[name]["blocker"] and not predictions[name]["blocker"]]
    share = 1 - len(differing) / len(shared)
    print(f"op cells: {len(shared) - len(differing):,} of {len(shared):,} agree ({share:.2%})")
    from_garbage = sum(not _blockers(real[key]) and not _BLOCKING.isdisjoint(real[key].cases) for key in shared)
    print(f"in {from_garbage} of them, errors that come from the null adapter's garbage were ignored")
    print(f"in {sum(predicted[key].status == 'mismatch' for key in shared)}, a wrong result is predicted")
    print(f"models: {len(models) - len(wrong)} of {len(models)} agree; {len(missed)} blocked ones are called clear")
    return share >= LEAST_CELLS and 1 - len(wrong) / len(models) >= LEAST_MODELS - 1e-9 and not missed


def time_resnet18() -> bool:
    import torch
    from torchvision.models import resnet18

    from pytest_amdgpu.prediction.imitation import Imitation

    def seconds(device: torch.device) -> float:
        model, images = resnet18().to(device), torch.rand(8, 3, 224, 224).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def step() -> None:
            optimizer.zero_grad()
            model(images).sum().backward()
            optimizer.step()

        return min(timeit.repeat(step, number=1, repeat=4))

    ratio = seconds(Imitation().open(0)) / seconds(torch.device("cpu"))
    print(f"a ResNet18 training step takes {ratio:.2f} times the CPU's time")
    return ratio <= MOST_TIME


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "compare", "time"])
    parser.add_argument("--backend", choices=BACKENDS, default="sim-directml")
    parser.add_argument("--folder", type=Path, default=Path("build/prediction"))
    parser.add_argument("--only", choices=["ops", "models"])
    options = parser.parse_args()
    if options.action == "measure":
        options.folder.mkdir(parents=True, exist_ok=True)
        measure(options.backend, options.folder, options.only)
        return 0
    return int(not (compare(options.folder) if options.action == "compare" else time_resnet18()))


if __name__ == "__main__":
    sys.exit(main())
