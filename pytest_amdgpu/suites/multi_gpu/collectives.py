"""What each rank of a process group does. Scripts hold these functions' source, as they do that of `transfers`.

A rank that finds something wrong goes on to the end, since the others would wait for it.
"""

import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import whole_model
from pytest_amdgpu.suites.multi_gpu.transfers import inequality, whole_numbers

Results = Iterator[tuple[str, torch.Tensor, torch.Tensor]]
"""What it is, what this rank got, and what it should have."""


def all_reduce(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Row N of `data` is rank N's input, here and below."""
    for op, expected in {"SUM": data.sum(0, dtype=data.dtype), "MAX": data.amax(0), "MIN": data.amin(0)}.items():
        mine = data[rank].to(device, copy=True)
        dist.all_reduce(mine, getattr(dist.ReduceOp, op))
        yield f"all_reduce with {op}", mine, expected


def broadcast(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Sends each rank's data to all the others in turn."""
    for root in range(len(data)):
        mine = data[rank].to(device, copy=True)
        dist.broadcast(mine, root)
        yield f"a broadcast from rank {root}", mine, data[root]


def reduce(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Sums the ranks' data on each rank in turn."""
    for root in range(len(data)):
        mine = data[rank].to(device, copy=True)
        dist.reduce(mine, root)
        if rank == root:
            yield "reduce", mine, data.sum(0, dtype=data.dtype)


def all_gather(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Collects every rank's data on every rank."""
    gathered = torch.zeros_like(data).flatten().to(device)
    dist.all_gather_into_tensor(gathered, data[rank].to(device, copy=True))
    yield "all_gather_into_tensor", gathered, data.flatten()


def reduce_scatter(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Sums the ranks' data, and gives each rank its part."""
    expected = data.sum(0, dtype=data.dtype).chunk(len(data))[rank]
    part = torch.zeros_like(expected).to(device)
    dist.reduce_scatter_tensor(part, data[rank].to(device, copy=True))
    yield "reduce_scatter_tensor", part, expected


def all_to_all(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Has each rank exchange a part of its data with every other."""
    received = torch.zeros_like(data[rank]).to(device)
    dist.all_to_all_single(received, data[rank].to(device, copy=True))
    yield "all_to_all_single", received, data.chunk(len(data), 1)[rank].flatten()


def send_recv(data: torch.Tensor, rank: int, device: torch.device) -> Results:
    """Passes each rank's data to the next, in a ring."""
    following, preceding = (rank + 1) % len(data), (rank - 1) % len(data)
    sent, received = data[rank].to(device, copy=True), torch.zeros_like(data[rank]).to(device)
    ring = [dist.P2POp(dist.isend, sent, following), dist.P2POp(dist.irecv, received, preceding)]
    for request in dist.batch_isend_irecv(ring):
        request.wait()
    yield f"what rank {preceding} sent", received, data[preceding]


def check_collective(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """RCCL chooses its protocol and its number of channels by size."""
    rank, world = dist.get_rank(), dist.get_world_size()
    wrong = []
    for part in (1, 257, 2**15 + 1, 2**22 // world**2 + 1):
        data = whole_numbers((world, world * part), dtype, seed=part, terms=world)
        wrong += [inequality(*result) for result in globals()[name](data, rank, device)]
    return next(filter(None, wrong), "")


def check_ddp(device: torch.device, tolerance: float) -> str:
    """Each rank takes its share of a batch, and a twin on the same GPU takes all of it."""
    rank, world = dist.get_rank(), dist.get_world_size()

    def model(seed: int) -> torch.nn.Module:
        torch.default_generator.manual_seed(seed)
        hidden = [torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.LayerNorm(512), torch.nn.Linear(512, 600)]
        return torch.nn.Sequential(*hidden, torch.nn.Tanh(), torch.nn.Linear(600, 7)).to(device)

    # DDP has to hand out rank 0's weights. From its second step on, it reduces several buckets.
    twin, shared = model(0), torch.nn.parallel.DistributedDataParallel(model(rank), bucket_cap_mb=1)
    wrong = []
    for step in range(1, 4):
        batch = torch.randn(world, 8, 64 + 7, generator=torch.Generator().manual_seed(step)).to(device)
        for network, rows in ((twin, batch.flatten(0, 1)), (shared, batch[rank])):
            network.zero_grad()
            (network(rows[:, :64]) - rows[:, 64:]).square().mean().backward()
            for parameter in network.parameters():
                if parameter.grad is not None:
                    parameter.detach().sub_(parameter.grad, alpha=0.01)
        for (name, expected), found in zip(twin.named_parameters(), shared.parameters(), strict=True):
            for what, one, other in (("gradient", found.grad, expected.grad), ("value", found, expected)):
                assert other is not None
                difference = compare(torch.zeros_like(other) if one is None else one, other, whole_model(tolerance))
                if difference.is_wrong:
                    wrong.append(f"in step {step}, the {what} of {name} {difference.words}, against one card alone")
    return next(iter(wrong), "")


def join(library: str, file: str, rank: int, world: int, device: torch.device, loopback: str) -> None:
    """The ranks meet in a file, and talk over loopback only."""
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(file, world)  # type: ignore[attr-defined]
    dist.init_process_group(library, store=store, rank=rank, world_size=world)
    first = torch.zeros(1).to(device)
    dist.all_reduce(first)  # RCCL connects only now
    first.cpu()
