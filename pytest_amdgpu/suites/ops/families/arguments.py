"""Modes, reductions and optional arguments: alone, in pairs, and beside whatever gives them an effect."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.effects import Effects
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.suites.ops.signature import Parameter

_CHOICES: dict[str, tuple[Any, ...]] = {
    "reduction": ("none", "mean", "sum", "batchmean"),
    "reduce": ("sum", "prod", "mean", "amax", "amin"),
    "mode": ("constant", "reflect", "replicate", "circular", "nearest", "bilinear", "bicubic", "sum", "mean", "max"),
    "padding_mode": ("zeros", "border", "reflection"),
    "interpolation": ("linear", "lower", "higher", "midpoint"),
    "approximate": ("none", "tanh"),
    "norm": ("forward", "backward", "ortho"),
    "indexing": ("ij", "xy"),
    "UPLO": ("L", "U"),
    "alpha": (2, -0.5),
    "beta": (0.5, 2),
    "value": (3, -0.5),
    "weight": (0.25, 0.75),
    "min": (-1.5,),
    "max": (1.5,),
    "min_val": (-2.5,),
    "max_val": (2.5,),
    "threshold": (1.5,),
    "lambd": (1.5,),
    "negative_slope": (0.25,),
    "eps": (0.125,),
    "momentum": (0.75,),
    "margin": (0.5,),
    "delta": (0.5, 3.0),
    "label_smoothing": (0.25,),
    "ignore_index": (1,),
    "padding_idx": (1,),
    "scale": (0.25,),
    "p": (1, 3, math.inf, 0.25),
    "ord": (1, 3, math.inf),
    "correction": (0, 2),
    "diagonal": (-1, 2),
    "offset": (-1, 2),
    "stride": (2,),
    "padding": (1, "same"),
    "dilation": (2,),
    "divisor_override": (3,),
    "output_padding": (1,),
    "nan": (1.5,),
    "posinf": (2.5,),
    "neginf": (-2.5,),
}
_FLAGS_LEFT_ALONE = {
    # They promise something about the input, or choose a library or a layout rather than a result.
    *("assume_unique", "hermitian", "unsafe", "check_errors", "accumulate", "pivot", "upper", "unitriangular"),
    *("sparse", "sparse_grad", "pin_memory", "non_blocking", "requires_grad", "cudnn_enabled", "cudnn_enable"),
    *("implicit", "inplace", "half_to_float", "use_separate_proj_weight", "include_last_offset", "enable_gqa"),
    *("size_average", "reduce", "is_causal", "copy", "unpack_data", "unpack_pivots"),
}
_OPTIONAL_FLAGS = ("align_corners", "stable", "unbiased")
_PAIRS = {"quick": 0, "standard": 4, "full": 16}
_OTHER_SAMPLES = 12
_MOST_CONTEXTS = 64
_TREAT_NON_FINITE = ("nan_to_num", "isclose", "allclose")

Setting = tuple[Parameter, Any]
Variation = tuple[str, Any]
"""A setting apart from any one sample."""


def cases(seeds: Seeds) -> Cases:
    """Yields an op's samples with other values for their optional arguments."""
    if seeds.category == "optimizer" or traits.writes_by_index(seeds.name) or traits.reads_storage(seeds.name):
        return
    effects = Effects(seeds)
    chosen = seeds.take(1 if seeds.category == "elementwise" else 2)
    has_shown: dict[Variation, bool] = {}
    for seed in chosen:
        valid = []
        for setting in _settings(seeds, seed):
            varied, variation = _with(seed, setting), _variation(setting)
            if effects.is_valid(varied):
                valid.append(setting)
                yield setting[0].name, varied
                if not has_shown.get(variation) and effects.differ(seed, varied):
                    has_shown[variation] = True
                    yield from _unless_default(seed, setting[0])
            # A number may be out of range only until another argument makes room. Most words are another op's.
            if effects.is_valid(varied) or not isinstance(setting[1], str):
                has_shown.setdefault(variation, False)
        pairs = [(a, b) for n, a in enumerate(valid) for b in valid[:n] if a[0] != b[0]]
        for pair in random.Random(0).sample(pairs, min(len(pairs), _PAIRS[seeds.depth])):
            yield "combinations", _with(seed, *pair)
    yield from _where_they_matter(seeds, effects, [variation for variation, shown in has_shown.items() if not shown])


def _where_they_matter(seeds: Seeds, effects: Effects, idle: list[Variation]) -> Cases:
    """A kernel that ignores `count_include_pad` shows only beside padding, so such company is searched for."""
    for context in itertools.islice(_contexts(seeds), _MOST_CONTEXTS if idle else 0):
        for setting in _settings(seeds, context):
            if _variation(setting) in idle and effects.differ(context, varied := _with(context, setting)):
                idle.remove(_variation(setting))
                yield f"{setting[0].name}, where it matters", varied
                yield from _unless_default(context, setting[0])
        if not idle:
            return


def _contexts(seeds: Seeds) -> Iterator[Case]:
    """Other samples, other data, and then one and two more settings."""
    samples = seeds.take(_OTHER_SAMPLES)
    yield from samples
    for seed in samples[:2]:
        data = seeds.data_operands(seed)
        if seeds.category == "sorting" and seeds.dtype != torch.bool:  # rounding makes ties, and keeps an order
            yield seed.swap({x: x.holding((x.value / 4).round().to(seeds.dtype)) for x in data})
        if "eps" in seeds.entry.signatures.parameters(seed) and seeds.dtype.is_floating_point:
            yield seed.swap({x: x.holding(x.value / 256) for x in data[:1]})
        if seeds.name in _TREAT_NON_FINITE and seeds.dtype.is_floating_point and not seeds.backward:
            column = torch.tensor([math.nan, math.inf, -math.inf, 1.0], dtype=seeds.dtype)
            yield seed.swap({x: x.holding(column) for x in data})
    for count in (1, 2):
        for seed in samples[:2]:
            for settings in itertools.combinations(_settings(seeds, seed), count):
                yield _with(seed, *settings)


def _unless_default(case: Case, parameter: Parameter) -> Cases:
    """The other half of the comparison, if that is the half that a kernel gets wrong by ignoring the argument."""
    value = parameter.value_in(case)
    if not isinstance(value, Operand) and value != parameter.default:
        yield f"{parameter.name}, where it matters", case


def _variation(setting: Setting) -> Variation:
    parameter, value = setting
    return parameter.name, "flipped" if isinstance(value, bool) else value


def _with(case: Case, *settings: Setting) -> Case:
    for parameter, value in settings:
        case = parameter.set_in(case, value)
    return case


def _settings(seeds: Seeds, seed: Case) -> Iterator[Setting]:
    for name, parameter in seeds.entry.signatures.parameters(seed).items():
        current = parameter.value_in(seed)
        if _names_the_variant(seeds, name, current):
            continue
        if isinstance(current, Operand):
            if parameter.default is None or parameter.type.startswith("Optional"):
                yield parameter, None
        elif isinstance(current, bool) or name in _OPTIONAL_FLAGS:
            # Only topk's results are compared in any order, and in backward the order decides who gets what.
            if name not in _FLAGS_LEFT_ALONE and (name != "sorted" or (seeds.name == "topk" and not seeds.backward)):
                yield parameter, not current
        elif seeds.exact and (name in ("p", "ord", "reduce") or seeds.category == "resampling"):
            continue  # these would turn it into an op that rounds, which has its own cell
        elif name != "reduce" or isinstance(current, str):
            for value in _CHOICES.get(name, ()):
                # The CPU truncates a fraction for an integer tensor in some ops, and refuses it in others.
                if value != current and (seeds.dtype.is_floating_point or not isinstance(value, float)):
                    yield parameter, value


def _names_the_variant(seeds: Seeds, name: str, value: Any) -> bool:
    """Such as `reduce` in `scatter_reduce.sum`. Its other values have their own cells, and their own dtypes."""
    variant = seeds.name.removeprefix(seeds.entry.public_name or seeds.name).removeprefix(".")
    if isinstance(value, bool):
        return any(len(word) > 4 and name.startswith(word) for word in variant.split("_"))
    return isinstance(value, str | float) and str(value) in (variant, *variant.split("_"))
