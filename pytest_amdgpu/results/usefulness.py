"""The order in which cells are worth measuring: what real models use comes first."""

import re
from functools import cache

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.findings.kernels import model_roles, short_name, stem

_IN_MODELS, _LAYER, _OTHER = range(3)
_CALLED_AS = re.compile(
    r"nn\.functional\.(conv2d|linear|cross_entropy|dropout|scaled_dot_product_attention.*|interpolate\.(nearest|bilinear))"
    r"|nn\.LSTM|matmul|reshape|contiguous|to|__getitem__"
)
"""Models reach these under another name than their kernel's."""
_DTYPE_GROUPS = {"float32": 0, "float16": 1, "bfloat16": 1}
_RARE_DTYPE = 2
_WHOLE_MODELS = "whole models"
_STAGES = (
    *((_IN_MODELS, 0), (_IN_MODELS, 1), (_IN_MODELS, _RARE_DTYPE), _WHOLE_MODELS),
    *((_LAYER, 0), (_LAYER, 1), (_OTHER, 0), (_OTHER, 1), (_LAYER, _RARE_DTYPE), (_OTHER, _RARE_DTYPE)),
)
_SLOW_CATEGORIES = ("convolution", "attention", "recurrent", "resampling")


def rank(key: CellKey) -> tuple[int, bool]:
    """Lower is sooner. Among equals the quick ops lead, so that a short run meets more of them."""
    if not key.traits.is_catalogue:
        return _STAGES.index(_WHOLE_MODELS) if key.traits.runs_early else len(_STAGES), False
    stage = _STAGES.index((_use_of(key.name), _DTYPE_GROUPS.get(key.dtype, _RARE_DTYPE)))
    return stage, catalogue()[key.name].category in _SLOW_CATEGORIES


def is_common(op: str) -> bool:
    """Whether models call this op of the catalogue, or are made of layers like it."""
    return _use_of(op) != _OTHER


@cache
def _use_of(op: str) -> int:
    if stem(short_name(op).partition(".")[0]) in _stems_in_models() or _CALLED_AS.fullmatch(op):
        return _IN_MODELS
    return _LAYER if op.startswith("nn.") or catalogue()[op].category in ("optimizer", "matmul") else _OTHER


@cache
def _stems_in_models() -> frozenset[str]:
    return frozenset(stem(role) for roles in model_roles().values() for role in roles)
