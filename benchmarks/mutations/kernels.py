"""Plants faults that only the sizes of real models set off, and says whether the kernels suite finds them."""

import math
import random
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple
from unittest import mock

import msgspec

from pytest_amdgpu.backends.sim import Simulated, open_device
from pytest_amdgpu.process.steps import Context, Task
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.suites.kernels import shapes, sizing, slowness
from pytest_amdgpu.suites.kernels.budgets import budget_for, setting_for
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.layers import DTYPES, Layer, layers
from pytest_amdgpu.suites.kernels.setting import Setting
from pytest_amdgpu.suites.kernels.tasks import MeasureSpeed, RunLayer

_KERNELS = {
    "linear": ("mm,addmm", "mm"),
    "bmm": ("bmm", "bmm"),
    "scaled_dot_product_attention": ("*scaled_dot_product*", "*scaled_dot_product*_backward"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), ("convolution", "convolution_backward")),
    "layer_norm": ("native_layer_norm", "native_layer_norm_backward"),
    "group_norm": ("native_group_norm", "native_group_norm_backward"),
    "softmax": ("_softmax", "_softmax_backward_data"),
    **dict.fromkeys(("gelu", "gelu_tanh"), ("gelu", "gelu_backward")),
    "silu": ("silu", "silu_backward"),
    "interpolate": ("upsample_*d", "upsample_*_backward"),
    "embedding": ("index_select", "embedding_dense_backward"),
}
"""Those that each op reaches on the simulated device, forward and backward."""
_MOST_CELLS = 6


class Kind(NamedTuple):
    effect: Callable[[random.Random], str]
    statuses: tuple[str, ...] = ("mismatch",)
    ops: tuple[str, ...] = tuple(_KERNELS)
    backward: bool = False


def _tile(effect: str) -> Callable[[random.Random], str]:
    return lambda generator: f"{effect}={generator.choice((4, 16, 64, 256))}"


KINDS = {
    "output left unwritten": Kind(_tile("unwritten")),
    "output not cleared": Kind(_tile("uncleared"), ops=("linear", "bmm", "conv2d", "conv3d")),
    "race": Kind(_tile("race")),
    "one wrong tile": Kind(_tile("spoil_tile")),
    "one wrong tile of a gradient": Kind(_tile("spoil_tile"), backward=True),
    "scaled at real sizes": Kind(lambda generator: f"scale={generator.choice((0.9, 1.05, 1.2))}"),
    "naive kernel": Kind(lambda generator: f"naive={generator.randint(100, 300)}", ("slow",), ("conv2d", "conv3d")),
}


@cache
def _context() -> Context:
    backend = Simulated()
    backend.device = backend.open(0)
    return Context(backend)


def outcomes(task: Task) -> list[Outcome]:
    """Runs a task on the simulated device in this process, without the steps that only gather facts."""
    return [step.run() for step in task.plan(_context()) if not step.advisory and step.prepare() is not None]


@cache
def _setting() -> Setting:
    # This may have been started by one of xdist's workers, under which `slow` is withheld.
    setting = msgspec.structs.replace(setting_for(_context().backend.describe()[0]), no_verdict="")
    (measured,) = outcomes(MeasureSpeed("float32", setting))
    return msgspec.structs.replace(setting, speed=msgspec.convert(measured.metrics, Speed))


def _task(layer: Layer, dtype: str, backward: bool) -> RunLayer:
    budget = budget_for(layer, backward, "standard", _setting())
    work, _ = sizing.fitted(sizing.Work(layer.shape, dtype, backward), budget)
    return RunLayer(sizing.rungs(work, budget), _setting())


def _trigger(shape: shapes.Shape, generator: random.Random) -> str:
    """Drawn from a layer as the model has it, whatever the suite shrinks it to."""
    largest = max(math.prod(operand.shape) for operand in shape.operands())
    # Beyond the ops suite's samples, and no more than one core can be asked to reach.
    triggers = [f"numel={min(int(2 ** generator.uniform(16, 19)), largest // 2)}"]
    for name in ("inputs", "outputs", "head", "width", "channels"):
        if size := getattr(shape, name, 0):
            triggers.append(f"size={size}")
    return generator.choice(triggers)


def _is_found(fault: str, trigger: str, kind: Kind, op: str, dtype: str) -> bool:
    """Runs a few of the cells that a whole run would: those of the op that can meet the trigger, cheapest first."""
    planned = (layer for layer in layers().values() if layer.shape.op == op and (layer.trained or not kind.backward))
    tasks = [_task(layer, dtype, kind.backward) for layer in planned]
    condition, _, value = trigger.partition("=")

    def can_meet(task: RunLayer) -> bool:
        forms = [operand.shape for operand in task.rungs[-1].shape.operands()]
        return any(int(value) in form if condition == "size" else math.prod(form) > int(value) for form in forms)

    tasks = sorted(filter(can_meet, tasks), key=lambda task: task.rungs[-1].bytes_moved + task.rungs[-1].flops / 30)
    open_device(fault, paths="rocm" if op == "scaled_dot_product_attention" else "")  # for its fused kernels
    try:
        return any(found.status in kind.statuses for task in tasks[:_MOST_CELLS] for found in outcomes(task))
    finally:
        open_device("", paths="")


def trials(generator: random.Random, per_kind: int) -> Iterator[tuple[str, str, bool]]:
    """Each is a kind, a fault, and whether it was found."""
    for name, kind in KINDS.items():
        candidates = [
            row for row in layers().values() if row.shape.op in kind.ops and (row.trained or not kind.backward)
        ]
        for layer in generator.choices(candidates, k=per_kind):
            op, dtype, trigger = layer.shape.op, generator.choice(DTYPES), _trigger(layer.shape, generator)
            fault = f"{kind.effect(generator)}@{_KERNELS[op][kind.backward]} if dtype={dtype} and {trigger}"
            # A busy machine withholds the verdict `slow`, and this counts what an idle one would find.
            with mock.patch.object(slowness, "why_disturbed", return_value=""):
                found = _is_found(fault, trigger, kind, op, dtype)
            yield name, fault, found
