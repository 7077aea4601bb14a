"""The vendors' recurrent networks and the fused cells, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from pytest_amdgpu.numerics.host_call import HostCall, Reference, Unchecked, gradients

# MIOpen and cuDNN number their modes alike.
_RELU, _TANH, _LSTM, _GRU = range(4)


def _step(call: HostCall, mode: int, from_input: Tensor, from_hidden: Tensor, state: Tensor) -> list[Tensor]:
    """The next hidden state and, for an LSTM, the next cell. `state` is an LSTM's cell, or the hidden state."""

    def sigmoid(x: Tensor) -> Tensor:
        return _kept_rounded(call, x, x.sigmoid(), lambda y: y * (1 - y))

    def tanh(x: Tensor) -> Tensor:
        return _kept_rounded(call, x, x.tanh(), lambda y: 1 - y * y)

    gates = call.rounded(from_input) + call.rounded(from_hidden)
    if mode == _LSTM:
        i, f, g, o = gates.chunk(4, -1)
        cell = call.rounded(sigmoid(f) * state + sigmoid(i) * tanh(g))
        return [sigmoid(o) * tanh(cell), cell]
    if mode == _GRU:
        r, z, _ = sigmoid(gates).chunk(3, -1)
        n = tanh(from_input.chunk(3, -1)[2] + r * call.rounded(from_hidden.chunk(3, -1)[2]))
        return [(1 - z) * n + z * state]
    return [gates.relu() if mode == _RELU else tanh(gates)]


def _kept_rounded(call: HostCall, x: Tensor, y: Tensor, slope: Callable[[Tensor], Tensor]) -> Tensor:
    """A kernel keeps a gate rounded, and takes its slope from that. Near saturation little of the slope is left."""
    exact = y.detach()
    kept = call.rounded(exact)
    return y if kept is exact else kept + (x - x.detach()) * slope(kept)


def _direction(
    call: HostCall, steps: Sequence[Tensor], weights: Sequence[Tensor], hidden: Tensor, cell: Tensor, reverse: bool
) -> tuple[list[Tensor], Tensor, Tensor]:
    """In a packed batch the later steps have fewer rows, and the other rows keep their state."""
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    outputs = []
    for x in reversed(steps) if reverse else steps:
        rows = len(x)
        gates = linear(x, weights[0], input_bias), linear(hidden[:rows], weights[1], hidden_bias)
        states = _step(call, call["mode"], *gates, (cell if call["mode"] == _LSTM else hidden)[:rows])
        output, new_cell = call.rounded(states[0]), states[-1]
        if len(weights) % 2:
            output = call.rounded(linear(output, weights[-1]))
        hidden, cell = torch.cat([output, hidden[rows:]]), torch.cat([new_cell, cell[rows:]])
        outputs.append(output)
    return outputs[::-1] if reverse else outputs, hidden, cell


def _network(call: HostCall, x: Tensor, hidden: Tensor, cell: Tensor | None, *weights: Tensor) -> list[Tensor]:
    sizes, time = call["batch_sizes"], int(call["batch_first"])
    steps = list(x.split(sizes) if sizes else x.unbind(time))
    directions, stride = 1 + call["bidirectional"], call["weight_stride0"]
    cell = hidden if cell is None else cell
    last_hidden, last_cell = [], []
    for layer in range(call["num_layers"]):
        sides = []
        for side in range(directions):
            at = layer * directions + side
            outputs, h, c = _direction(call, steps, weights[at * stride :][:stride], hidden[at], cell[at], side == 1)
            sides.append(outputs)
            last_hidden.append(h)
            last_cell.append(c)
        steps = [torch.cat(step, -1) for step in zip(*sides, strict=True)]
    results = [torch.cat(steps) if sizes else torch.stack(steps, time), torch.stack(last_hidden)]
    return [*results, torch.stack(last_cell)] if call["mode"] == _LSTM else results


def _sources(call: HostCall) -> list[Any]:
    return [call["input"], call["hx"], call["cx"] if call["mode"] == _LSTM else None, *call["weight"]]


def _drops(call: HostCall) -> bool:
    return bool(call["train"] and call["dropout"] and call["num_layers"] > 1)


def _upstream(call: HostCall) -> list[Tensor | None]:
    return [call["grad_output"], call["grad_hy"], call["grad_cy"]]


def _network_forward(call: HostCall) -> list[Tensor]:
    results = _network(call, *_sources(call))
    if _drops(call):
        call.gap = "beyond its first layer: the library keeps its dropout masks to itself"
        later_layers = (torch.arange(len(call["hx"])) > call["bidirectional"]).reshape(-1, 1, 1)
        call.undefined = {0: torch.tensor(True), 1: later_layers, 2: later_layers}
    return results


def _network_backward(call: HostCall) -> list[Any]:
    if _drops(call):
        raise Unchecked("the library keeps its dropout masks to itself")
    grads = gradients(partial(_network, call), _sources(call), _upstream(call))
    return [*grads[:3], grads[3:]]


def _onednn_layer(call: HostCall, x: Tensor, *rest: Any) -> list[Tensor]:
    """Its input has time first, whatever `batch_first` says."""
    *weights, hidden, cell = rest
    given = [weight for weight in weights if weight is not None]
    states = hidden.reshape(x.shape[1], -1), cell.reshape(x.shape[1], -1)
    outputs, last_hidden, last_cell = _direction(call, x.unbind(), given, *states, call["reverse"])
    return [torch.stack(outputs), last_hidden.reshape(hidden.shape), last_cell.reshape(cell.shape)]


def _onednn_sources(call: HostCall) -> list[Any]:
    x, input_weight, hidden_weight, *biases, hidden, cell = list(call.arguments.values())[:7]
    return [x, input_weight, hidden_weight, *(biases if call["has_biases"] else (None, None)), hidden, cell]


def _cell(call: HostCall, mode: int, *sources: Any) -> list[Tensor]:
    input_gates, hidden_gates, state, input_bias, hidden_bias = sources
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    return _step(call, mode, input_gates, hidden_gates, state)


def _cell_sources(call: HostCall) -> list[Any]:
    names = "input_gates", "hidden_gates", "cx" if "lstm" in call.op._opname else "hx", "input_bias", "hidden_bias"
    return [call[name] for name in names]


def _lstm_cell_backward(call: HostCall) -> list[Tensor | None]:
    upstream = [call["grad_hy"], call["grad_cy"]]
    gates, _, cell, bias, _ = gradients(partial(_cell, call, _LSTM), _cell_sources(call), upstream)
    return [gates, cell, bias]


REFERENCES: dict[str, Reference] = {
    **dict.fromkeys(("miopen_rnn", "_cudnn_rnn"), _network_forward),
    **dict.fromkeys(("miopen_rnn_backward", "_cudnn_rnn_backward"), _network_backward),
    "mkldnn_rnn_layer": lambda call: _onednn_layer(call, *_onednn_sources(call)),
    "mkldnn_rnn_layer_backward": lambda call: gradients(
        partial(_onednn_layer, call), _onednn_sources(call), _upstream(call)
    ),
    "_thnn_fused_lstm_cell": lambda call: _cell(call, _LSTM, *_cell_sources(call)),
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": lambda call: _cell(call, _GRU, *_cell_sources(call)),
    "_thnn_fused_gru_cell_backward": lambda call: gradients(
        partial(_cell, call, _GRU), _cell_sources(call), [call["grad_hy"]]
    ),
}
