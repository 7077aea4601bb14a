"""Shapes: empty, 0-d, high rank, every dim, and lengths on both sides of where kernels switch."""

import math
from dataclasses import replace
from functools import partial

import torch

from pytest_amdgpu.base import sample_data
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand, Resize
from pytest_amdgpu.suites.ops.families import realistic
from pytest_amdgpu.suites.ops.families.axes import Group, Resizer
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

_SWITCHING = ("reduction", "matmul", "convolution", "normalisation", "attention", "sorting")
"""The categories whose kernels are chosen by size."""
_SHORT = (32, 33, 64, 65, 1024, 1025)
_LONG = (2**16 + 1, 2**19 + 3)
_LONGEST = 2**21 + 5
_MOST_ELEMENTS = {"quick": 2**17, "standard": 2**21 + 2**19, "full": 2**23}
"""In and out together. In float64, with gradients and intermediates, that stays well under 256 MiB."""
_THIN = 24
"""Elements for each unit of length. Beyond that a case is slow for its width, not its length."""
_MOST_GROUPS = 5
_NOT_RESIZED = (traits.needs_structured_input, traits.trusts_its_shapes)
_QUADRATIC = traits.named(
    r".*attention.*|[cp]dist|combinations|isin|mode|cov|corrcoef|multi_margin_loss|nn\.[A-Z]\w+|addbmm|tensor_split|bincount|bilinear|norm\.nuc"
)
"""Their work or their intermediates grow faster than their inputs and results."""


_COSTLY = traits.named(r"masked\.\w+|(arg|m)?sort|(nan)?quantile|topk|(nan)?median|cumprod|\w+\.with_dtype")
"""Slow on the CPU, or built from other ops that are taken to the full length."""


def cases(seeds: Seeds) -> Cases:
    """Yields an op's samples along each dim, and at other sizes and ranks."""
    yield from _every_dim(seeds)
    yield from realistic.cases(seeds)
    if any(trait(seeds.name) for trait in _NOT_RESIZED):
        return
    for number, seed in enumerate(seeds.take(2 if seeds.category in _SWITCHING or _joins(seeds) else 1)):
        resizer = Resizer(seeds, seed)
        groups = resizer.groups[:_MOST_GROUPS]
        yield from _degenerate(seeds, resizer, groups)
        if seeds.category != "linalg":
            yield from _lengths(seeds, resizer, groups, long=number == 0 or seeds.depth == "full")
        if number == 0 and seeds.category != "linalg":
            yield from _other_ranks(seeds, resizer)


def _joins(seeds: Seeds) -> bool:
    return any(isinstance(sample.args[0], list | tuple) and sample.operands for sample in seeds.samples[:1])


def _every_dim(seeds: Seeds) -> Cases:
    def dim_parameter(case: Case) -> object:
        return case.operands and case.operands[0].value.dim() and seeds.entry.signatures.parameters(case).get("dim")

    if traits.writes_by_index(seeds.name) or seeds.name.startswith("_segment"):
        return
    for seed in sorted(seeds.take(4, dim_parameter), key=lambda case: -case.operands[0].value.dim())[:1]:
        parameter = seeds.entry.signatures.parameters(seed)["dim"]
        rank = seed.operands[0].value.dim()
        as_list = isinstance(parameter.value_in(seed), list | tuple)
        for dim in (*range(rank), -1, -rank):
            yield "every dim", parameter.set_in(seed, (dim,) if as_list else dim)
        if rank > 2:
            yield "every dim", parameter.set_in(seed, (0, rank - 1))


def _degenerate(seeds: Seeds, resizer: Resizer, groups: list[Group]) -> Cases:
    for group in groups:
        # A GPU's libraries take an empty batch, but not empty channels or an empty image.
        only_batch = seeds.category in ("convolution", "normalisation", "attention", "recurrent")
        empty = resizer.build({group: 0})
        if (not only_batch or (0, 0) in group) and not traits.fails_on_empty(seeds.name) and _is_safe(seeds, empty):
            yield "empty", empty
        if seeds.category != "linalg":
            yield "length 1", resizer.build({group: 1})
    if seeds.category == "indexing":  # an index can shrink to nothing even where it can't grow
        for index in (x for x in resizer.seed.operands if x.base.dtype == torch.int64 and x.value.dim()):
            yield "empty", resizer.seed.swap({index: index.holding(index.value[:0])})
    if len(groups) > 1 and seeds.category != "linalg":
        uneven = dict(zip(groups, (7, 12, 9, 10, 11), strict=False))
        if resizer.elements(uneven) < 2**14:
            yield "non-square", resizer.build(uneven)


def _is_safe(seeds: Seeds, empty: Case) -> bool:
    """With nothing to do the CPU skips its check of indices, and an index into nothing is out of range."""
    indices = [x for x in empty.operands[1:] if x.base.dtype == torch.int64]
    return seeds.category != "indexing" or not any(index.value.numel() for index in indices)


def _lengths(seeds: Seeds, resizer: Resizer, groups: list[Group], long: bool) -> Cases:
    switching = seeds.category in _SWITCHING
    for number, group in enumerate(groups):
        thin = _thinnest(resizer, groups, group)
        lengths = list(_SHORT if switching or seeds.depth == "full" else _SHORT[2 + number % 2 :: 3])
        slow = _is_batch_of_products(seeds, resizer, group) or _is_transposed_window(seeds, group)
        if long and not slow and not _QUADRATIC(seeds.name):
            # Kernels choose by size in the same way for every dtype, so most ops go this far in float32 only.
            thorough = seeds.dtype == torch.float32 or seeds.depth == "full"
            if switching:
                costly = _COSTLY(seeds.name) or (seeds.backward and seeds.name == "logcumsumexp")
                cheap = not costly and not (seeds.category == "convolution" and number > 2)
                furthest = (thorough and cheap) or (seeds.category == "matmul" and not seeds.backward)
                lengths += _LONG[1:] if furthest else _LONG[:1]
            elif number == len(groups) - 1 and (thorough or not seeds.backward):
                lengths += _LONG[:1]
            if seeds.depth == "full":
                lengths += [*_LONG, _LONGEST]
        if seeds.backward and "cumprod" in seeds.name:  # dozens of scans, which take a slow device minutes
            lengths = list(_SHORT)
        # Its gradient is a difference of exponentials. In half precision one ulp in either can leave no digit right.
        if seeds.backward and seeds.name == "logcumsumexp" and seeds.dtype.itemsize == 2:
            lengths = list(_SHORT)
        if seeds.category == "random":  # enough values to tell one distribution from another
            lengths.append(8192)
        if seeds.category == "recurrent":  # a step at a time
            lengths = list(_SHORT[1:4:2])
        # torch runs the same few kernels again for each output feature.
        if seeds.name == "nn.functional.bilinear" and (2, 0) in group and seeds.depth != "full":
            lengths = [*_SHORT[:4], _SHORT[-1]] if long else list(_SHORT[:4])
        probes = [resizer.result_elements({**thin, group: length}) for length in (16, 32)]
        for length in sorted(set(lengths)):
            size = resizer.elements({**thin, group: length}) + _extrapolate(probes, length)
            if size <= min(_MOST_ELEMENTS[seeds.depth], max(length * _THIN, 2**16)):
                build = partial(_at_length, resizer, thin, group, length % 4 // 2 + number)
                yield "long" if length > 2**15 else "lengths", replace(build(length), resize=Resize(length, build))
        if seeds.dtype == torch.bool and seeds.category == "reduction":  # random data would decide early
            for usual in (0, 1):
                yield "long", _lone(resizer.build({**thin, group: _LONG[0]}), usual)


def _is_batch_of_products(seeds: Seeds, resizer: Resizer, group: Group) -> bool:
    """Half a million tiny products can take a slow GPU long enough for Windows to reset it. `bmm` has one such case."""
    owner, axis = group[0]
    return seeds.category == "matmul" and isinstance(owner, int) and axis < resizer.seed.operands[owner].value.dim() - 2


def _is_transposed_window(seeds: Seeds, group: Group) -> bool:
    """For a window of 65,537, oneDNN takes minutes and gigabytes to generate the reference's kernel with AVX-512."""
    return "conv_transpose" in seeds.name and all(owner == 1 and axis > 1 for owner, axis in group)


def _at_length(resizer: Resizer, thin: dict[Group, int], group: Group, variant: int, length: int) -> Case:
    return resizer.build({**thin, group: length}, variant)


def _thinnest(resizer: Resizer, groups: list[Group], kept: Group) -> dict[Group, int]:
    """The other axes, as short as the op allows while still not trivial."""
    thin: dict[Group, int] = {}
    for group in groups:
        if group != kept:
            for length in (1, 2) if thin else (2,):
                if length < resizer.length(group) and resizer.result_elements({**thin, group: length}):
                    thin[group] = length
                    break
    return thin


def _extrapolate(probes: list[int | None], length: int) -> float:
    """The size of the results at a length, from their sizes at 16 and 32."""
    at_16, at_32 = probes
    if not at_16 or not at_32:
        return 0 if length <= _SHORT[-1] else math.inf
    power = max(round(math.log2(at_32 / at_16) + 0.2), 0)
    return float(at_32 * (length / 32) ** power)


def _lone(case: Case, usual: int) -> Case:
    first = case.operands[0]
    shape = tuple(first.value.shape)
    recipe = f"lone({shape}, {usual}, {1 - usual}, torch.bool)"
    return case.swap({first: first.holding(sample_data.lone(shape, usual, 1 - usual, torch.bool), recipe)})


def _other_ranks(seeds: Seeds, resizer: Resizer) -> Cases:
    seed = resizer.seed
    if not seed.operands or traits.writes_by_index(seeds.name):
        return
    first = seed.operands[0]
    alike = [x for x in seed.operands if x.value.dim() == first.value.dim()]

    def single(operand: Operand) -> Operand:
        return operand.holding(operand.value.reshape(-1)[0].clone())

    yield "0-d", seed.swap({x: single(x) for x in alike})
    if len(alike) > 1 and seeds.category == "elementwise":
        yield "0-d", seed.swap({alike[-1]: single(alike[-1])})
    small = resizer.build(_thinnest(resizer, resizer.groups, ())) if first.value.numel() > 64 else seed
    grown = [x for x in small.operands if x.value.dim() == first.value.dim()]
    for rank in (5, 6, 8, 9):
        extra = (2, 3, 1, 2, 1, 2, 1, 2, 1)[: max(rank - first.value.dim(), 0)]
        if extra and small.size * math.prod(extra) < 2**15 and (rank != 6 or seeds.depth == "full"):
            ranked = {x: resizer.refill(x, (*extra, *x.value.shape), n) for n, x in enumerate(grown)}
            yield "rank above 8" if rank > 8 else "high rank", small.swap(ranked)
