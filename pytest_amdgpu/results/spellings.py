"""The other ways in which people write an op, a dtype or a phase. `lookup` and the pages' search share them."""

import re
from functools import cache

from pytest_amdgpu.base.dtypes import KNOWN, dtype_name
from pytest_amdgpu.results.catalogue import catalogue

DTYPE_WORDS = {
    **{word: dtype_name(word) for word in (*KNOWN, "fp32", "fp16", "bf16", "fp64", "float", "half", "double", "long")},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},  # the grid's headings
    "i64": "int64",
}
PHASE_WORDS = {
    **dict.fromkeys(("forward", "fwd"), "forward"),
    **dict.fromkeys(("backward", "bwd", "grad", "gradient", "gradients"), "backward"),
    **dict.fromkeys(("training", "train"), "training"),
    "inference": "inference",
    "optimizer": "optimizer",
}
MODULE_OPS = {
    "batchnorm": "batch_norm",
    "syncbatchnorm": "batch_norm",
    "instancenorm": "instance_norm",
    "multiheadattention": "multi_head_attention_forward",
    "sdpa": "scaled_dot_product_attention",
    "crossentropyloss": "cross_entropy",
    "bceloss": "binary_cross_entropy",
    "bcewithlogitsloss": "binary_cross_entropy_with_logits",
    "kldivloss": "kl_div",
    "upsample": "interpolate",
    "reflectionpad": "pad.reflect",
    "replicationpad": "pad.replicate",
    "circularpad": "pad.circular",
    "constantpad": "pad.constant",
    "zeropad": "pad.constant",
}
"""Layers that are not named after their function: squashed, and without `1d`, `2d` or `3d`."""


def without_namespace(name: str) -> str:
    """Drops a leading `nn.` or `nn.functional.` from an op's name."""
    return re.sub(r"^nn\.(functional\.)?", "", name)


def squashed(name: str) -> str:
    """The same for `nn.AvgPool2d`, `avg pool 2d` and `nn.functional.avg_pool2d`."""
    return re.sub(r"[_\s]", "", without_namespace(name).lower())


def catalogue_name(name: str) -> str:
    """Of a layer or a loose spelling, or "" if it stands for no op in the catalogue."""
    if function := MODULE_OPS.get(re.sub(r"[123]d$", "", squashed(name))):
        return f"nn.functional.{function}"
    return _by_squashed_name().get(squashed(name), "")


@cache
def _by_squashed_name() -> dict[str, str]:
    # Where two ops have one name, as `unfold` has, a layer means the one in nn.functional.
    return {squashed(name): name for name in sorted(catalogue(), key=lambda name: name.startswith("nn."))}
