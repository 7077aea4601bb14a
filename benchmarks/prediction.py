"""How often sim-directml agrees with the real plugin, and what a training step on it costs.

The two need different versions of torch, so each is measured in its own environment, into one folder.
"""

import json
import os
import re
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision import models

from benchmarks.measuring import ROOT, RUN, Bench
from pytest_amdgpu.results.document import Cell
from pytest_amdgpu.results.storage import read_matrix

# The share of cells leaves room for the few that the null adapter's garbage moves from run to run.
LEAST_CELLS, LEAST_MODELS, MOST_TIME = 0.975, 0.95, 2.0
FOLDER = ROOT / "build/prediction"
BACKENDS = ("directml", "sim-directml")
_BLOCKING = {"crash", "timeout", "unsupported", "error"}
# The null adapter computes nothing, and torch's checks of values then raise these. A real adapter would not.
_FROM_GARBAGE = (
    r"ind(ex|ices).* out of (range|bounds)|out of range: tried|(target'? (is )?|start )out of range|Pivots given"
    r"|offsets\[|is singular|is zero and using it|BatchLinearAlgebra|weights sum to zero|negative entry|elements of std"
)


Subject = Callable[[torch.device], object]


def train(make: Callable[[], nn.Module], *shapes: tuple[int, ...], optimizer: Any = torch.optim.SGD) -> Subject:
    """Two training steps, since optimizers do more in the second, and then inference."""

    def run(device: torch.device) -> None:
        model, inputs = make().to(device), [torch.rand(shape).to(device) for shape in shapes]
        stepper = optimizer(model.parameters(), lr=0.01)
        for _ in range(2):
            stepper.zero_grad()
            output = model(*inputs)
            output = output["out"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
            nn.functional.mse_loss(output, torch.ones_like(output)).backward()
            stepper.step()
        with torch.no_grad():
            model.eval()(*inputs)

    return run


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def _generator() -> nn.Module:
    layers = nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.ReflectionPad2d(1), nn.Conv2d(4, 12, 3), nn.PixelShuffle(2), nn.Tanh())


def _audio() -> nn.Module:
    front = (
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 8, 5, dilation=2)),
        nn.GLU(1),
        nn.BatchNorm1d(4),
        nn.ELU(),
    )
    return nn.Sequential(*front, nn.AdaptiveMaxPool1d(2), nn.Flatten(), nn.BatchNorm1d(8), nn.PReLU(), nn.Linear(8, 2))


IMAGES = (2, 3, 64, 64)
_OPTIMIZERS = ("RAdam", "Adamax", "ASGD", "Adadelta", "RMSprop")
# Neither the profile's measurement nor its development has used these.
SUBJECTS: dict[str, Subject] = {
    "alexnet": train(partial(models.alexnet, num_classes=4), IMAGES),
    "squeezenet": train(models.squeezenet1_1, IMAGES),
    "mobilenet_v3": train(models.mobilenet_v3_small, IMAGES),
    "efficientnet": train(models.efficientnet_b0, IMAGES),
    "densenet": train(partial(models.DenseNet, 8, (2, 2, 2, 2)), IMAGES),
    "shufflenet": train(models.shufflenet_v2_x0_5, IMAGES),
    "regnet": train(models.regnet_y_400mf, IMAGES),
    "googlenet": train(partial(models.googlenet, init_weights=False), IMAGES),
    "torchvision_vit": train(partial(models.VisionTransformer, 64, 16, 2, 2, 32, 64), IMAGES),
    "lraspp": train(partial(models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None), IMAGES),
    "video_resnet": train(models.video.r3d_18, (2, 3, 4, 32, 32)),
    "elman_rnn": train(partial(nn.RNN, 4, 4, 2, bidirectional=True), (3, 2, 4)),
    "lstm_cell": train(partial(nn.LSTMCell, 4, 4), (2, 4)),
    "image_generator": train(_generator, (2, 8, 4, 4)),
    "audio_classifier": train(_audio, (2, 2, 32)),
    **{name: train(_mlp, (4, 8), optimizer=getattr(torch.optim, name)) for name in _OPTIMIZERS},
}


def _measure(bench: Bench, backend: str) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if bench.wants("ops"):
        options = "--amd-suite=ops", "--amd-dtypes=float32", "--amd-depth=quick", "-n2"
        bench.run(*RUN, f"--amd-backend={backend}", f"--amd-report={FOLDER / backend}", *options, statuses=(0, 1))
    if bench.wants("models"):
        (FOLDER / f"{backend}.json").write_text(json.dumps(runs := _run_models(backend), indent=1))
        bench.figure(f"models run on {backend}", len(runs))


def measure_real(bench: Bench) -> None:
    """Records what the real plugin does, for `prediction`."""
    _measure(bench, "directml")


def _run_models(backend_name: str) -> dict[str, Any]:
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


def agreement(bench: Bench) -> None:
    """Measures sim-directml, and compares it with what `prediction-real` has recorded."""
    if not (FOLDER / "directml.json").exists():
        return bench.fail("Run `prediction-real` first, in an environment that has torch-directml.")
    _measure(bench, "sim-directml")
    real, predicted = ({cell.id: cell for cell in read_matrix(FOLDER / name).cells} for name in BACKENDS)
    shared = [key for key in real if "not_applicable" not in (real[key].status, predicted[key].status)]
    differing = [key for key in shared if not _agree(real[key], predicted[key])]
    for key in differing:
        print(key)
        for name, cell in zip(BACKENDS, (real[key], predicted[key]), strict=True):
            causes = {cause[:110] for cause in _blockers(cell)} or [cell.status]
            print(f"    {name}: {' '.join(cell.fallback_ops) or cell.placement} {' | '.join(causes)}")
    runs, predictions = (json.loads((FOLDER / f"{name}.json").read_text()) for name in BACKENDS)
    wrong = [name for name in runs if runs[name] != predictions[name]]
    for name in wrong:
        print(f"{name}\n    directml: {runs[name]}\n    sim-directml: {predictions[name]}")
    missed = [name for name in wrong if runs[name]["blocker"] and not predictions[name]["blocker"]]
    from_garbage = sum(not _blockers(real[key]) and not _BLOCKING.isdisjoint(real[key].cases) for key in shared)
    detail = (
        f"{len(shared) - len(differing):,} of {len(shared):,}; in {from_garbage}, errors from garbage were ignored, "
        f"and in {sum(predicted[key].status == 'mismatch' for key in shared)} a wrong result is predicted"
    )
    bench.figure("the share of op cells that agree", 1 - len(differing) / len(shared), detail, least=LEAST_CELLS)
    bench.figure(
        f"the share of {len(runs)} models that agree", (len(runs) - len(wrong)) / len(runs), least=LEAST_MODELS
    )
    bench.figure("blocked models that are called clear", len(missed), most=0)


def step_time(bench: Bench) -> None:
    """A ResNet18 training step on sim-directml, against the CPU."""
    from pytest_amdgpu.prediction.imitation import Imitation

    def seconds(device: torch.device) -> float:
        model, images = models.resnet18().to(device), torch.rand(8, 3, 224, 224).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def step() -> None:
            optimizer.zero_grad()
            model(images).sum().backward()
            optimizer.step()

        return min(timeit.repeat(step, number=1, repeat=4))

    ratio = seconds(Imitation().open(0)) / seconds(torch.device("cpu"))
    bench.figure("a ResNet18 training step, to the CPU's time", ratio, most=MOST_TIME)
