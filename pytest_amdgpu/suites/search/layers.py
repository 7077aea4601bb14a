"""Generators of valid calls for the layers of models: convolutions, products, attention, norms, pooling and resizing.

A size has a `most` where a GPU's kernel walks it in one thread, or its library loops over it on the host.
"""

import math
from collections.abc import Sequence
from functools import partial

from pytest_amdgpu.numerics.call import Call, TensorSpec
from pytest_amdgpu.suites.search.building import CONVOLUTION_SETTINGS, PRODUCT_SETTINGS, Builder, Generator
from pytest_amdgpu.suites.search.choices import LONGEST, axis_names

_FILTERS = (3, 3, 3, 1, 1, 1, 2, 2, 4, 5, 7, 8, 11, 16)
_STRIDES = (1, 1, 1, 2, 2, 3, 4)
_DILATIONS = (1, 1, 1, 2, 2, 3)
_PADDINGS = (0, 0, 1, 1, 2, 3)
_LONGEST_SIDE = {1: 2**17, 2: 2**11, 3: 2**7}


def _sides(new: Builder, rank: int, least: Sequence[int] = (1, 1, 1), of: str = "the image") -> list[int]:
    most = _LONGEST_SIDE[rank]
    return [new.draw.size(name, 8, low, most) for name, low in zip(axis_names(of, rank), least, strict=False)]


def _planes(new: Builder) -> list[int]:
    return [new.draw.size("the batch", 2), new.draw.size("the number of channels", 4)]


def convolution(rank: int, transposed: bool, new: Builder) -> Call:
    """Draws a convolution, with its filter, stride, dilation, padding and groups."""
    draw, new.adds_in_its_dtype = new.draw, True
    window = draw.per_axis("the filter", rank, _FILTERS if rank < 3 else _FILTERS[:-3])
    stride, dilation = draw.per_axis("the stride", rank, _STRIDES), draw.per_axis("the dilation", rank, _DILATIONS)
    padding = draw.per_axis("the padding", rank, _PADDINGS)
    extra = draw.per_axis("the output padding", rank, (0, 1, 2), [s - 1 for s in stride]) if transposed else [0] * rank
    # How much longer the wide end of the convolution is than the strides between its outputs.
    overhang = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(window, dilation, padding, strict=True)]
    if transposed:
        sides = _sides(new, rank, [1 + max(0, -((o - 1) // s)) for o, s in zip(overhang, stride, strict=True)])
        out = [(n - 1) * s + o + e for n, s, o, e in zip(sides, stride, overhang, extra, strict=True)]
    else:
        sides = _sides(new, rank, [max(o, 1) for o in overhang])
        out = [(n - o) // s + 1 for n, s, o in zip(sides, stride, overhang, strict=True)]
    grouping = draw.pick("the convolution", "ungrouped", "ungrouped", "ungrouped", "grouped", "depthwise")
    groups = 1 if grouping == "ungrouped" else draw.size("the number of groups", 2, 2, 2048)
    each = "" if groups == 1 else " in a group"
    inputs = 1 if grouping == "depthwise" else draw.size(f"the number of input channels{each}", 4, most=2**13)
    outputs = draw.size(f"the number of output channels{each}", 4, most=2 if grouping == "depthwise" else 2**13)
    batch = draw.size("the batch", 2, most=2**12)
    image = new.data("the input", (batch, groups * inputs, *sides))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    weight, bias = new.weight("the weight", (*channels, *window)), new.optional("the bias", (groups * outputs,))
    unfolded = batch * groups * math.prod(window) * math.prod(sides if transposed else out)
    draw.flops = 2 * unfolded * inputs * outputs
    draw.elements += unfolded * (outputs if transposed else inputs) // 8  # the CPU's reference unfolds the image
    arguments = image, weight, bias, stride, padding, dilation, transposed, extra, groups
    return new.call("convolution", *arguments, result=(batch, groups * outputs, *out), libraries=CONVOLUTION_SETTINGS)


def product(op: str, new: Builder) -> Call:
    """Draws a matrix product for this op, with its batch and its sizes."""
    draw, new.adds_in_its_dtype = new.draw, True
    ranks = {"bmm": (1,), "baddbmm": (1,), "matmul": (1, 0, 2), "linear": (1, 0, 2)}.get(op, (0,))
    batch = [draw.size(name, 2) for name in ("the batch", "the inner batch")[: draw.pick("the batch's rank", *ranks)]]
    rows, inner = draw.size("the number of rows", 4), draw.size("the inner size", 4, most=2**22)
    columns = [] if op == "mv" else [draw.size("the number of columns", 4)]
    result = (*batch, rows, *columns)
    draw.flops = 2 * math.prod(result) * inner
    call = partial(new.call, op, result=result, libraries=PRODUCT_SETTINGS)
    left = new.data("the left operand", (*batch, rows, inner))
    if op == "linear":
        return call(left, new.weight("the weight", (*columns, inner)), new.optional("the bias", columns))
    is_shared = op == "matmul" and draw.pick("the right operand's batch", "the same", "broadcast") == "broadcast"
    right = new.weight("the right operand", (*([] if is_shared else batch), inner, *columns))
    if "add" not in op:
        return call(left, right)
    shapes = {"a row": columns, "of the result's shape": result, "a column": (rows, 1)}
    addend = new.weight("the addend", shapes[draw.pick("the addend's shape", *shapes)])
    return call(addend, left, right, beta=draw.pick("`beta`", 1, 1, 0, 2), alpha=draw.pick("`alpha`", 1, 1, -2))


def attention(new: Builder) -> Call:
    """Draws a scaled dot-product attention call, with its heads and lengths."""
    draw = new.draw
    batch, heads = draw.size("the batch", 2, most=2**12), draw.size("the number of key heads", 2, most=128)
    sharing = draw.pick("the number of query heads for each key head", 1, 1, 1, 1, 2, 4, 7)
    queries = keys = draw.size("the number of queries", 4, most=2**14)
    if draw.pick("the attention", "self-attention", "cross-attention") == "cross-attention":
        keys = draw.size("the number of keys", 6, most=2**16)
    width = value_width = draw.number(
        "the head size", (16, 64, 64, 128, 128, 8, 32, 40, 72, 80, 96, 160, 256, 512, 1, 17)
    )
    if draw.seldom("the values' head size", "the same", "larger") == "larger":
        value_width += 8
    scores = (batch, heads * sharing, queries, keys)
    query, key = new.data("the query", (*scores[:3], width)), new.data("the key", (batch, heads, keys, width))
    value = new.weight("the value", (batch, heads, keys, value_width))
    masking = draw.pick("the masking", "absent", "causal", "boolean", "additive")
    mask = None
    if masking in ("boolean", "additive"):
        shapes = {"full": scores, "one matrix": scores[2:], "one row": (batch, 1, 1, keys)}
        shapes["shared by the heads"] = (batch, 1, queries, keys)
        shape = shapes[draw.pick("the mask's shape", *shapes)]
        mask = new.tensor("the mask", shape, *(((0, 1), "bool") if masking == "boolean" else ((-8, 0), "")))
    options = {"enable_gqa": True} if sharing > 1 else {}
    scale = {"scale": 0.3} if draw.seldom("`scale`", "the default", "given") == "given" else {}
    draw.elements += math.prod(scores)
    draw.flops = 2 * math.prod(scores) * (width + value_width)
    arguments = query, key, value, mask, 0.0, masking == "causal"
    result = (*scores[:3], value_width)
    return new.call("scaled_dot_product_attention", *arguments, result=result, libraries=None, **options, **scale)


def channel_norm(op: str, new: Builder) -> Call:
    draw = new.draw
    rank = draw.pick("the image's rank", 2, 2, 1, 3, *([] if op == "instance_norm" else [0]))
    groups = draw.size("the number of groups", 2, most=2**12) if op == "group_norm" else 1
    channels = groups * draw.size("the number of channels" + " in a group" * (op == "group_norm"), 4, most=2**16)
    sides = _sides(new, rank, [*[1] * (rank - 1), 2 if op == "instance_norm" else 1]) if rank else []
    # PyTorch's own functions refuse to take the statistics of one value.
    batch = draw.size("the batch", 2, 1 if math.prod(sides) > 1 else 2, 2**20)
    image = new.data("the input", (batch, channels, *sides))
    dtype = new.target.dtype
    if "16" in dtype and op == "batch_norm":
        dtype = draw.pick("the parameters' dtype", dtype, "float32")
    weight = new.optional("the weight", (channels,), dtype)
    bias = weight and new.weight("the bias", (channels,), dtype=dtype)
    if op == "group_norm":
        return new.call(op, image, groups, weight, bias, 1e-5, result=image.shape)
    training = draw.flag("`training`", True)
    running: list[TensorSpec | None] = [None, None]
    if not training or draw.pick("the running statistics", "given", "None") == "given":
        running = [TensorSpec(dtype, (channels,), (1,), between=between) for between in ((-1, 1), (0.5, 2))]
    arguments = image, weight, bias, *running, training, 0.1, 1e-5, True
    return new.call(op, *arguments, result=image.shape, libraries=CONVOLUTION_SETTINGS)


def row_norm(op: str, new: Builder) -> Call:
    draw = new.draw
    leading = ("the number of rows", "the batch")[: draw.pick("the number of leading axes", 1, 2)]
    normalised = ("the width", "the second normalised size")[: draw.pick("the normalised rank", 1, 1, 1, 2)]
    rows, widths = [draw.size(name, 3) for name in leading], [draw.size(name, 8, most=2**16) for name in normalised]
    x = new.data("the input", (*rows, *widths))
    weight = new.optional("the weight", widths)
    bias = [new.optional("the bias", widths)] if op == "layer_norm" else []
    return new.call(op, x, widths, weight, *bias, 1e-5, result=x.shape)


def pooling(kind: str, rank: int, new: Builder) -> Call:
    """Draws a pooling call, with its window, stride and padding."""
    draw = new.draw
    window = draw.per_axis("the window", rank, (2, 2, 3, 3, 1, 4, 5, 7, 13)[: 9 if rank < 3 else 7])
    stride = draw.per_axis("the stride", rank, (2, 2, 1, 1, 3, 4))
    padding = draw.per_axis("the padding", rank, (0, 0, 1, 2), [k // 2 for k in window])
    # With padding too, a dilated window can lie wholly outside the image.
    is_dilated = kind == "max" and not any(padding)
    dilation = draw.per_axis("the dilation", rank, _DILATIONS) if is_dilated else [1] * rank
    sides = _sides(new, rank, [d * (k - 1) + 1 for k, d in zip(window, dilation, strict=True)])
    image = new.data("the input", (*_planes(new), *sides))
    draw.flops = 16 * math.prod(image.shape) * math.prod(window) // math.prod(stride)
    ceil_mode = draw.flag("`ceil_mode`")
    rest = (dilation, ceil_mode) if kind == "max" else (ceil_mode, draw.flag("`count_include_pad`", True))
    return new.call(f"{kind}_pool{rank}d", image, window, stride, padding, *rest)


def adaptive_pooling(kind: str, rank: int, new: Builder) -> Call:
    planes, out = _planes(new), new.draw.per_axis("the output", rank, (2, 1, 1, 1, 3, 6, 7, 14))
    image = new.data("the input", (*planes, *_sides(new, rank)))
    return new.call(f"adaptive_{kind}_pool{rank}d", image, out, result=(*planes, *out))


def resizing(mode: str, new: Builder) -> Call:
    """Draws an interpolation in this mode, to a size or by a factor."""
    draw = new.draw
    rank = {"linear": 1, "trilinear": 3, "bilinear": 2, "bicubic": 2}.get(mode) or draw.pick("the rank", 2, 2, 1, 3)
    planes, sides = _planes(new), _sides(new, rank)
    if draw.pick("the output", "given by a factor", "given by its size") == "given by its size":
        out = _sides(new, rank, of="the output")
        size_and_factors = [out, None]
    else:
        factor = float(draw.pick("the factor", "2", "2", "1", "3", "4", "1.5", *(["0.5"] * (min(sides) > 1))))
        out = [int(side * factor) for side in sides]
        size_and_factors = [None, [factor] * rank]  # type: ignore[list-item]
    op = f"{'_' * (mode == 'nearest-exact')}upsample_{mode.replace('-', '_')}{rank}d"
    corners = [] if "nearest" in mode else [draw.flag("`align_corners`")]
    if mode in ("bilinear", "bicubic") and draw.seldom("`antialias`", "False", "True") == "True":
        op = f"_{op}_aa"
    image, (size, factors) = new.data("the input", (*planes, *sides)), size_and_factors
    return new.call(f"{op}.vec", image, size, *corners, factors, result=(*planes, *out))


def padding(mode: str, new: Builder) -> Call:
    """Draws a call of `pad` in this mode, with widths that the mode allows."""
    draw = new.draw
    rank = draw.pick("the number of padded axes", 2, 2, 1, 3)
    planes, sides = _planes(new), _sides(new, rank)
    most = [side - 1 if mode == "reflect" else LONGEST for side in sides]
    ends = [draw.per_axis(f"the {end} padding", rank, (1, 1, 0, 2, 3, 8), most) for end in ("leading", "trailing")]
    amounts = [end[axis] for axis in reversed(range(rank)) for end in ends]
    out = [sum(parts) for parts in zip(sides, *ends, strict=True)]
    value = [float(draw.pick("`value`", 0, 1))] if mode == "constant" else []
    return new.call("pad", new.data("the input", (*planes, *sides)), amounts, mode, *value, result=(*planes, *out))


def _generators() -> dict[str, Generator]:
    functional: dict[str, Generator] = {"scaled_dot_product_attention": attention, "linear": partial(product, "linear")}
    for rank in (2, 1, 3):
        functional[f"conv{rank}d"] = partial(convolution, rank, False)
        functional[f"conv_transpose{rank}d"] = partial(convolution, rank, True)
        for kind in ("max", "avg"):
            functional[f"{kind}_pool{rank}d"] = partial(pooling, kind, rank)
            functional[f"adaptive_{kind}_pool{rank}d"] = partial(adaptive_pooling, kind, rank)
    functional |= {op: partial(channel_norm, op) for op in ("batch_norm", "group_norm", "instance_norm")}
    functional |= {op: partial(row_norm, op) for op in ("layer_norm", "rms_norm")}
    for mode in ("nearest", "bilinear", "bicubic", "nearest-exact", "linear", "trilinear"):
        functional[f"interpolate.{mode}"] = partial(resizing, mode)
    functional |= {f"pad.{mode}": partial(padding, mode) for mode in ("constant", "reflect", "replicate")}
    products = {op: partial(product, op) for op in ("mm", "addmm", "bmm", "baddbmm", "matmul", "mv")}
    return {**products, **{f"nn.functional.{name}": generator for name, generator in functional.items()}}


GENERATORS = _generators()
"""By the names that the ops suite uses."""
