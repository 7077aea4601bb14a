"""Autocast for the simulated device, with the policies that GPUs use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload, tree_map_only

_IN_HALF_PRECISION = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution einsum gru_cell linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
    group_norm huber_loss kl_div l1_loss layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp
    mse_loss nll_loss nll_loss2d pow.Tensor_Scalar pow.Tensor_Tensor prod reciprocal renorm rsqrt sinh smooth_l1_loss
    softmax.int softplus sum sum.dim_IntList tan
"""
_AUTOCAST_KEYS = torch_private.DispatchKeySet(torch_private.parse_key("AutocastPrivateUse1"))

observers: list[Callable[[str], None]] = []
"""They are told of each op that is about to be cast, whose own kernels then run with autocast off."""


def register(aten: torch.library.Library, every_op: torch.library.Library, device_type: str) -> None:
    """Gives the device autocast: some ops run in half precision, some in float32, and the rest as they are."""
    every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_IN_HALF_PRECISION, None), (_IN_FLOAT32, torch.float32)):
        for name in names.split():
            register_op(aten, name, device_type, dtype)


def register_op(aten: torch.library.Library, name: str, device_type: str, dtype: torch.dtype | None) -> None:
    """Makes autocast cast one op's inputs to `dtype`, or to autocast's own dtype if that is None."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    aten.impl(op, partial(_cast_and_run, op, device_type, dtype), "AutocastPrivateUse1")


def _cast_and_run(op: OpOverload, device_type: str, to: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    for observer in observers:
        observer(op.name())
    target = to or torch.get_autocast_dtype(device_type)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
        return tensor.to(target) if eligible else tensor

    with torch_private.excluding_keys(_AUTOCAST_KEYS):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)
