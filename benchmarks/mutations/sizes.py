"""Faults like those reported of today's models: in attention, grids, training and narrow formats."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import in_process
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import FAILING
from pytest_amdgpu.suites.ops.cell import OpCell

_F = "nn.functional."
_ATTENTION = f"{_F}scaled_dot_product_attention"
_HALVES = ("float16", "bfloat16")
_IMAGES = ("batch", "channels", "planes")
# An op, its kernel, and what a GPU may map onto a grid. This must not depend on what the suite's cases are.
_GRIDS = [
    (f"{_F}conv2d", "convolution", ("batch", "groups")),
    (f"{_F}conv3d", "convolution", ("batch",)),
    (f"{_F}avg_pool2d", "avg_pool2d", _IMAGES),
    (f"{_F}avg_pool3d", "avg_pool3d", _IMAGES),
    (f"{_F}max_pool2d", "max_pool2d_with_indices", _IMAGES),
    (f"{_F}max_pool3d", "max_pool3d_with_indices", _IMAGES),
    (f"{_F}adaptive_avg_pool2d", "_adaptive_avg_pool2d", _IMAGES),
    (f"{_F}interpolate.bilinear", "upsample_bilinear2d", _IMAGES),
    (f"{_F}interpolate.nearest", "upsample_nearest2d", _IMAGES),
    (f"{_F}pad.reflect", "reflection_pad2d", _IMAGES),
    (f"{_F}pad.replicate", "replication_pad1d", _IMAGES),
    (f"{_F}grid_sample", "grid_sampler_2d", _IMAGES),
    (f"{_F}batch_norm", "native_batch_norm", _IMAGES),
    (f"{_F}group_norm", "native_group_norm", _IMAGES),
    (f"{_F}layer_norm", "native_layer_norm", ("rows",)),
    (f"{_F}nll_loss", "nll_loss_forward", ("rows",)),
    (_ATTENTION, "_scaled_dot_product_*", _IMAGES),
    *((name, f"_{name}", ("rows",)) for name in ("softmax", "log_softmax")),
    *((name, name, ("rows",)) for name in ("sum", "amax", "cumsum", "sort", "topk", "gather", "index_select", "mm")),
    *((name, name, ("matrices",)) for name in ("bmm", "baddbmm", "tril", "flip", "cat")),
    ("linalg.inv", "linalg_inv_ex", ("matrices",)),
    ("linalg.solve", "_linalg_solve_ex", ("matrices",)),
    ("linalg.cholesky", "linalg_cholesky_ex", ("matrices",)),
    ("linalg.det", "_linalg_det", ("matrices",)),
]
_NARROW = [
    ("_scaled_mm", "_scaled_mm"),
    (f"{_F}scaled_mm", "_scaled_mm*"),
    ("_grouped_mm", "_grouped_mm"),
    ("_int_mm", "_int_mm"),
    ("_weight_int8pack_mm", "_weight_int8pack_mm"),
    ("_weight_int4pack_mm", "_weight_int4pack_mm"),
]


@dataclass(frozen=True)
class Planted:
    fault: str
    op: str
    dtype: str
    backward: bool = False
    paths: str = ""

    def is_found(self) -> bool:
        open_device(self.fault, paths=self.paths)
        try:
            outcomes = in_process.outcomes(OpCell(self.op, self.dtype, self.backward))
            return any(outcome.status in FAILING for outcome in outcomes)
        finally:
            open_device("", paths="")


def _in_attention(condition: Callable[[random.Random], str], *kernels: str) -> Callable[[random.Random], Planted]:
    def draw(generator: random.Random) -> Planted:
        kernel, backward = generator.choice(kernels), generator.random() < 0.3
        fault = f"spoil_last@_scaled_dot_product_{kernel}_attention{'_backward' if backward else ''}"
        dtype = generator.choice(_HALVES)
        return Planted(f"{fault} if {condition(generator)}", f"{_ATTENTION}.{kernel}", dtype, backward, "rocm")

    return draw


def _in_a_grid(*limits: int) -> Callable[[random.Random], Planted]:
    def draw(generator: random.Random) -> Planted:
        op, kernel, sizes = generator.choice(_GRIDS)
        dtype = generator.choice([name for name in catalogue()[op].forward if "float" in name])
        fault = f"spoil_last@{kernel} if {generator.choice(sizes)}={generator.choice(limits)}"
        if op == _ATTENTION:  # which has a kernel of its own only on a GPU's paths, and none in float64
            return Planted(fault, op, generator.choice(_HALVES), paths="rocm")
        return Planted(fault, op, dtype)

    return draw


def _in_a_gradients_grid(generator: random.Random) -> Planted:
    op, kernel, sizes = generator.choice([row for row in _GRIDS[:15] if "groups" not in row[2]])
    return Planted(f"spoil_last@{kernel}_backward if {generator.choice(sizes)}=65535", op, "float32", backward=True)


def _with_float32_parameters(generator: random.Random) -> Planted:
    backward = generator.random() < 0.5
    fault = f"scale=1.1@miopen_batch_norm{'_backward' if backward else ''} if mixed"
    when = generator.choice(["", " and channels_last", " and rank=4", " and length=32"])
    return Planted(fault + when, f"{_F}batch_norm", generator.choice(_HALVES), backward, "rocm")


def _with_ignored_targets(generator: random.Random) -> Planted:
    backward, op = generator.random() < 0.5, generator.choice(["cross_entropy", "nll_loss"])
    kernel = f"nll_loss{generator.choice(['', '2d'])}_{'backward' if backward else 'forward'}"
    return Planted(f"scale=1.1@{kernel} if ignored", _F + op, generator.choice(["float32", *_HALVES]), backward)


def _in_a_narrow_format(generator: random.Random) -> Planted:
    op, kernel = generator.choice(_NARROW)
    fault = f"{generator.choice(['scale=1.1', 'spoil_last', 'raise'])}@{kernel}"
    when = generator.choice(["", " if length=128", " if size=1"]) if op != "_int_mm" else ""
    return Planted(fault + when, op, generator.choice(catalogue()[op].forward))


_HEADS = (40, 64, 72, 80, 96, 128, 160, 256, 384, 512)
KINDS = {
    "a head size": _in_attention(lambda generator: f"head={generator.choice(_HEADS)}", "flash", "efficient"),
    "grouped queries": _in_attention(lambda _: "grouped", "flash"),
    "a form of attention": _in_attention(
        lambda generator: generator.choice(["decoding", "unequal"]), "flash", "efficient"
    ),
    "fully masked rows": _in_attention(lambda _: "masked_row", "efficient"),
    "a grid at 2^16": _in_a_grid(2**16 - 1, 2**16),
    "a grid at 2^20": _in_a_grid(2**20),
    "a gradient's grid": _in_a_gradients_grid,
    "float32 parameters": _with_float32_parameters,
    "ignored targets": _with_ignored_targets,
    "a narrow format": _in_a_narrow_format,
}


def trials(generator: random.Random, per_kind: int) -> Iterator[tuple[str, str, bool]]:
    for kind, draw in KINDS.items():
        for planted in (draw(generator) for _ in range(per_kind)):
            yield kind, f"{planted.fault}, in {planted.op}/{planted.dtype}", planted.is_found()
