"""The cells of the workload suites, and the task that measures each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_amdgpu.matrix.document import Cell, CellKey, Phase
from pytest_amdgpu.matrix.outcomes import to_cell
from pytest_amdgpu.session.settings import Settings
from pytest_amdgpu.worker.device import Device
from pytest_amdgpu.workloads import table

HALF_PROBES = (
    *(f"accumulate.{op}" for op in ("sum", "mean", "matmul", "bmm", "linear", "conv2d", "avg_pool", "softmax")),
    *(f"overflow.{op}" for op in ("mean", "vector_norm", "std", "to_infinity")),
    *("large_logits.softmax", "large_logits.log_softmax"),
    *("masked.attention", "masked.causal_softmax", "masked.inpainting"),
    *("norm.layer_norm", "norm.group_norm", "norm.batch_norm", "image.decode", "denormals", "autocast"),
)
_HALVES = ("float16", "bfloat16")
_CAPABILITIES = ("torch.compile", "torch.distributed", "pinned_memory", "checkpoint")


@dataclass(frozen=True)
class Recipe:
    task: str
    parameters: dict[str, Any]


Recipes = Iterator[tuple[str, str, Phase, Recipe]]
"""Each with its cell's name, dtype and phase."""


def workload_recipe(task: str, name: str, settings: Settings, **parameters: Any) -> Recipe:
    data = str(settings.data) if settings.data else None
    return _recipe(task, name=name, small=settings.depth == "quick", data=data, **parameters)


def _recipe(task: str, **parameters: Any) -> Recipe:
    return Recipe(f"pytest_amdgpu.workloads.tasks.{task}", parameters)


def _usual_phase(name: str) -> Phase:
    return "training" if name in table.TRAINED else "inference"


def _fallback(settings: Settings) -> Recipes:
    training: tuple[Phase, ...] = ("forward", "backward", "optimizer", "inference")
    for name in table.ALL:
        for phase in training if name in table.TRAINED else training[-1:]:
            yield name, "float32", phase, workload_recipe("fallback:plan_workload", name, settings, phase=phase)
    for name in table.OPTIMIZERS:
        paths = [
            "",
            *["foreach", "for_loop"] * (name not in table.WITHOUT_FOREACH),
            *["fused"] * (name in table.WITH_FUSED),
        ]
        for path in paths:
            recipe = _recipe("fallback:plan_optimizer", name=name, path=path)
            yield f"optim.{name}.{path}".rstrip("."), "float32", "optimizer", recipe


def _fp16(settings: Settings) -> Recipes:
    for dtype in _HALVES:
        for name in (*HALF_PROBES, *["grad_scaler"] * (dtype == "float16")):
            yield name, dtype, "forward", _recipe("fp16:plan_probe", name=name, dtype=dtype)
    for name in table.ALL:
        if name in table.TRAINED:
            yield name, "float32", "training", workload_recipe("fp16:plan_training", name, settings, dtype="float32")
        for dtype in _HALVES:
            inference = workload_recipe("fp16:plan_inference", name, settings, dtype=dtype, autocast=False)
            yield name, dtype, "inference", inference
            if name in table.TRAINED:
                mixed = workload_recipe("fp16:plan_training", name, settings, dtype=dtype)
            else:
                mixed = Recipe(inference.task, {**inference.parameters, "autocast": True})
            yield f"{name}.autocast", dtype, _usual_phase(name), mixed


def _memory(settings: Settings) -> Recipes:
    for name in table.ALL:
        yield name, "float32", _usual_phase(name), workload_recipe("memory:plan_growth", name, settings)
    for name in table.ALL if settings.max_batch else ():
        recipe = workload_recipe("memory:plan_largest_batch", name, settings)
        yield f"{name}.max_batch", "float32", _usual_phase(name), recipe


def _throughput(settings: Settings) -> Recipes:
    both: tuple[Phase, ...] = ("training", "inference")
    for name in table.ALL:
        for dtype in ("float32", "float16"):
            for phase in both if name in table.TRAINED else both[1:]:
                options = {"dtype": dtype, "training": phase == "training"}
                yield name, dtype, phase, workload_recipe("throughput:plan_workload", name, settings, **options)
    yield "dataloader", "float32", "training", workload_recipe("throughput:plan_loaders", "cifar_cnn", settings)


def _export(settings: Settings) -> Recipes:
    for name in table.ALL:
        for way in ("torchscript", "onnx"):
            yield f"{name}.{way}", "float32", "inference", workload_recipe(f"export:plan_{way}", name, settings)
    for name in _CAPABILITIES:
        yield name, "float32", "forward", _recipe("capabilities:plan", name=name, small=settings.depth == "quick")


_SUITES: dict[str, Callable[[Settings], Recipes]] = {
    "fallback": _fallback,
    "fp16": _fp16,
    "memory": _memory,
    "throughput": _throughput,
    "export": _export,
}


def recipes(suite: str, settings: Settings) -> dict[CellKey, Recipe]:
    return {CellKey(suite, name, dtype, phase): recipe for name, dtype, phase, recipe in _SUITES[suite](settings)}


def measure(key: CellKey, device: Device, settings: Settings) -> Cell:
    if fatal := device.fatal_dtype(key.dtype):
        return to_cell(key, [fatal])
    recipe = recipes(key.suite, settings)[key]
    result = device.supervisor.run(recipe.task, recipe.parameters)
    if key.name.endswith(".max_batch") or key.name in _CAPABILITIES:  # they leave pools and hooks behind
        device.supervisor.worker.discard()
    return to_cell(key, result.outcomes, flaky=result.flaky)
