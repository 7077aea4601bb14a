"""For each known fault of PyTorch's, a tiny program that shows whether a device has that very fault.

Each asks for the fault's own wrong answer or refusal, and for the right answer from the nearest healthy call.
Those of silent faults call backward kernels directly: they may run inside autograd's engine, or below it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.results.known_issues import KnownFault

FLOAT32_SIXTH_ERROR = 6 * torch.tensor(1 / 6, dtype=torch.float32, device="cpu").item() - 1
_CPU = torch.device("cpu")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
aten = torch.ops.aten


@dataclass(frozen=True)
class _Bench:
    fault: KnownFault
    op: str
    dtype: torch.dtype
    device: torch.device

    @property
    def reference(self) -> "_Bench":
        return _Bench(self.fault, self.op, self.dtype, _CPU)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=_CPU).to(self.dtype).to(self.device, copy=True)

    def data(self, *shape: int) -> Tensor:
        """Uneven sixteenths between -1 and 1, which every float holds exactly."""
        return self.tensor((torch.arange(math.prod(shape), device=_CPU) * 7 % 31 - 15).reshape(shape) / 16)

    def is_close(self, actual: Tensor, expected: Any, steps: int = 1) -> bool:
        actual, expected = (torch.as_tensor(x, device=_CPU).detach().double() for x in (actual.cpu(), expected))
        allowed = steps * _TOLERANCES.get(self.dtype, 0) * expected.abs().max()
        return actual.shape == expected.shape and bool(((actual - expected).abs() <= allowed).all())

    def is_right(self, program: Callable[["_Bench"], Tensor], steps: int = 1) -> bool:
        """`steps` is for a program that rounds several times."""
        return self.is_close(program(self), program(self.reference), steps)

    def refuses(self, program: Callable[["_Bench"], Tensor]) -> bool:
        try:
            program(self).cpu()
        except Exception as error:
            if re.search(self.fault.refusal, str(error)):
                return True
            raise
        return False


def is_present(fault: KnownFault, device: torch.device, dtype: torch.dtype, op: str = "") -> bool:
    """`op` is the catalogue's name for the one in question, since a fault's ops may be mended one by one."""
    bench = _Bench(fault, op or fault.ops[0], dtype, device)
    try:
        with without_tf32(), torch_private.without_autocast():
            return _WITNESSES[fault.id](bench)
    except Exception:  # whatever that is, it is not this fault
        return False


def _out_strides(bench: _Bench) -> bool:
    values = torch.tensor([[1, 0, 0], [4, 5, 0]], device=_CPU)

    def memory_after_filling(lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        x, memory = bench.tensor(values), bench.tensor([3] * 6)
        if bench.op == "_chunk_cat":
            torch._chunk_cat([x], 0, 2, out=lay_out(memory))
        elif bench.op == "split_with_sizes_copy":
            torch.split_with_sizes_copy(x, [2], out=[lay_out(memory)])
        else:
            aten.avg_pool2d.out(x[None, None], [1, 1], out=lay_out(memory)[None, None])
        return memory

    layouts = (lambda memory: memory.view(2, 3), lambda memory: memory.view(3, 2).T)
    in_order = bench.reference.tensor(values).flatten()
    return all(bench.is_close(memory_after_filling(lay_out), in_order) for lay_out in layouts)


def _shifted_pool_gradient(bench: _Bench) -> bool:
    def gradient(on: _Bench, padding: int, channels_last: bool) -> Tensor:
        side = 7 + 2 * padding
        upstream = torch.zeros(1, 2, side, side, device=_CPU)
        upstream[0, :, 3, 4] = torch.tensor([9.0, -18.0], device=_CPU)  # far from the edges
        x = on.data(1, 9, 9, 2).permute(0, 3, 1, 2) if channels_last else on.data(1, 2, 9, 9)
        found: Tensor = aten.avg_pool2d_backward(
            on.tensor(upstream), x, [3, 3], [1, 1], [padding] * 2, False, True, None
        )
        return found

    return (
        bench.is_right(partial(gradient, padding=0, channels_last=True))
        and bench.is_right(partial(gradient, padding=1, channels_last=False))
        and bench.is_close(gradient(bench, 1, True), gradient(bench.reference, 1, False).roll((1, 1), (2, 3)))
    )


def _bias_without_weight(bench: _Bench) -> bool:
    def gradients(on: _Bench, shape: tuple[int, ...], weighted: bool) -> Any:
        x, upstream, ones = on.data(*shape), on.data(*shape) ** 2, [1] * shape[1]
        weight = on.tensor(ones) if weighted else None
        _, *saved = aten.native_batch_norm(x, weight, on.tensor(ones), None, None, True, 0.1, 1e-5)
        return aten.native_batch_norm_backward(
            upstream, x, weight, None, None, *saved, True, 1e-5, [True, weighted, True]
        )

    def shows(shape: tuple[int, ...]) -> bool:
        if bench.refuses(lambda on: gradients(on, shape, False)[0]):
            return True
        of_bias = gradients(bench, shape, False)[2]
        return of_bias is None or not of_bias.cpu().any()

    shapes = ((3, 1), (3, 2, 2, 2))  # they take different kernels
    is_healthy = all(
        bench.is_close(gradients(bench, s, True)[2], gradients(bench.reference, s, True)[2]) for s in shapes
    )
    return is_healthy and any(map(shows, shapes))


def _strided_statistics(bench: _Bench) -> bool:
    def running_mean(on: _Bench, step: int) -> Tensor:
        mean, variance, weight, bias = on.tensor([5] * 2 * step)[::step], *(on.tensor([1, 1]) for _ in range(3))
        F.batch_norm(on.data(3, 2, 4), mean, variance, weight, bias, training=True, momentum=0.5)
        return mean

    return bench.is_right(partial(running_mean, step=1)) and bench.is_close(running_mean(bench, 2), [5, 5])


def _update_wants_contiguous(bench: _Bench) -> bool:
    def output(on: _Bench, transposed: bool = False, step: int = 1) -> Tensor:
        x = on.data(3, 2, 4, 3).mT if transposed else on.data(3, 2, 3, 4)
        weight, others = on.tensor([1] * 2 * step)[::step], [on.tensor([1, 1]) for _ in range(3)]
        result: Tensor = aten._batch_norm_with_update(x, weight, *others, 0.1, 1e-5)[0]
        return result

    strided = (partial(output, transposed=True), partial(output, step=2))
    return bench.is_right(output) and any(map(bench.refuses, strided))


def _rnn_weight(bench: _Bench) -> bool:
    def output(on: _Bench, transposed: bool = False) -> Tensor:
        layer = getattr(torch.nn, on.op.removeprefix("nn."))(4, 5, device="meta")
        weights = {name: on.data(*weight.shape) / 2 for name, weight in layer.named_parameters()}
        if transposed:
            weights["weight_ih_l0"] = on.data(*reversed(layer.weight_ih_l0.shape)).T
        result: Tensor = torch.func.functional_call(layer, weights, (on.data(2, 3, 4),))[0]
        return result

    return bench.is_right(output, steps=4) and bench.refuses(partial(output, transposed=True))


def _shuffle_view(bench: _Bench) -> bool:
    return bench.is_right(lambda on: F.channel_shuffle(on.data(2, 4, 2, 3), 2)) and bench.refuses(
        lambda on: F.channel_shuffle(on.data(2, 4, 3, 2).mT, 2)
    )


def _aminmax_keepdim(bench: _Bench) -> bool:
    x = bench.tensor([[1, 0, 2], [4, 3, 5]])
    extremes = bench.reference.tensor([0, 5])
    return bench.is_right(lambda on: torch.aminmax(x.to(on.device), dim=1, keepdim=True).min) and all(
        map(bench.is_close, torch.aminmax(x, keepdim=True), extremes)
    )


def _shrunk(on: _Bench, batch: int = 1, height: int = 12) -> Tensor:
    mode = "bicubic" if "bicubic" in on.op else "bilinear"
    x = on.data(batch, 1, height, 4)
    if x.is_cpu:  # it has no half-precision kernel
        x = x.double()
    return F.interpolate(x, (3, 3), mode=mode, antialias=True)


def _antialias_empty(bench: _Bench) -> bool:
    return bench.is_right(_shrunk) and bench.refuses(partial(_shrunk, batch=0))


def _antialias_shared_memory(bench: _Bench) -> bool:
    return bench.is_right(_shrunk) and bench.refuses(partial(_shrunk, height=6000))


def _mask_only_gradient(bench: _Bench) -> bool:
    def gradient(on: _Bench, of_query_too: bool) -> Tensor:
        # Keep several heads. With one, PyTorch skips the check that raises, and the kernel reads a null pointer.
        query, key, mask = on.data(4, 4, 3, 8), on.data(4, 4, 6, 8), on.data(3, 6).requires_grad_()
        with torch.enable_grad():
            output = F.scaled_dot_product_attention(query.requires_grad_(of_query_too), key, key, mask)
            return torch.autograd.grad(output, mask, on.data(4, 4, 3, 8))[0]

    return bench.is_right(partial(gradient, of_query_too=True), steps=4) and bench.refuses(
        partial(gradient, of_query_too=False)
    )


def _one_sixth(bench: _Bench) -> bool:
    function = F.hardswish if "hardswish" in bench.op else F.hardsigmoid
    x = bench.data(9) * 2.9
    return bench.is_close(function(x), function(x.cpu()) * (1 + FLOAT32_SIXTH_ERROR))


def _mean_count(bench: _Bench) -> bool:
    def mean(count: int) -> Tensor:
        x = bench.tensor(torch.full((count,), 0.5, device=_CPU))
        if bench.op == "nanmean":
            return x.nanmean()
        return torch.masked.mean(x, mask=torch.ones(count, dtype=torch.bool, device=_CPU).to(bench.device))

    return bench.is_close(mean(65_024), 0.5) and bench.is_close(mean(66_000), 0.0)


def _half_coordinates(bench: _Bench) -> bool:
    row = torch.zeros(1, 1, 1, 1025, device=_CPU)
    row[..., 625:628] = torch.tensor([0.0, 1.0, 4.0], device=_CPU)  # the slope is 1 before pixel 626, and 3 after it

    def slope(position: float) -> Tensor:
        operands = map(bench.tensor, ([[[[1.0]]]], row, [[[[position, 0.0]]]]))
        found: Tensor = aten.grid_sampler_2d_backward(*operands, 0, 0, False, [True, True])[1]
        return found.cpu()[0, 0, 0, 0].double() / 512.5

    # The first is pixel 625.5, and the second 625.8, which float16 makes 626.
    return bench.is_close(slope(1815 / 8192), 1.0) and bench.is_close(slope(1819 / 8192), 3.0)


def _zeta_underflow(bench: _Bench) -> bool:
    return bench.is_right(lambda on: torch.special.zeta(on.tensor([2, 1000, 2]), on.tensor([1, 1, 1000]))) and bool(
        torch.special.zeta(bench.tensor([95, 1000]), bench.tensor([7, 7])).cpu().isnan().all()
    )


def _eig_overwrites(bench: _Bench) -> bool:
    values = torch.tensor([[2.0, 1, 0], [1, 5, 2], [1, 3, 9]], device=_CPU)

    def eigenvalues(x: Tensor) -> Tensor:
        found: Tensor = torch.linalg.eigvals(x) if "eigvals" in bench.op else torch.linalg.eig(x)[0]
        return found.cpu().real.sort().values

    by_rows, by_columns = bench.tensor(values), bench.tensor(values.T.contiguous()).T
    expected = eigenvalues(bench.reference.tensor(values))
    are_right = all(bench.is_close(eigenvalues(x), expected) for x in (by_rows, by_columns))
    return are_right and bench.is_close(by_rows, values) and not bench.is_close(by_columns, values)


_WITNESSES: dict[str, Callable[[_Bench], bool]] = {
    "out-strides-ignored": _out_strides,
    "avg-pool-out-strides": _out_strides,
    "avg-pool-channels-last-padding": _shifted_pool_gradient,
    "batch-norm-bias-without-weight": _bias_without_weight,
    "batch-norm-strided-statistics": _strided_statistics,
    "batch-norm-with-update-contiguous": _update_wants_contiguous,
    "rnn-noncontiguous-weight": _rnn_weight,
    "channel-shuffle-view": _shuffle_view,
    "aminmax-keepdim": _aminmax_keepdim,
    "antialias-empty-batch": _antialias_empty,
    "antialias-shared-memory": _antialias_shared_memory,
    "attention-mask-only-gradient": _mask_only_gradient,
    "float32-one-sixth": _one_sixth,
    "half-mean-count-overflow": _mean_count,
    "grid-sample-half-coordinates": _half_coordinates,
    "zeta-underflow-nan": _zeta_underflow,
    "eig-overwrites-input": _eig_overwrites,
}
