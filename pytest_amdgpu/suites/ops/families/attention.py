"""Attention as today's models call it. Fused kernels are compiled for each head size, and tile the lengths."""

import math

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.suites.ops.samples import Maker

HEAD_SIZES = (40, 64, 72, 80, 96, 128, 160, 256, 384, 512)
_LENGTHS = ((77, 130), (130, 77), (17, 257), (129, 129))
_CACHES = (1, 129, 2049)


def cases(seeds: Seeds) -> Cases:
    """Yields attention calls with the head sizes, lengths and masks that choose different kernels."""
    if not traits.named("scaled_dot_product_attention")(seeds.name):
        return
    new = Maker(seeds.dtype, seeds.backward)
    takes_masks = not seeds.name.endswith(".flash")

    def call(
        queries: int, keys: int, width: int, *mask: Operand, heads: tuple[int, int] = (2, 2), **options: object
    ) -> Case:
        shapes = (2, heads[0], queries, width), *[(2, heads[1], keys, width)] * 2
        return new.case(*(new(shape, -1, 1) for shape in shapes), *mask, **options, **traits.forcing(seeds.name))

    for width in HEAD_SIZES:
        yield f"heads of {width}", call(33, 33, width, is_causal=True)
        yield f"heads of {width}", call(19, 70, width)
        yield f"heads of {width}", call(1, 70, width)
        if takes_masks:
            yield f"heads of {width}", call(19, 40, width, Operand(_ragged(40)))
        yield "large values", _with_large_values(call(9, 33, width), new)
    for heads in ((8, 2), (6, 1), (7, 1)):
        yield "grouped queries", call(33, 33, 64, heads=heads, is_causal=True, enable_gqa=True)
        yield "grouped queries", call(1, 70, 128, heads=heads, enable_gqa=True)
    for queries, keys in _LENGTHS:
        yield "unequal lengths", call(queries, keys, 64)
        yield "unequal lengths", call(queries, keys, 64, is_causal=True)
    for keys in _CACHES:
        yield "one-token decoding", call(1, keys, 128)
    if takes_masks:
        yield from ((kind, call(queries, keys, 64, mask)) for kind, queries, keys, mask in _masks(seeds.dtype))
    if not seeds.backward:  # the gradients would rightly overflow
        yield "large values", _with_large_scores(call(9, 33, 64), new)


def _ragged(keys: int) -> torch.Tensor:
    """The first sequence of the batch is padded on the left, and the second on the right."""
    positions = torch.arange(keys)
    return torch.stack([positions >= keys // 3, positions < keys - 7]).reshape(2, 1, 1, keys)


def _masks(dtype: torch.dtype) -> list[tuple[str, int, int, Operand]]:
    def additive(keep: torch.Tensor) -> Operand:
        return Operand(torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, -math.inf))

    # Under a causal mask, a query that is itself padding on the left sees no key at all.
    causal = _ragged(70) & torch.ones(70, 70, dtype=torch.bool).tril()
    return [
        ("ragged lengths", 1, 131, Operand(_ragged(131))),
        ("ragged lengths", 37, 131, additive(_ragged(131))),
        ("fully masked rows", 70, 70, Operand(causal)),
        ("fully masked rows", 70, 70, additive(causal)),
    ]


def _with_large_values(case: Case, new: Maker) -> Case:
    """A result is an average of values, so it is finite. Kernels sum in float32 before they divide."""
    values = case.args[2]
    largest = min(torch.finfo(new.dtype).max * 0.9, torch.finfo(torch.float32).max / 2**8)
    low, high = (-(2.0**9), 2.0**9) if new.backward else (largest / 2, largest)
    return case.swap({values: new(tuple(values.value.shape), low, high)})


def _with_large_scores(case: Case, new: Maker) -> Case:
    """The products exceed float16, in which a kernel must not hold them."""
    queries, keys = case.args[:2]
    return case.swap({operand: new(tuple(operand.value.shape), 40, 160) for operand in (queries, keys)})
