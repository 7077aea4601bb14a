"""Tells whether what went wrong in a user's own code is a known fault of PyTorch's."""

import linecache
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.checks.blame.triggers import as_list, is_triggered
from pytest_amdgpu.checks.blame.witnesses import is_present
from pytest_amdgpu.results.known_issues import KNOWN_FAULTS
from pytest_amdgpu.results.known_issues import KnownFault as KnownFault

_SILENT_FAULTS = {
    "_chunk_cat": ("out-strides-ignored", "_chunk_cat"),
    "split_with_sizes_copy": ("out-strides-ignored", "split_with_sizes_copy"),
    "avg_pool2d": ("avg-pool-out-strides", ""),
    "avg_pool2d_backward": ("avg-pool-channels-last-padding", ""),
    **dict.fromkeys(("native_batch_norm_backward", "batch_norm_backward"), ("batch-norm-bias-without-weight", "")),
    **dict.fromkeys(
        ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        ("batch-norm-strided-statistics", ""),
    ),
    "aminmax": ("aminmax-keepdim", ""),
    "hardsigmoid": ("float32-one-sixth", "nn.functional.hardsigmoid"),
    "hardswish": ("float32-one-sixth", "nn.functional.hardswish"),
    **dict.fromkeys(("div", "nanmean"), ("half-mean-count-overflow", "nanmean")),
    "grid_sampler_2d_backward": ("grid-sample-half-coordinates", ""),
    "special_zeta": ("zeta-underflow-nan", ""),
    "linalg_eig": ("eig-overwrites-input", "linalg.eig"),
    **dict.fromkeys(("linalg_eigvals", "_linalg_eigvals"), ("eig-overwrites-input", "linalg.eigvals")),
}
"""By aten op: the fault, and which of its ops the witness should try."""

_RAISING_FAULTS = (
    ("batch-norm-bias-without-weight", "", r"batch_norm_backward|BatchNorm\w*Backward"),
    ("batch-norm-with-update-contiguous", "", r"_batch_norm_with_update"),
    ("rnn-noncontiguous-weight", "nn.GRU", r"^gru$"),
    ("rnn-noncontiguous-weight", "nn.LSTM", r"^lstm$"),
    ("rnn-noncontiguous-weight", "nn.RNN", r"^rnn_(tanh|relu)$"),
    ("channel-shuffle-view", "", r"channel_shuffle|ChannelShuffleBackward"),
    ("antialias-empty-batch", "", r"_upsample_bi\w+2d_aa"),
    ("antialias-shared-memory", "", r"_upsample_bi\w+2d_aa|UpsampleBi\w+2DAaBackward"),
    ("attention-mask-only-gradient", "", r"efficient_attention_backward|EfficientAttentionBackward"),
)
"""The fault, the op for its witness, and a pattern for the call that raises it, since most messages are common.

A witness runs only after the user's own call has met the same check in PyTorch, and lived. That makes it safe here.
"""
_TORCH_CALL = re.compile(r"\b(?:torch|F|functional|aten|_VF|_nn)\.(\w+)(?:\.default)?\(")


def known_fault_in(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> KnownFault | None:
    """The fault that explains an aten call's wrong result, if the call sets it off and the device has it."""
    fault_id, witness_op = _SILENT_FAULTS.get(op._opname.removesuffix("_"), ("", ""))
    if not fault_id or op.namespace != "aten":
        return None
    fault = KNOWN_FAULTS[fault_id]
    arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | dict(kwargs)
    arguments.setdefault("input", arguments.get("self", arguments.get("tensors")))
    dtype = next((x.dtype for value in args for x in as_list(value) if isinstance(x, torch.Tensor)), torch.float32)
    if fault.dtypes and str(dtype).removeprefix("torch.") not in fault.dtypes:
        return None
    return fault if is_triggered(fault, arguments) and is_present(fault, device, dtype, witness_op) else None


def known_fault_raised(error: BaseException, device: torch.device) -> KnownFault | None:
    """The fault that explains an exception, if it is that fault's, comes from its op, and the device has it."""
    for fault_id, witness_op, call in _RAISING_FAULTS:
        fault = KNOWN_FAULTS[fault_id]
        if (
            re.search(fault.refusal, str(error))
            and any(re.search(call, name) for name in _calls_under_way(error))
            and is_present(fault, device, torch.float32, witness_op)
        ):
            return fault
    return None


def _calls_under_way(error: BaseException) -> Iterator[str]:
    """The names of the torch functions, aten ops and autograd nodes that may have raised."""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        line = linecache.getline(frame.f_code.co_filename, line_number)
        if ".view" not in line:  # which raises the same words as two of the faults
            yield from _TORCH_CALL.findall(line)
        if frame.f_code.co_name == "_engine_run_backward":
            yield from _node_names(frame.f_locals.get("t_outputs"))
        if frame.f_globals.get("__name__", "").startswith(("torch.", "pytest_amdgpu.")):  # dispatch modes and kernels
            yield from (value._opname for value in frame.f_locals.values() if isinstance(value, OpOverload))


def _node_names(outputs: Any) -> set[str]:
    pending, seen = [getattr(output, "grad_fn", None) for output in as_list(outputs)], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return {node.name() for node in seen}
