"""The thinnest calls of the ops that models batch, at any count of images, channels, matrices or rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.samples import Maker, uniform_operand

Build = Callable[[Maker, int], Case]
Calls = Iterator[tuple[str, Build, bool]]
"""What is counted, how to make the call, and whether the CPU is quick enough to take it beyond 2^20."""
OfImages = Callable[[Maker, int, int], Case]
"""Takes the batch and the channels."""


def _by_batch_and_channels(call: OfImages, far: bool = True) -> Calls:
    yield "images", lambda new, count: call(new, count, 1), far
    yield "channels", lambda new, count: call(new, 1, count), far
    yield "planes", lambda new, count: call(new, 257, -(-count // 257)), False


def _rank(name: str) -> int:
    return next((rank for rank in (1, 2, 3) if f"{rank}d" in name), 2)


def _row_of(length: int, rank: int) -> tuple[int, ...]:
    return (*[1] * (rank - 1), length)


def _convolution(name: str, backward: bool) -> Calls:
    image, window = _row_of(3 - ("transpose" in name), _rank(name)), _row_of(2, _rank(name))

    def images(new: Maker, count: int) -> Case:
        return new.case(new((count, 1, *image), 0, 1), new((1, 1, *window)))

    def grouped(new: Maker, count: int) -> Case:
        return new.case(new((1, count, *image)), new((count, 1, *window)), groups=count)

    # The CPU loops over images, and yet more slowly over groups. GPUs run one dimension as two.
    yield "images", images, False
    if not backward and "conv2d" in name:
        yield "groups", grouped, False


def _pooling(name: str, backward: bool) -> Calls:
    def call(new: Maker, batch: int, channels: int) -> Case:
        image, two = new((batch, channels, *_row_of(3, _rank(name)))), _row_of(2, _rank(name))
        return new.case(image, two) if "adaptive" in name else new.case(image, two, 1)

    return _by_batch_and_channels(call, far=not backward and "1d" not in name)


def _resampling(name: str, backward: bool) -> Calls:
    mode = name.rpartition(".")[2]
    for rank in {"linear": (1,), "trilinear": (3,), "nearest": (1, 2, 3)}.get(mode, (2,)):
        yield from _by_batch_and_channels(partial(_resized, mode, rank), far=rank == 2 and not backward)


def _resized(mode: str, rank: int, new: Maker, batch: int, channels: int) -> Case:
    return new.case(new((batch, channels, *_row_of(2, rank))), _row_of(3, rank), mode=mode)


def _padding(name: str, backward: bool) -> Calls:
    for rank in (1, 2, 3):
        yield from _by_batch_and_channels(partial(_padded, name.rpartition(".")[2], rank), rank == 2 and not backward)


def _padded(mode: str, rank: int, new: Maker, batch: int, channels: int) -> Case:
    return new.case(new((batch, channels, *_row_of(2, rank))), (1, *[0] * (2 * rank - 1)), mode)


def _grid_sample(name: str, backward: bool) -> Calls:
    def call(new: Maker, batch: int, channels: int) -> Case:
        return new.case(new((batch, channels, 1, 2)), new((batch, 1, 1, 2), -0.4, 0.4), align_corners=True)

    return _by_batch_and_channels(call, far=False)


def _channel_norm(name: str, backward: bool) -> Calls:
    def call(new: Maker, batch: int, channels: int) -> Case:
        image, affine = _spread(new, (batch, channels, 1, 3)), (new((channels,)), new((channels,)))
        if "group" in name:
            return new.case(image, channels, *affine)
        if "instance" in name:  # its running statistics add up one nearly equal term for each image, in any order
            return new.case(image, None, None, *affine, True)
        return new.case(image, new((channels,), grad=False), new((channels,), 0.5, 2, grad=False), *affine, True)

    return _by_batch_and_channels(call, far=not backward)


def _row_norm(name: str, backward: bool) -> Calls:
    def rows(new: Maker, count: int) -> Case:
        return new.case(_spread(new, (count, 3)), (3,), new((3,)), *([new((3,))] if "layer" in name else []), 1e-5)

    yield "rows", rows, True


def _spread(new: Maker, shape: tuple[int, ...]) -> Operand:
    """Among a million short rows, some would have next to no variance."""
    return _plus(new(shape, -0.5, 0.5), "torch.tensor([-2, 0, 2])", torch.tensor([-2, 0, 2]))


def _plus(operand: Operand, source: str, addend: torch.Tensor) -> Operand:
    return operand.holding(operand.value + addend, f"({operand.recipe} + {source})")


def _products(name: str, backward: bool) -> Calls:
    def matrices(new: Maker, count: int) -> Case:
        added = [new((count, 1, 1))] if "baddbmm" in name else []
        return new.case(*added, new((count, 1, 2), 0, 2), new((count, 2, 1), 0, 2))

    def rows(new: Maker, count: int) -> Case:
        return new.case(*([new((2,))] if "add" in name else []), new((count, 2)), new((2, 2)))

    if "bmm" in name or "matmul" in name:
        yield "matrices", matrices, True
    if "bmm" not in name:
        yield "rows", rows, True


def _linear_algebra(name: str, backward: bool) -> Calls:
    def matrices(new: Maker, count: int) -> Case:
        size = 3 if count < 2**17 else 2
        noise = new((count, size, size), -0.25, 0.25)
        # Symmetric, with eigenvalues that are positive and well apart.
        symmetric = noise.holding(noise.value + noise.value.mT, f"(lambda x: x + x.mT)({noise.recipe})")
        matrix = _plus(
            symmetric, f"torch.diag(torch.arange(1, {size + 1}) * 3)", torch.diag(torch.arange(1, size + 1) * 3)
        )
        if "cholesky_solve" in name:
            return new.case(new((count, size, 1)), matrix)
        upper = {"upper": True} if "triangular" in name else {}
        return new.case(matrix, *([new((count, size, 1))] if "solve" in name else []), **upper)

    yield "matrices", matrices, not backward and not any(part in name for part in ("vals", "_ex", "lu_", "slog"))


def _attention(name: str, backward: bool) -> Calls:
    def call(new: Maker, batch: int, heads: int) -> Case:
        keys = 2 if batch * heads < 2**17 else 1
        return new.case(*(new((batch, heads, length, 8), -1, 1) for length in (1, keys, keys)), **traits.forcing(name))

    yield "sequences", lambda new, count: call(new, count, 1), not backward and "math" not in name
    yield "heads", lambda new, count: call(new, 1, count), False
    yield "heads in all", lambda new, count: call(new, 257, -(-count // 257)), False


def _indices(shape: tuple[int, ...], below: int) -> Operand:
    return uniform_operand(shape, 0, below - 1, torch.int64, 0)


def _by_index(name: str, backward: bool) -> Calls:
    def rows(new: Maker, count: int) -> Case:
        if "embedding" in name:  # about as many rows as tokens, so that few additions meet in one
            return new.case(new((count, 2)), _indices((count, 1), count), *([None] if "bag" in name else []))
        if "index_select" in name:
            return new.case(new((count, 2)), 0, _indices((count,), count))
        if "gather" in name:
            return new.case(new((count, 2)), 1, _indices((count, 1), 2))
        if "scatter" in name:
            return new.case(new((count, 2)), 1, _indices((count, 1), 2), new((count, 1)))
        # The gradient of a mean over so many rows would be lost in float16's denormals.
        return new.case(new((count, 2)), _indices((count,), 2), reduction="none")

    yield "rows", rows, not backward


def _moving(name: str, backward: bool) -> Calls:
    def matrices(new: Maker, count: int) -> Case:
        if name in ("cat", "stack"):
            return new.case([new((count, 1, 1)), new((count, 1, 1))], 1)
        arguments: dict[str, list[object]] = {"flip": [(1,)], "roll": [1, 0], "topk": [1, 1]}
        return new.case(new((count, 2, 1)), *arguments.get(name, []))

    yield "matrices", matrices, not backward


def _recurrent(name: str, backward: bool) -> Calls:
    kind = name.removeprefix("nn.")

    def sequences(new: Maker, count: int) -> Case:
        weights = [
            new(tuple(weight.shape), -0.5, 0.5) for weight in getattr(torch.nn, kind)(1, 1, device="meta").parameters()
        ]
        return new.case(new((count, 1) if "Cell" in kind else (1, count, 1), 0, 1), weights, kind)

    yield "sequences", sequences, False


_CALLS: dict[str, Callable[[str, bool], Calls]] = {
    r"conv(_transpose)?\dd": _convolution,
    r"(adaptive_)?(avg|max)_pool\dd": _pooling,
    r"interpolate\.(nearest|nearest-exact|linear|bilinear|bicubic|trilinear)": _resampling,
    r"pad\.(constant|reflect|replicate)": _padding,
    r"grid_sample": _grid_sample,
    r"batch_norm|instance_norm|group_norm": _channel_norm,
    r"layer_norm|rms_norm": _row_norm,
    r"b?mm|baddbmm|matmul|addmm|linear": _products,
    # Those for which GPUs have batched kernels. A loop over 65,537 matrices would look like a hang.
    # Under ROCm, eigvalsh is such a loop in many releases.
    r"linalg\.((inv|solve|cholesky|lu_factor)(_ex)?|det|slogdet|solve_triangular|svdvals)|cholesky_solve": (
        _linear_algebra
    ),
    r"scaled_dot_product_attention": _attention,
    r"embedding|index_select|gather|scatter_add|cross_entropy|nll_loss": _by_index,
    r"cat|stack|flip|roll|topk|tri[lu]": _moving,
    r"nn\.(LSTM|GRU|RNN)\w*": _recurrent,
}
_IN_ANY_DTYPE = (_moving, _by_index, _padding)
_OTHER_SUBJECT = traits.named(r"\w+\.(decomposed|singular|without_cudnn)")


def for_op(name: str, new: Maker) -> Calls:
    """Yields the calls of this op that can be grown along one count, if any are written for it."""
    for pattern, calls in _CALLS.items():
        is_subject = traits.named(pattern)(name) and not _OTHER_SUBJECT(name.rpartition("linalg.")[2])
        if is_subject and (new.dtype.is_floating_point or calls in _IN_ANY_DTYPE):
            yield from calls(name, new.backward)
