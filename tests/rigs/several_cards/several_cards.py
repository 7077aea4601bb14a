"""Cards that are all the CPU, for `--amd-backend=several_cards`. Their collectives are Gloo's own, on loopback.

CARDS lists them, by default `discrete,discrete`. The file that CARD_FAULT names holds a fault of the last card's:
`spoil`, `hang`, `abort` or `raise`, then `to`, `matmul`, `ddp` or a function of torch.distributed. It is read at each
call, so that a test can change it under running processes.
"""

import functools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import DeviceInfo

KINDS = os.environ.get("CARDS", "discrete,discrete").split(",")
LAST = len(KINDS) - 1


class SeveralCards(Cpu):
    def describe(self):
        return [
            DeviceInfo(index, f"Pretended {kind} card", "simulated", software=True, integrated=kind == "integrated")
            for index, kind in enumerate(KINDS)
        ]

    def open(self, index):
        return torch.device("cpu", index)

    def source(self):
        return ["import several_cards"], f'torch.device("{self.device}")'


def strikes(name):
    """Whether the result is to be spoilt. The other faults don't return."""
    file = os.environ.get("CARD_FAULT")
    effect, _, where = (Path(file).read_text() if file else "").strip().partition(" ")
    if where != name:
        return False
    if effect == "hang":
        time.sleep(3600)
    if effect == "abort":
        os.abort()
    if effect == "raise":
        raise RuntimeError("HIP error: invalid device function")
    return True


def spoil(tensor):
    tensor[(-1,) * tensor.dim()] += 1


def wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install


@wrap(torch.Tensor, "to")
def move(original, tensor, *args, **kwargs):
    """The CPU's tensors forget their device's index, so they are given it as an attribute."""
    if not args or not isinstance(args[0], torch.device) or tensor.requires_grad:
        return original(tensor, *args, **kwargs)
    moved = tensor.clone()
    moved.card = args[0].index
    if moved.card == LAST != getattr(tensor, "card", LAST) and moved.numel() > 10_000 and strikes("to"):
        spoil(moved)
    return moved


@wrap(torch.Tensor, "__matmul__")
def multiply(original, left, right):
    product = original(left, right)
    if getattr(left, "card", None) == LAST and strikes("matmul"):
        spoil(product)
    return product


def break_collective(name):
    @wrap(dist, name)
    def collective(original, first, *args, **kwargs):
        is_spoilt = dist.get_rank() == dist.get_world_size() - 1 and strikes(name)
        result = original(first, *args, **kwargs)
        if name == "batch_isend_irecv":
            while result:
                result.pop().wait()
            first = first[-1].tensor
        if is_spoilt:
            spoil(first)
        return result


for collective in (
    *("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"),
    "batch_isend_irecv",
):
    break_collective(collective)


@wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
def share(original, model, *args, **kwargs):
    def average_badly(_, bucket):
        total = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return total.then(lambda done: done.value()[0] / dist.get_world_size() * (1.01 if bucket.index() else 1))

    original(model, *args, **kwargs)
    if strikes("ddp"):
        model.register_comm_hook(None, average_badly)
