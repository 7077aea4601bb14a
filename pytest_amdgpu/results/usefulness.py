"""The order in which cells are worth measuring: what real models use comes first."""

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.findings.kernels import is_a_layer, is_in_models

_IN_MODELS, _LAYER, _OTHER = range(3)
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


def _use_of(op: str) -> int:
    return _IN_MODELS if is_in_models(op) else _LAYER if is_a_layer(op) else _OTHER
