"""Fused LSTM and GRU cells. torch uses them on every device but the CPU, so there is no CPU kernel to borrow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.base.torch_private import OpOverload


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return _wide(gates) if bias is None else _wide(gates) + bias


def _as(like: Tensor, *results: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if result is None else result.to(like.dtype) for result in results)


def _lstm(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    admit, keep, candidate, emit = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * candidate
    return _as(cell, emit * new_cell.tanh(), new_cell, torch.cat([admit, keep, candidate, emit], 1))


def _lstm_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, keep, candidate, emit = _wide(workspace).chunk(4, 1)
    squashed = _wide(new_cell).tanh()
    from_hidden = torch.zeros_like(squashed) if grad_hidden is None else _wide(grad_hidden)
    total = _biased(from_hidden * emit * (1 - squashed**2), grad_cell)
    gates = [
        total * candidate * admit * (1 - admit),
        total * cell * keep * (1 - keep),
        total * admit * (1 - candidate**2),
        from_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = torch.cat(gates, 1)
    return _as(cell, grad_gates, total * keep, grad_gates.sum(0) if has_bias else None)


def _gru(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return _as(hidden, new + update * (hidden - new), torch.cat([reset, update, new, _wide(hidden), hidden_new], 1))


def _gru_backward(grad_hidden: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, new, hidden, hidden_new = _wide(workspace).chunk(5, 1)
    grad_new = grad_hidden * (1 - update) * (1 - new**2)
    grad_update = grad_hidden * (hidden - new) * update * (1 - update)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    from_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    from_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1)
    biases = (from_input.sum(0), from_hidden.sum(0)) if has_bias else (None, None)
    return _as(workspace, from_input, from_hidden, grad_hidden * update, *biases)


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten._thnn_fused_lstm_cell.default: _lstm,
    torch.ops.aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_backward,
    torch.ops.aten._thnn_fused_gru_cell.default: _gru,
    torch.ops.aten._thnn_fused_gru_cell_backward.default: _gru_backward,
}
