"""torch.cuda's graphs on the CPU: a capture records the ops, and a replay runs them again on the same memory.

GRAPH_FAULT breaks replays: `stale`, `late` (the inputs of the replay before), or `skip=OP`, then perhaps
`nodes=N` (only in larger graphs), `after=N` (replays) or `dtype=NAME` (only those inputs).
"""

import os
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_amdgpu.backends.cpu import Cpu


class Stream:
    def wait_stream(self, other):
        self.waited = True


_streams = [Stream()]


def current_stream():
    return _streams[-1]


@contextmanager
def stream(chosen):
    _streams.append(chosen)
    try:
        yield
    finally:
        _streams.pop()
    chosen.was_used = True


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.replays = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in op._opname:
            self.nodes.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))))
        return result

    def end_capture(self):
        self.inputs, written = {}, set()
        for op, args, kwargs, result in self.nodes:
            if op._schema.is_mutable:
                written.add(_memory(args[0]))
            self.inputs |= {_memory(x): x for x in _tensors((args, kwargs)) if _memory(x) not in written and x.dim()}
            written |= set(map(_memory, _tensors(result)))
        self.remembered = self.snapshot()

    def snapshot(self):
        return {address: x.untyped_storage().clone() for address, x in self.inputs.items()}

    def replay(self):
        fault = dict(word.partition("=")[::2] for word in os.environ.get("GRAPH_FAULT", "").split())
        if len(self.nodes) <= int(fault.get("nodes", 0)) or self.replays < int(fault.get("after", 0)):
            fault = {}
        self.replays += 1
        fresh = self.snapshot()
        for address, x in self.inputs.items() if "stale" in fault or "late" in fault else ():
            if str(x.dtype).endswith(fault.get("dtype", "")):
                x.untyped_storage().copy_(self.remembered[address])
        if "stale" not in fault:
            self.remembered = fresh
        for op, args, kwargs, result in self.nodes:
            if op._opname.removesuffix("_") != fault.get("skip"):
                for old, new in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                    old.copy_(new)


@contextmanager
def graph(captured, stream):
    if not getattr(stream, "was_used", False):  # as hipBLASLt, which makes a handle for each stream on first use
        raise RuntimeError("operation not permitted when stream is capturing")
    with captured:
        yield
    captured.end_capture()


class WithGraphs(Cpu):
    graph_module = "graph_double"
    device = torch.device("cpu")
