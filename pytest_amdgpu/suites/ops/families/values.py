"""Values that kernels get wrong: NaN, infinities, ties, zeros, tiny and large numbers, and masks."""

import math
from collections.abc import Callable, Iterator

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

Change = Callable[[torch.Tensor], torch.Tensor]

_SPREADS_NAN = traits.named(
    r"""unique\w*|mode|hist\w+|isin|(nan)?quantile|[cp]dist|masked\.\w+|embedding\w*|renorm|(index|scatter)_reduce
    |\w*margin\w*|hinge_embedding_loss|max_pool1d|(adaptive|fractional)_max_pool\dd|_softmax_backward_data"""
)
"""torch documents no result for a NaN here, and its own CPU and CUDA kernels differ."""
_NAN_CATEGORIES = (
    "reduction",
    "sorting",
    "movement",
    "indexing",
    "pooling",
    "normalisation",
    "matmul",
    "loss",
    "other",
)
_INFINITY_CATEGORIES = ("sorting", "movement", "indexing")
_ADDS_OR_COMPARES = traits.named(
    r"(nan)?(sum|mean)|cum(sum|max|min)|a(rg)?(max|min)|aminmax|(max|min)\.reduction\w+|logsumexp|(avg|max)_pool[23]d"
)
"""Other arithmetic meets inf - inf or 0 * inf, or not, depending on how it is arranged."""
_SOFTMAX = traits.named(r"(log_)?softmax")
_ITERATES = traits.named(
    r"special\.(zeta|\w*polynomial\w*|\w*bessel\w*|airy_ai)|igammac?|(special\.)?polygamma|mvlgamma"
)
"""Series and recurrences. Their order stays as it is, since it sets their running time, and poles are left out."""


def cases(seeds: Seeds) -> Cases:
    """Yields an op's samples with special values in place of their data."""
    if traits.needs_structured_input(seeds.name) or seeds.category in ("linalg", "random", "creation"):
        return
    if traits.counts_with_its_values(seeds.name) and not _ITERATES(seeds.name):
        return
    for seed in seeds.take(1 if seeds.category == "elementwise" else 2, seeds.data_operands):
        if seeds.category == "elementwise":
            yield from _grids(seeds, seed)
        else:
            first = seeds.data_operands(seed)[0]
            for kind, change in _changes(seeds):
                yield kind, seed.swap({first: first.holding(change(first.value.clone()))})
    for seed in seeds.take(1, lambda case: any(x.base.dtype == torch.bool for x in case.operands)):
        yield from _masks(seeds, seed)


def _special_values(seeds: Seeds) -> Iterator[tuple[str, list[float]]]:
    if seeds.dtype == torch.bool:
        return
    if not seeds.dtype.is_floating_point:
        shifts = "shift" in seeds.name or "pow" in seeds.name
        yield "zeros", [0, 1, 2]
        yield "signs and ties", [1, 2, 3, 7] if shifts else [-7, -6, -2, -1, 1, 2, 3, 6, 7]
        return
    half = seeds.dtype == torch.float16
    if traits.casts_to_integer(seeds.name):
        yield "ties", [0.0, 0.5, 0.99, 1.5, 2.5, 100.5, *([] if seeds.name == "byte" else [-0.5, -1.5, -2.5])]
        return
    # Backward at a kink may take either side, and at a pole anything.
    if not seeds.backward:
        yield "NaN", [math.nan, 1.5, -2.0]
        yield "infinity", [math.inf, -math.inf, 1.5, -2.0]
        yield "zeros", [0.0, -0.0, 1.5, -2.0]
        yield "ties", [-2.5, -1.5, -1.0, -0.5, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0]
    elif seeds.exact:
        yield "ties", [0.0, 1.5, -2.5]
    yield "tiny", [1e-3, -2e-4, 3e-4] if half else [1e-6, -3e-6, 2e-4, 1e-12, -1e-12]
    yield "large", [12.0, -12.0, 30.0, -30.0] if half or seeds.backward else [20.0, -20.0, 95.0, -95.0, 200.0, 1000.0]


def _grids(seeds: Seeds, seed: Case) -> Cases:
    """Every pair of special values, for the first two operands."""
    series = _ITERATES(seeds.name)
    data = seeds.data_operands(seed)[: 1 if series else None]
    for kind, special in _special_values(seeds):
        if series and kind not in ("NaN", "infinity"):
            special = [value for value in special if value > 0]
        column = torch.tensor(special, dtype=seeds.dtype)
        count = len(column)
        grids = [column.repeat_interleave(count), column.repeat(count)] if len(data) > 1 else [column]
        values = dict(zip(data, grids, strict=False))
        length = len(grids[0])
        for other in (x for x in seed.operands if x not in values):
            flat = other.value.reshape(-1)
            values[other] = flat[torch.arange(length) % len(flat)] if other.value.dim() else other.value
        case = seed.swap({operand: operand.holding(value) for operand, value in values.items()})
        if seeds.results(case) is None and len(data) > 1:  # the second operand is a parameter, or must not be zero
            flat = column[torch.arange(data[0].value.numel()) % count]
            case = seed.swap({data[0]: data[0].holding(flat.reshape(data[0].value.shape))})
        yield kind, case


def _changes(seeds: Seeds) -> Iterator[tuple[str, Change]]:
    if seeds.dtype == torch.bool:
        return
    floating = seeds.dtype.is_floating_point
    if not seeds.backward or seeds.exact:
        yield "ties", lambda x: (x / 4).round().to(x.dtype)
        yield "zeros", lambda x: _sprinkle(x, 0, every=2)
    elif traits.multiplies_along(seeds.name):  # their gradients have a branch for it
        yield "zeros", lambda x: _sprinkle(x, 0, every=7)
    if not floating:
        return
    narrow = seeds.dtype in (torch.float16, torch.bfloat16)
    # Large inputs saturate a recurrent layer's gates, and its gradients are then nothing but rounding.
    if not traits.multiplies_along(seeds.name) and seeds.category != "recurrent":
        yield "tiny", lambda x: x * (2**-6 if seeds.dtype == torch.float16 else 2**-18)
        if not traits.overflows_in_float64(seeds.name):
            yield "far from zero", lambda x: x + (96 if narrow else 1000)
        shift = 100 if seeds.exact or _SOFTMAX(seeds.name) else 0
        yield "all negative", lambda x: -x.abs() - shift
    if seeds.backward:
        return
    if seeds.category in _NAN_CATEGORIES and not (_SPREADS_NAN(seeds.name) or traits.reads_bit_patterns(seeds.name)):
        yield "NaN", lambda x: _sprinkle(x, math.nan, every=max(x.numel() // 2, 2))
    if (seeds.category in _INFINITY_CATEGORIES and seeds.exact) or _ADDS_OR_COMPARES(seeds.name):
        yield "infinity", lambda x: _sprinkle(_sprinkle(x, math.inf, every=7), -math.inf, every=11)
    if _SOFTMAX(seeds.name):  # how masks reach it
        yield "infinity", lambda x: _sprinkle(x, -math.inf, every=7)


def _sprinkle(tensor: torch.Tensor, value: float, every: int) -> torch.Tensor:
    tensor.view(-1)[min(every // 2, tensor.numel() - 1) :: every] = value
    return tensor


def _masks(seeds: Seeds, seed: Case) -> Cases:
    # Attention over no keys and a mean of no elements are undefined.
    if seeds.category == "attention" or seeds.name.startswith("masked."):
        return
    masks = [x for x in seed.operands if x.base.dtype == torch.bool]
    for kind, usual, last in (("all false", 0, 0), ("all true", 1, 1), ("one true", 0, 1), ("one false", 1, 0)):
        filled: dict[Operand, Operand] = {}
        for mask in masks:
            value = torch.full_like(mask.value, usual)
            value.view(-1)[-1:] = last
            filled[mask] = mask.holding(value)
        yield kind, seed.swap(filled)
