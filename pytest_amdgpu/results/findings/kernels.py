"""Which kernels a cell or a curated model reaches."""

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.document import Cell

MODEL_KERNELS = Path(__file__).with_name("model_kernels.json")
INCIDENTAL = frozenset(
    {
        *("alias", "as_strided", "detach", "diagonal", "expand", "lift_fresh", "permute", "select", "slice", "squeeze"),
        *("t", "transpose", "unsqueeze", "view", "_unsafe_view", "_reshape_alias", "split", "unbind", "_conj"),
        *("empty", "set", "resize", "scalar_tensor", "can_cast", "_local_scalar_dense", "_linalg_check_errors"),
        *("_use_cudnn_rnn_flatten_weight", "_cudnn_rnn_flatten_weight", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
    }
)
"""They compute nothing, so they are the last to be suspected."""
_SAME_ROLE = {
    r"_scaled_dot_product_\w+": "attention",
    r"_cudnn_rnn\w*|miopen_rnn\w*|mkldnn_rnn\w*|_thnn_fused_lstm\w*": "rnn",
    r"(_?native|cudnn|miopen)_batch_norm\w*|_batch_norm_\w+|batch_norm_backward": "batch_norm",
    r"convolution\w*": "convolution",
    r"_foreach_(\w+)": r"\1",
}
"""Backends choose different kernels for one layer, and the models' kernels were listed on the CPU."""
_CALLED_AS = re.compile(
    r"nn\.functional\.(conv2d|linear|cross_entropy|dropout|scaled_dot_product_attention.*|interpolate\.(nearest|bilinear))"
    r"|nn\.LSTM|matmul|reshape|contiguous|to|__getitem__"
)
"""Models reach these under another name than their kernel's."""


@cache
def kernel_of(op: str) -> str:
    """Overloads and the in-place form share their kernel."""
    name = op.rpartition("::")[2].removeprefix("aten.").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def kernels_of(ops: Iterable[str]) -> frozenset[str]:
    """Maps aten overloads to the kernels that they run."""
    return frozenset(map(kernel_of, ops))


def is_backward(kernel: str) -> bool:
    """Whether a kernel computes gradients, going by its name."""
    return "_backward" in kernel


@cache
def stem(kernel: str) -> str:
    """Reduces a kernel's name to the one by which a user of torch would call it."""
    return re.sub(r"^_*(native_|special_|linalg_)?|_(dense_)?backward\w*|_forward\w*|_with_indices|_ex$", "", kernel)


@cache
def short_name(op: str) -> str:
    """Of an op in the catalogue."""
    return op.removeprefix("nn.functional.")


def is_own(kernel: str, op: str) -> bool:
    """Whether a kernel is the one that an op is named for, and not a helper that it reaches."""
    return stem(kernel) in (stem(part) for part in short_name(op).split("."))


def wrong_kernels(cell: Cell) -> frozenset[str]:
    """Those that the check of each op named, in a model."""
    wrong_ops = cell.metrics.get("wrong_ops")
    listed = wrong_ops if isinstance(wrong_ops, list) else []
    return kernels_of(str(wrong["op"]) for wrong in listed if isinstance(wrong, dict) and "op" in wrong)


@cache
def role(kernel: str) -> str:
    for pattern, name in _SAME_ROLE.items():
        if match := re.fullmatch(pattern, kernel):
            return match.expand(name) + ("_backward" if is_backward(kernel) else "")
    return kernel


@cache
def model_roles() -> dict[str, frozenset[str]]:
    """Returns the roles of the kernels that each curated model reaches."""
    return {model: frozenset(roles) for model, roles in json.loads(MODEL_KERNELS.read_bytes()).items()}


@cache
def models_using(kernel: str) -> tuple[str, ...]:
    """Lists the curated models that reach a kernel."""
    return tuple(model for model, roles in model_roles().items() if role(kernel) in roles)


@cache
def is_in_models(op: str) -> bool:
    """Whether the curated models call this op of the catalogue."""
    return stem(short_name(op).partition(".")[0]) in _stems_in_models() or bool(_CALLED_AS.fullmatch(op))


def is_a_layer(op: str) -> bool:
    """Whether this op of the catalogue is of the kind that models are made of."""
    return op.startswith("nn.") or catalogue()[op].category in ("optimizer", "matmul")


@cache
def _stems_in_models() -> frozenset[str]:
    return frozenset(stem(role) for roles in model_roles().values() for role in roles)
