"""MIOpen's and cuDNN's recurrent networks: the CPU's own layers, with a reserve that only their backward can read."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.backends.sim.gpu.paths import Paths, draw_seed, dropout_factors, wide

aten = torch.ops.aten
_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
_LSTM = _MODES.index("lstm")


def _layers(named: dict[str, Any], x: Tensor, states: list[Tensor], weights: list[Tensor], seed: int) -> list[Tensor]:
    """The output and the last states."""
    layer, directions = getattr(aten, _MODES[named["mode"]]), 1 + named["bidirectional"]
    per_layer = named["weight_stride0"] * directions
    finals = []
    for number in range(named["num_layers"]):
        if number:
            x = x.to(named["input"].dtype).to(x.dtype)
        if number and named["train"] and named["dropout"]:
            x = x * dropout_factors(x.shape, named["dropout"], seed + number)
        own = [state[number * directions :][:directions] for state in states]
        given = own if named["mode"] == _LSTM else own[0], weights[number * per_layer :][:per_layer]
        options = named["weight_stride0"] >= 4, 1, 0.0, True, named["bidirectional"]
        if named["batch_sizes"]:
            x, *last = layer.data(x, torch.tensor(named["batch_sizes"]), *given, *options)
        else:
            x, *last = layer.input(x, *given, *options, named["batch_first"])
        finals.append(last)
    return [x, *(torch.cat(each) for each in zip(*finals, strict=True))]


def _named(op: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op.default._schema.arguments, args, strict=True)}


def _states(named: dict[str, Any]) -> list[Tensor]:
    return [named["hx"], named["cx"]] if named["mode"] == _LSTM else [named["hx"]]


def _forward(op: Any, *args: Any) -> tuple[Tensor, ...]:
    named = _named(op, args)
    x, weights = named["input"], named["weight"]
    seed = draw_seed() if named["train"] and named["dropout"] else torch.tensor(0)
    results = _layers(named, wide(x), [*map(wide, _states(named))], [*map(wide, weights)], int(seed))
    output, hidden, cell = [*(result.to(x.dtype) for result in results), x.new_empty(0)][:3]
    reserve = torch.cat([seed.reshape(1).view(torch.uint8), x.double().contiguous().view(-1).view(torch.uint8)])
    in_own_order = torch.cat([weight.flatten() for weight in reversed(weights)])
    return output, hidden, cell, reserve if named["train"] else reserve[:0], in_own_order


def _gradients(named: dict[str, Any]) -> tuple[Any, ...]:
    x, reserve, states = named["input"], named["reserve"], _states(named)
    saved_input = reserve[8:].view(torch.float64).view(x.shape).to(x.dtype)
    sources = [wide(each).clone().requires_grad_() for each in (saved_input, *states, *named["weight"])]
    first_weight = 1 + len(states)
    seed = int(reserve[:8].view(torch.int64))
    results = _layers(named, sources[0], sources[1:first_weight], sources[first_weight:], seed)
    given = zip(results, (named["grad_output"], named["grad_hy"], named["grad_cy"]), strict=False)
    upstream = [torch.zeros_like(result) if grad is None else wide(grad) for result, grad in given]
    grads = [grad.to(x.dtype) for grad in torch.autograd.grad(results, sources, upstream)]
    return *[*grads[:first_weight], None][:3], grads[first_weight:] if named["output_mask"][3] else []


def _backward(library: str, op: Any, *args: Any) -> tuple[Any, ...]:
    named = _named(op, args)
    if not named["train"]:
        raise RuntimeError(f"{library} RNN backward can only be called in training mode")
    with ThreadPoolExecutor(1) as thread:  # autograd is off in the thread that runs a kernel
        return thread.submit(_gradients, named).result()


def _route(library: str, mode: int, x: Tensor, batch_sizes: list[int], states: Any, *args: Any) -> Any:
    weights, _, layers, dropout, train, bidirectional, batch_first = args
    hidden, cell = states if mode == _LSTM else (states, None)
    size = hidden.shape[-1] if cell is None else cell.shape[-1]
    projected = 0 if size == hidden.shape[-1] else hidden.shape[-1]
    dtypes = (torch.float32, torch.float16) if library == "miopen" else (torch.float32, torch.float16, torch.bfloat16)
    if not torch.backends.cudnn.enabled or not x.numel() or x.dtype not in dtypes:
        return None
    if (projected and library == "miopen") or weights[0].shape[1:] != x.shape[-1:] or weights[0].dtype != x.dtype:
        return None
    stride = len(weights) // (layers * (1 + bidirectional))
    options = layers, batch_first, dropout, train, bidirectional, batch_sizes, None
    if library == "miopen":
        results = aten.miopen_rnn(x, weights, stride, hidden, cell, mode, size, *options)
    else:
        results = aten._cudnn_rnn(x, weights, stride, None, hidden, cell, mode, size, projected, *options)
    return results[: 3 if mode == _LSTM else 2]


def _route_padded(library: str, mode: int, x: Tensor, *args: Any) -> Any:
    return _route(library, mode, x, [], *args)


def _route_packed(library: str, mode: int, x: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    return _route(library, mode, x, batch_sizes.tolist(), *[*args, False])


def paths(library: str) -> Paths:
    """Returns the recurrent kernels of this library, and the routes from torch's layers to them."""
    name = "miopen_rnn" if library == "miopen" else "_cudnn_rnn"
    kernels: dict[str, Any] = {
        name: partial(_forward, getattr(aten, name)),
        f"{name}_backward": partial(_backward, library, getattr(aten, f"{name}_backward")),
    }
    routes: dict[str, Any] = {}
    for mode, layer in enumerate(_MODES):
        routes[f"{layer}.input"] = partial(_route_padded, library, mode)
        routes[f"{layer}.data"] = partial(_route_packed, library, mode)
    return Paths(kernels, routes, dict.fromkeys(routes))
