"""Modes, reductions and optional arguments, alone and in pairs that the samples lack."""

import math
import random
from collections.abc import Iterator
from typing import Any

from pytest_amdgpu.ops import traits
from pytest_amdgpu.ops.case import Case, Operand
from pytest_amdgpu.ops.families.seeds import Cases, Seeds
from pytest_amdgpu.ops.signature import Parameter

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
    "nan": (1.5,),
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

Setting = tuple[Parameter, Any]


def cases(seeds: Seeds) -> Cases:
    if seeds.category == "optimizer" or traits.writes_by_index(seeds.name) or traits.reads_storage(seeds.name):
        return
    for seed in seeds.take(1 if seeds.category == "elementwise" else 2):
        settings = [setting for setting in _settings(seeds, seed) if seeds.results(_with(seed, setting)) is not None]
        for setting in settings:
            yield setting[0].name, _with(seed, setting)
        pairs = [(a, b) for n, a in enumerate(settings) for b in settings[:n] if a[0] != b[0]]
        for pair in random.Random(0).sample(pairs, min(len(pairs), _PAIRS[seeds.depth])):
            yield "combinations", _with(seed, *pair)


def _with(case: Case, *settings: Setting) -> Case:
    for parameter, value in settings:
        case = parameter.set_in(case, value)
    return case


def _settings(seeds: Seeds, seed: Case) -> Iterator[Setting]:
    for name, parameter in seeds.entry.signatures.parameters(seed).items():
        current = parameter.value_in(seed)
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
