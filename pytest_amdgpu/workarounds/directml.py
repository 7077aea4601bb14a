"""The built-in workarounds for torch-directml 0.2.5, its last release."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.workarounds.rules import ANY_ERROR, RouteName, Rule, When

NOTICE = (
    "The built-in workarounds for DirectML 0.2.5 are on. Precision: autocast is off and bfloat16 tensors become "
    "float32. Inference mode becomes no_grad, and the calls that DirectML is known to get wrong are rerouted."
)


def _rule(ops: str, route: RouteName, **when: Any) -> Rule:
    return Rule(tuple(f"aten::{op}" for op in ops.split()), route, When(**when))


LERP = _rule("lerp.Scalar lerp_.Scalar lerp.Scalar_out", "formula")
"""Adam calls it in every step, and it falls back to the CPU."""
RECURRENT_CELLS = _rule(
    "_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell _thnn_fused_gru_cell_backward",
    "formula",
)
RULES = (
    LERP,
    RECURRENT_CELLS,
    # Wrong values
    _rule("mul.Tensor mul_.Tensor", "common_dtype", mixed_with=("bool",)),
    _rule("convolution convolution_backward", "cpu", arguments={"transposed": "true", "output_padding": "nonzero"}),
    # Its indices are numbered in its own way, so the backward op has to follow.
    _rule("max_pool2d_with_indices max_pool2d_with_indices_backward", "cpu", arguments={"ceil_mode": "true"}),
    _rule("upsample_bilinear2d upsample_bilinear2d_backward", "cpu", arguments={"scales_h": "fractional"}),
    _rule("upsample_bilinear2d upsample_bilinear2d_backward", "cpu", arguments={"scales_w": "fractional"}),
    _rule("_adaptive_avg_pool2d", "cpu", arguments={"output_size": "uneven"}),  # its decomposition aborts
    _rule("_adaptive_avg_pool2d_backward", "cpu"),
    _rule("linalg_vector_norm", "cpu", arguments={"ord": "not_default"}),  # it overwrites its input
    _rule("gather scatter_add scatter_add_", "plain_arguments", arguments={"dim": "negative"}),
    _rule("_cdist_forward", "cpu"),  # it also changes the shapes of its inputs
    _rule("var.correction", "plain_arguments", arguments={"correction": "none"}),
    _rule("softplus", "decomposition"),
    # Aborts
    _rule(
        "_to_copy zeros ones full rand randn randn.generator arange arange.start arange.start_step linspace eye "
        "new_zeros new_ones new_full new_empty zeros_like ones_like full_like empty_like rand_like randn_like",
        "no_bfloat16",
        dtypes=("bfloat16",),
    ),
    _rule("flip", "plain_arguments", arguments={"dims": "negative"}),
    _rule("kthvalue", "cpu"),
    # Refusals
    _rule("native_group_norm native_group_norm_backward", "cpu", empty=True),
    _rule("mul.Tensor mul_.Tensor", "cpu", raises=ANY_ERROR),
    _rule("cat convolution convolution_backward avg_pool2d avg_pool2d_backward _unique2", "cpu", raises=ANY_ERROR),
)


def is_covered(backend: str, info: DeviceInfo) -> bool:
    """Whether this device gets the built-in workarounds."""
    return backend == "directml" and info.versions.get("torch-directml", "").startswith("0.2.5")


@contextmanager
def modes_replaced() -> Iterator[None]:
    """What no rule about one op can mend."""
    with inference_mode_as_no_grad(), _without_autocast(), _empty_in_float32():
        yield


@contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    """Makes `torch.inference_mode` act as `no_grad`, since in that mode every view of a DirectML tensor raises."""
    import torch

    def enter(self: Any) -> None:
        self.had_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(not self.mode)

    def leave(self: Any, *exception: object) -> None:
        torch.set_grad_enabled(self.had_grad)

    with mock.patch.multiple(torch.inference_mode, __enter__=enter, __exit__=leave):
        yield


@contextmanager
def _without_autocast() -> Iterator[None]:
    """DirectML has no kernels for it, so the first op under it raises."""
    import torch

    enter = torch.autocast.__enter__

    def enter_disabled(self: Any) -> Any:
        self._enabled = self._enabled and self.device != "privateuseone"
        return enter(self)

    with mock.patch.object(torch.autocast, "__enter__", enter_disabled):
        yield


@contextmanager
def _empty_in_float32() -> Iterator[None]:
    """A rule for `empty` would be asked about the result of every op."""
    import torch

    empty = torch.empty

    @functools.wraps(empty)
    def empty_in_float32(*args: Any, **kwargs: Any) -> Any:
        if (
            kwargs.get("dtype") == torch.bfloat16
            and empty(0, device=kwargs.get("device")).device.type == "privateuseone"
        ):
            kwargs["dtype"] = torch.float32
        return empty(*args, **kwargs)

    torch_private.register_script_builtin(empty_in_float32, "aten::empty")
    with mock.patch.object(torch, "empty", empty_in_float32):
        yield
