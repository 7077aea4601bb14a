"""The ways to run a block on a device. Scripts hold these functions' source, so they use only torch and each other."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Block = Callable[..., Tensors]
Run = Callable[[Tensors, Tensors], Tensors]
"""Takes a block's inputs and any upstream gradients. Gives its results and its inputs afterwards, on the CPU."""


def evaluate(block: Block, inputs: Tensors, upstream: Tensors) -> Tensors:
    """Runs a block, and its backward pass if there are upstream gradients."""
    if not upstream:
        with torch.no_grad():
            return block(*inputs.values())
    inputs = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    results = block(*inputs.values())
    leaves = {f"the gradient of {name}": x for name, x in inputs.items() if x.requires_grad}
    if ends := [name for name in upstream if results[name].requires_grad]:
        pulls = [upstream[name].to(results[name].dtype) for name in ends]
        found = torch.autograd.grad([results[name] for name in ends], list(leaves.values()), pulls, allow_unused=True)
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
            results[name] = torch.zeros_like(leaf) if gradient is None else gradient
    return {name: result.detach() for name, result in results.items()}


def moved(tensors: Tensors, device: torch.device | str) -> Tensors:
    """Copies named tensors to a device."""
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def on_cpu(results: Tensors, inputs: Tensors) -> Tensors:
    """Brings the results back, with the inputs as they are afterwards."""
    return moved(results | {f"{name} afterwards": tensor for name, tensor in inputs.items()}, "cpu")


def eager(block: Block, device: torch.device) -> Run:
    """Makes a function that runs a block on the device as it is."""

    def run(inputs: Tensors, upstream: Tensors) -> Tensors:
        inputs = moved(inputs, device)
        return on_cpu(evaluate(block, inputs, moved(upstream, device)), inputs)

    return run


def compiled(block: Block, device: torch.device, compiler: str, dynamic: bool, graphs: bool = False) -> Run:
    """Makes a function that runs a block on the device through `torch.compile`."""
    # A graph from the cache would show what the compiler did once, not what it does now.
    options: Any = {"fx_graph_cache": False, "triton.cudagraphs": graphs} if compiler == "inductor" else None
    return eager(torch.compile(block, backend=compiler, dynamic=dynamic, fullgraph=True, options=options), device)


def replayed(block: Block, device: torch.device, module: str) -> Run:
    """Captures a graph at the first call, and answers each call by a replay."""
    runtime = importlib.import_module(module)
    graph = runtime.CUDAGraph()
    buffers: list[Tensors] = []
    results: Tensors = {}

    def run(inputs: Tensors, upstream: Tensors) -> Tensors:
        if not buffers:
            buffers.extend([moved(inputs, device), moved(upstream, device)])
            stream = runtime.Stream()
            stream.wait_stream(runtime.current_stream())
            with runtime.stream(stream):  # hipBLASLt makes a handle for each stream, which it may not do in a capture
                for _ in range(3):
                    evaluate(block, *buffers)
            runtime.current_stream().wait_stream(stream)
            with runtime.graph(graph, stream=stream):
                results.update(evaluate(block, *buffers))
        for targets, fresh in zip(buffers, (inputs, upstream), strict=True):
            for name, target in targets.items():
                target.copy_(fresh[name])
        graph.replay()
        return on_cpu(results, buffers[0])

    return run
