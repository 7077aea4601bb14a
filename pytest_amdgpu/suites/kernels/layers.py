"""The layers of real models: those calls of the corpus that are marked for this suite, as shapes that can shrink."""

import math
from functools import cache
from typing import Any, Literal

import msgspec

from pytest_amdgpu.numerics.call import Call, Items, Scalar, TensorSpec
from pytest_amdgpu.suites.calls.corpus import corpus
from pytest_amdgpu.suites.kernels import shapes
from pytest_amdgpu.suites.kernels.shapes import AnyShape

DTYPES = ("float32", "float16", "bfloat16")
_ROW_WISE: dict[str, Literal["layer_norm", "rms_norm", "softmax", "gelu", "silu"]] = {
    "native_layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
    "_softmax": "softmax",
    "gelu": "gelu",
    "silu": "silu",
}


class Layer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a cell runs. The corpus's `LayerMark` explains the flags."""

    shape: AnyShape
    trained: bool = False
    quick: bool = False
    reported: bool = False
    models: tuple[str, ...] = ()


@cache
def layers() -> dict[str, Layer]:
    """Returns the suite's layers by their cells' names: `op.model.layer`."""
    marked = sorted(((entry.layer, entry) for entry in corpus() if entry.layer), key=lambda pair: pair[0].position)
    return {
        f"{shape.op}.{mark.name}": Layer(shape, mark.trained, mark.quick, mark.reported, entry.models)
        for mark, entry in marked
        if (shape := shape_of(entry.call))
    }


def shape_of(call: Call) -> AnyShape | None:
    """The layer with this call's sizes, if its op is of a kind that the suite has a reference for."""
    op, options, specs = call.path[1], dict(call.kwargs), call.specs
    args: list[Any] = [list(value.items) if isinstance(value, Items) else value for value in call.args]
    if call.backward or not specs:
        return None
    x = specs[0].shape
    match op:
        case "mm" | "addmm":
            return shapes.Linear(*specs[-2].shape, specs[-1].shape[1], op == "addmm")  # type: ignore[call-arg,arg-type]
        case "bmm":
            return shapes.Batched(x[0], x[1], x[2], specs[1].shape[2])
        case "scaled_dot_product_attention" if len(x) == 4:
            _, heads, keys, _ = specs[1].shape
            is_causal = Scalar("True") in args[5:6]
            return shapes.Attention(x[0], heads, x[2], x[3], 0 if keys == x[2] else keys, x[1] // heads, is_causal)
        case "convolution":
            return _convolution(specs[0], specs[1], stride=args[3][0], padding=args[4][0], groups=args[8])
        case "native_group_norm":
            return shapes.GroupNorm(x[0], x[1], x[2:], args[6])
        case "upsample_nearest2d" | "upsample_nearest3d" | "upsample_bilinear2d":
            return shapes.Upsampling(x[0], x[1], x[2:], "nearest" if "nearest" in op else "bilinear")
        case "embedding":
            return shapes.Embedding(math.prod(specs[1].shape), x[0], x[1])
    if op not in _ROW_WISE or not x:
        return None
    is_approximate = options.get("approximate") == "tanh"
    return shapes.RowWise("gelu_tanh" if is_approximate else _ROW_WISE[op], math.prod(x[:-1]), x[-1])


def _convolution(x: TensorSpec, weight: TensorSpec, stride: int, padding: int, groups: int) -> shapes.Convolution:
    outputs = weight.shape[0] if groups == 1 else 0
    batch, inputs, *space = x.shape
    return shapes.Convolution(
        batch, inputs, tuple(space), weight.shape[2], outputs, stride, padding, not x.is_contiguous
    )
