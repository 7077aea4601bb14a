"""Generators of valid calls for the ops that work along an axis: reductions, scans, sorting and indexing."""

import math
from functools import partial

from pytest_amdgpu.numerics.call import Call, TensorSpec
from pytest_amdgpu.suites.search.building import Builder, Generator
from pytest_amdgpu.suites.search.choices import LONGEST

_LONGEST_IN_ONE_THREAD = 2**17
"""A GPU may walk a scanned axis in one thread, and adds to one address in turn."""


def _shape(new: Builder, most: int = LONGEST, least: int = 1) -> tuple[list[int], int]:
    """A shape, and the axis to work along. Kernels differ by whether there are axes before and after that one."""
    draw = new.draw
    before = ("the size before `dim`", "the outermost size")[: draw.pick("the number of axes before `dim`", 1, 1, 0, 2)]
    after = ("the size after `dim`", "the innermost size")[: draw.pick("the number of axes after `dim`", 0, 0, 1, 2)]
    length = draw.size("the length along `dim`", 6, least, most)
    shape = [*(draw.size(name, 3) for name in reversed(before)), length, *(draw.size(name, 4) for name in after)]
    return shape, len(before)


def _with(shape: list[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


def reduction(op: str, new: Builder) -> Call:
    """Over any set of axes."""
    shape, dim = _shape(new, least=2 if op.startswith(("var", "std")) else 1)
    subsets = {"`dim`": {dim}, "`dim` and the first": {0, dim}, "every axis": set(range(len(shape)))}
    subsets["`dim` and those after it"] = set(range(dim, len(shape)))
    x, dims = new.data("the input", shape), sorted(subsets[new.draw.pick("what is reduced", "`dim`", *subsets)])
    if op.startswith("count_nonzero"):
        return new.call(op, x, dims)
    keepdim = new.draw.flag("`keepdim`")
    if op.endswith("correction"):
        return new.call(op, x, dims, correction=new.draw.pick("`correction`", 1, 0), keepdim=keepdim)
    order = [float(new.draw.pick("`ord`", "2", "2", "1", "inf"))] if "norm" in op else []
    return new.call(op, x, *order, dims, keepdim)


def selection(op: str, new: Builder) -> Call:
    """Over one axis."""
    shape, dim = _shape(new, 2**22)
    k = [new.draw.size("`k`", 2, most=shape[dim])] if op == "kthvalue" else []
    return new.call(op, new.data("the input", shape), *k, dim, new.draw.flag("`keepdim`"))


def scan(op: str, new: Builder) -> Call:
    """An op that keeps the shape, as softmax does too."""
    shape, dim = _shape(new, _LONGEST_IN_ONE_THREAD)
    new.adds_in_its_dtype = op == "cumsum"
    return new.call(op, new.data("the input", shape), dim, result=shape)


def sorting(op: str, new: Builder) -> Call:
    shape, dim = _shape(new, 2**22)
    new.draw.elements += 3 * math.prod(shape)  # the CPU sorts slowly
    x, flag = new.data("the input", shape), new.draw.flag
    if op == "topk":
        k = new.draw.size("`k`", 2, most=shape[dim])
        return new.call(op, x, k, dim, flag("`largest`", True), flag("`sorted`", True))
    return new.call(op, x, stable=flag("`stable`"), dim=dim, descending=flag("`descending`"))


def by_index(op: str, new: Builder) -> Call:
    """Writes only add or take a maximum, so repeated indices leave one right answer."""
    shape, dim = _shape(new)
    count = new.draw.size("the number of indices", 5, most=_LONGEST_IN_ONE_THREAD)
    new.adds_in_its_dtype = op in ("scatter_add", "index_add", "index_put")
    x, picked = new.data("the input", shape), _with(shape, dim, count)
    if op.startswith(("gather", "scatter")):
        index = new.indices("the index", picked, shape[dim])
    else:
        index = new.indices("the index", (count,), shape[dim], ("int64", "int32"))
    place: tuple[object, ...] = ([*[None] * dim, index],) if op in ("index.Tensor", "index_put") else (dim, index)
    if op in ("gather", "index_select", "index.Tensor"):
        return new.call(op, x, *place, result=picked)
    rest = [True] if op == "index_put" else ["amax"] if op == "scatter_reduce.two" else []
    return new.call(op, x, *place, new.data("the source", picked), *rest, result=shape)


def embedding(new: Builder) -> Call:
    draw = new.draw
    rows, width = draw.size("the number of embeddings", 7), draw.size("the width", 4)
    tokens = (draw.size("the batch", 2, most=2**7), draw.size("the number of tokens", 3, most=2**12))
    table, index = new.data("the weight", (rows, width)), new.indices("the index", tokens, rows, ("int64", "int32"))
    return new.call("embedding", table, index, draw.pick("`padding_idx`", -1, 0), result=(*tokens, width))


def masked(op: str, new: Builder) -> Call:
    shape, dim = _shape(new)
    x = new.data("the input", shape)
    if op == "nonzero":
        return new.call(op, x)
    is_broadcast = new.draw.pick("the mask's shape", "full", "broadcast") == "broadcast"
    mask = new.mask("the mask", _with(shape, dim, 1) if is_broadcast else shape)
    if op == "masked_select":
        return new.call(op, x, mask)
    if op == "where.self":
        return new.call(op, mask, x, new.data("the other input", shape), result=shape)
    return new.call(op, x, mask, 1, result=shape)


def joining(new: Builder) -> Call:
    shape, dim = _shape(new)
    other = _with(shape, dim, new.draw.size("the other inputs' length", 2))
    parts: list[TensorSpec] = [new.data("the first input", shape), new.data("the second input", other)]
    # GPUs copy 64 or 128 inputs in one launch.
    more = new.draw.number("the number of inputs", (2, 2, 2, 2, 3, 5, 65, 129), least=2) - 2
    new.draw.elements += more * math.prod(other)
    return new.call("cat", [*parts, *[parts[1]] * more], dim)


def cross_entropy(new: Builder) -> Call:
    draw = new.draw
    batch, classes = draw.size("the batch", 3, most=2**17), draw.size("the number of classes", 5, most=2**18)
    sides = [
        draw.size(name, 4, most=2**10) for name in ("the width", "the height")[: draw.pick("the rank", 0, 0, 1, 2)]
    ]
    logits, target = (
        new.data("the input", (batch, classes, *sides)),
        new.indices("the target", (batch, *sides), classes),
    )
    is_weighted = draw.seldom("the class weights", "None", "given") == "given"
    weights = new.tensor("the weight", (classes,), (0.5, 2)) if is_weighted else None
    reduction = ("none", "mean", "sum").index(draw.pick("`reduction`", "mean", "none", "sum"))
    ignored, smoothing = draw.pick("`ignore_index`", -100, 0), float(draw.seldom("`label_smoothing`", "0", "0.1"))
    return new.call("cross_entropy_loss", logits, target, weights, reduction, ignored, smoothing)


_OPS = {
    reduction: {
        "sum": "sum.dim_IntList",
        "mean": "mean.dim",
        "amax": "amax",
        "amin": "amin",
        "var": "var.correction",
        "std": "std.correction",
        "logsumexp": "logsumexp",
        "linalg.vector_norm": "linalg_vector_norm",
        "count_nonzero": "count_nonzero.dim_IntList",
    },
    selection: {
        "argmax": "argmax",
        "argmin": "argmin",
        "max.reduction_with_dim": "max.dim",
        "any": "any.dim",
        "all": "all.dim",
        "median": "median.dim",
        "kthvalue": "kthvalue",
    },
    scan: {"softmax": "softmax.int", "log_softmax": "log_softmax.int", "cumsum": "cumsum", "cummax": "cummax"},
    sorting: {"sort": "sort.stable", "argsort": "argsort.stable", "topk": "topk"},
    by_index: {
        "__getitem__": "index.Tensor",
        "index_select": "index_select",
        "gather": "gather",
        "scatter_add": "scatter_add",
        "scatter_reduce.amax": "scatter_reduce.two",
        "index_add": "index_add",
        "index_put": "index_put",
    },
    masked: {
        "masked_fill": "masked_fill.Scalar",
        "where": "where.self",
        "masked_select": "masked_select",
        "nonzero": "nonzero",
    },
}
GENERATORS: dict[str, Generator] = {
    **{name: partial(generator, op) for generator, ops in _OPS.items() for name, op in ops.items()},
    "nn.functional.embedding": embedding,
    "nn.functional.cross_entropy": cross_entropy,
    "cat": joining,
}
"""By the names that the ops suite uses."""
