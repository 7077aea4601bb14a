"""The sizes that models use, at which libraries pick other kernels than for OpInfo's small samples."""

from collections.abc import Callable, Iterator

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.suites.ops.samples import Maker, uniform_operand

Recipe = Callable[[Maker, str], Iterator[Case]]


def _convolution(new: Maker, name: str) -> Iterator[Case]:
    rank = int(name[-2])
    extent = {1: 512, 2: 64, 3: 12}[rank]
    # Channels in and out, kernel, stride, groups, and the share of the extent: a stem, 3x3, 1x1 and depthwise.
    for channels_in, channels_out, kernel, stride, groups, shrink in (
        (16, 32, 3, 1, 1, 1),
        (3, 16, 7, 2, 1, 1),
        (64, 128, 1, 1, 1, 4),
        (32, 32, 3, 2, 32, 2),
    ):
        pair = (channels_in, channels_out // groups) if "transpose" in name else (channels_out, channels_in // groups)
        image = new((2 if shrink > 1 else 1, channels_in, *[extent // shrink] * rank))
        weight = new((*pair, *[kernel] * rank), -0.25, 0.25)
        yield new.case(image, weight, new((channels_out,)), stride=stride, padding=kernel // 2, groups=groups)


def _product(new: Maker, name: str) -> Iterator[Case]:
    for rows, inner, columns in ((128, 256, 192), (197, 96, 130), (1, 768, 257)):
        batch = (3,) if "bmm" in name else ()
        left, right = new((*batch, rows, inner)), new((*batch, inner, columns), -0.5, 0.5)
        if "linear" in name:
            yield new.case(left, new((columns, inner), -0.5, 0.5), new((columns,)))
        else:
            yield new.case(*([new((columns,))] if "add" in name else []), left, right)


def _many_products(new: Maker, name: str) -> Iterator[Case]:
    if not new.backward:  # more than one dimension of a launch grid holds
        yield new.case(new((2**16 + 1, 1, 2)), new((2**16 + 1, 2, 1)))


def _row_norm(new: Maker, name: str) -> Iterator[Case]:
    for rows, width in ((197, 384), (2100, 32), (520, 65), (3, 4100)):
        bias = [new((width,))] if "layer" in name else []
        yield new.case(new((rows, width)), (width,), new((width,)), *bias, 1e-5)


def _channel_norm(new: Maker, name: str) -> Iterator[Case]:
    for shape in ((8, 32, 14, 14), (2, 8, 65, 33)):
        channels = (shape[1],)
        affine = new(channels), new(channels)
        if "group" in name:
            yield new.case(new(shape), 4, *affine)
        for training in () if "group" in name else (True, False):
            running = new(channels, grad=False), new(channels, 0.5, 2, grad=False)
            yield new.case(new(shape), *running, *affine, training)


def _attention(new: Maker, name: str) -> Iterator[Case]:
    for batch, heads, queries, keys, width in ((1, 4, 62, 62, 128), (2, 2, 130, 77, 64)):
        operands = [new((batch, heads, length, width), -1, 1) for length in (queries, keys, keys)]
        yield new.case(*operands, is_causal=queries == keys)
        yield from (new.case(*operands, mask) for mask in new.masks(batch, heads, queries, keys))
    for length in (1, 32, 33, 64, 65, 1025):
        yield new.case(*(new((1, 2, n, 8), -1, 1) for n in (min(length, 70), length, length)), is_causal=length < 70)
    yield new.case(*(new((1, 1, n, 2), -1, 1) for n in (2**16 + 1, 2, 2)))
    for keys in (2**16 + 1, 2**19 + 3) if new.dtype == torch.float32 else (2**16 + 1,):  # decoding with a long cache
        yield new.case(*(new((1, 1, length, 2), -1, 1) for length in (1, keys, keys)))


def _classification(new: Maker, name: str) -> Iterator[Case]:
    for rows, classes in ((64, 1000), (2, 50_257)):
        yield new.case(new((rows, classes), -8, 8), uniform_operand((rows,), 0, classes - 1, torch.int64, 0))


def _embedding(new: Maker, name: str) -> Iterator[Case]:
    for tokens, vocabulary in ((4096, 300), (16, 70_000)):
        yield new.case(new((vocabulary, 8)), uniform_operand((2, tokens), 0, vocabulary - 1, torch.int64, 0))


def _accumulation(new: Maker, name: str) -> Iterator[Case]:
    """Many additions to a few places, and a long sum of positive numbers: both stall in a narrow accumulator."""
    count = 100_003
    if "add" in name and new.dtype in (torch.float32, torch.float64):  # in half precision, GPUs' atomics do stall
        index = uniform_operand((count,), 0, 0, torch.int64, 0)
        yield new.case(new((3,)), 0, index, new((count,), 0, 0.5))
    elif "add" not in name:
        yield new.case(*(new((count,), 0.25, 0.75) for _ in range(2 if "dot" in name else 1)))


def _square_matrix(new: Maker, name: str) -> Iterator[Case]:
    for size in (33, 70):
        noise = new((size, size), -1, 1).value
        matrix = Operand(
            (noise + noise.mT) / 16 + torch.diag(torch.linspace(1, 2, size)).to(new.dtype), (), new.backward
        )
        yield new.case(matrix, *([new((size, 3))] if "solve" in name else []))


_RECIPES: dict[str, Recipe] = {
    r"conv(_transpose)?\dd": _convolution,
    r"b?mm|matmul|addmm|baddbmm|linear": _product,
    r"bmm": _many_products,
    r"(native_)?layer_norm|rms_norm": _row_norm,
    r"batch_norm|instance_norm|group_norm": _channel_norm,
    r"scaled_dot_product_attention": _attention,
    r"cross_entropy|nll_loss": _classification,
    r"embedding": _embedding,
    r"(nan)?(sum|mean)|dot|index_add|scatter_add": _accumulation,
    r"linalg\.(inv|solve|det|slogdet|cholesky|qr|svdvals|eigvalsh|lu_factor)": _square_matrix,
}


def _long_batches(seeds: Seeds) -> Cases:
    """Only the channels tie a batch norm's operands together, whatever the order of its arguments."""
    for seed in seeds.take(1, lambda case: case.operands[0].value.dim() > 1):
        images = seed.operands[0]
        for batch, length in ((33, 65), (2, 2**16 + 1)):
            shape = (batch, images.value.shape[1], length)
            yield "realistic", seed.swap({images: Maker(seeds.dtype, seeds.backward)(shape)})


def cases(seeds: Seeds) -> Cases:
    """Yields the model-sized calls that are written for this op."""
    if not seeds.dtype.is_floating_point or seeds.entry.source != "opinfo":
        return
    if "batch_norm" in seeds.name:
        yield from _long_batches(seeds)
    for pattern, recipe in _RECIPES.items():
        if traits.named(pattern)(seeds.name):
            for case in recipe(Maker(seeds.dtype, seeds.backward), seeds.name):
                yield "realistic", case
