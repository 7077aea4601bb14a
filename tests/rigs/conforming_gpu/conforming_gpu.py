"""The simulated device, differing from the CPU in the ways that a correct GPU may. No cell may fail on it.

Use it as `--amd-backend=conforming_gpu:sim`.
"""

import itertools
import math

import numpy
import torch

from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.backends.sim.call import Call, tensors_in
from pytest_amdgpu.base.trees import map_leaves

NARROW = (torch.float32, torch.float16, torch.bfloat16)
NEVER_ROUND = {"copy", "set", "resize", "fill", "zero", "cat", "where", "_local_scalar_dense", "nextafter"}
# They may be off even where the dtype holds the true result, as for cos(1e-12) or the mean of three numbers.
APPROXIMATED = {"sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "erf", "sigmoid", "rsqrt", "mean"}
SCAN_STEPS = {"cumsum": torch.add, "cumprod": torch.mul, "_logcumsumexp": torch.logaddexp}
IN_NUMPY = {torch.add: numpy.add, torch.mul: numpy.multiply, torch.logaddexp: numpy.logaddexp}


def dirty_memory(call):
    result = call.run()
    result.untyped_storage().fill_(0xFF if result.dtype != torch.bool else 1)
    return result


def own_random_stream(call):
    torch.rand(3)
    return call.run()


def naive_cumsum(tensor, dim):
    return torch.from_numpy(numpy.cumsum(tensor.float().numpy(), axis=dim, dtype=numpy.float32))


def sequential_sum(call):
    """One float32 accumulator, from the last element to the first."""
    x, result = call.args[0], call.run()
    if x.dtype not in NARROW or result.dtype != x.dtype or x.numel() < 2 or call.written:
        return result
    dims = [dim % x.dim() for dim in call.named.get("dim") or range(x.dim())]
    rows = x.movedim(dims, list(range(-len(dims), 0))).reshape(result.numel(), -1)
    total = naive_cumsum(rows.flip(1), 1)[:, -1] / (rows.shape[1] if call.op._opname == "mean" else 1)
    return result.copy_(total.reshape(result.shape))


def scan_in_own_dtype(call):
    """As PyTorch's GPU kernels: one element after another along an outer dim, and in blocks along the last."""
    x, dim, result = call.args[0].clone(), call.args[1], call.run()
    if result.dtype not in NARROW or x.numel() < 2:
        return result
    step, rows = SCAN_STEPS[call.op._opname.removesuffix("_")], x.to(result.dtype).movedim(dim, 0).contiguous()
    if dim % x.dim() == x.dim() - 1:
        scan_in_blocks(rows, step)
    elif rows.dtype == torch.bfloat16:  # which numpy lacks
        rows = torch.stack(list(itertools.accumulate(rows.unbind(), step)))
    else:
        with numpy.errstate(all="ignore"):
            rows = torch.from_numpy(IN_NUMPY[step].accumulate(rows.numpy()))
    return result.copy_(rows.movedim(0, dim))


def scan_in_blocks(rows, step):
    total = None
    for block in rows.split(1024):
        if total is not None:
            block[0] = step(block[0], total)
        for level in range((len(block) - 1).bit_length()):
            targets = (torch.arange(len(block)) >> level & 1).nonzero()[:, 0]
            block[targets] = step(block[targets], block[(targets >> level << level) - 1])
        total = block[-1]


def rounded_mean(call):
    """A norm's mean is an ulp off, in what it saves and in what it subtracts."""
    result = output, mean, inverse_deviation = call.run()
    x, weight = call.args[0], call.named.get("weight")
    if x.dtype == torch.float32 and call.named["training"] and x.numel() > x.shape[1] > 0:
        error = torch.nextafter(mean, 2 * mean) - mean
        mean += error
        shift = error * inverse_deviation * (1 if weight is None else weight)
        output -= shift.reshape(-1, *[1] * (x.dim() - 2))
    return result


def reversed_product(call):
    # Beneath a dispatch mode, flip would ignore a pending conjugation.
    left, right = (x.resolve_conj() for x in call.args[-2:])
    call.args[-2:] = left.flip(-1), right.flip(max(right.dim() - 2, 0))
    return call.run()


def reversed_scatter(call):
    """With a repeated index, the other writer wins, and sums come in the other order."""
    _, dim, index, source, *_ = call.args
    if isinstance(source, torch.Tensor) and index.dim() and source.dim() and index.numel():
        by_rows = call.op._opname.startswith("index")
        call.args[2:4] = (
            index.flip(0 if by_rows else dim),
            source.narrow(dim, 0, index.shape[0 if by_rows else dim]).flip(dim),
        )
    return call.run()


def other_ties(call):
    x, named = call.args[0], call.named
    if named.get("stable") or x.dim() == 0 or x.numel() == 0:
        return call.run()
    dim = named.get("dim", -1)
    call.args[0] = x.flip(dim)
    values, indices = call.run()
    indices.neg_().add_(x.shape[dim] - 1)
    if named.get("sorted") is False:
        values.copy_(values.flip(dim))
        indices.copy_(indices.flip(dim))
    return values, indices


def on_a_dense_copy(call):
    """The CPU's own median is wrong along an expanded axis."""
    call.args[0] = call.args[0].contiguous()
    return call.run()


def with_dense_parameters(call):
    """Some of the CPU's norms ignore the strides of their weights and statistics."""
    call.args[:] = [x.contiguous() if isinstance(x, torch.Tensor) and x.dim() == 1 else x for x in call.args]
    return call.run()


def other_signs(call):
    result = call.run()
    name = call.op._opname
    columns, rows = {"_linalg_svd": (0, 2), "linalg_qr": (0, 1)}.get(name, (1, None))
    if result[columns].dim() > 1 and result[columns].numel():
        result[columns][..., 0].neg_()
        if rows is not None and result[rows].numel():
            result[rows][..., 0, :].neg_()
    return result


def widen(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.double() if value.dtype in NARROW else value.clone()


def an_ulp_or_two(call, run):
    """Moves every result that had to be rounded."""
    name = call.op._opname.removesuffix("_")
    if not any(tensor.dtype in NARROW for tensor in call.inputs) or name in NEVER_ROUND:
        return run(call)
    if call.named.get("p") == math.inf:  # a maximum, which backward looks for again among the same rounded terms
        return run(call)
    if name in ("scatter", "index_copy") and not call.named.get("reduce"):  # another writer's value is not rounded
        return run(call)
    widened = map_leaves(widen, (call.args, call.kwargs))
    result = run(call)
    try:
        exact = call.kernel(*widened)
    except (RuntimeError, ValueError):  # the kernel takes no float64
        return result
    for found, wide in zip(tensors_in(result), tensors_in(exact), strict=False):
        if found.dtype in NARROW and found.shape == wide.shape and found.numel() and not found._is_zerotensor():
            rounded = (found != wide) | (name in APPROXIMATED and found.dtype == torch.float32)
            if name == "exp":  # C requires exp(0) to be exactly 1
                rounded &= wide != 1
            rounded &= found.isfinite() & (found.abs() > torch.finfo(found.dtype).tiny)
            rounded &= found.abs() < torch.finfo(found.dtype).max / 2
            bits = found.view(torch.int32 if found.dtype == torch.float32 else torch.int16)
            steps = bits % 5 - 2 if found.dtype == torch.float32 else bits % 3 - 1
            if rounded.any():
                bits += steps * rounded
    return result


DIFFERENCES = {
    **dict.fromkeys(("empty", "empty_strided"), dirty_memory),
    **dict.fromkeys(("sum", "mean"), sequential_sum),
    **dict.fromkeys(SCAN_STEPS, scan_in_own_dtype),
    "native_batch_norm": rounded_mean,
    **dict.fromkeys(("median", "nanmedian"), on_a_dense_copy),
    **dict.fromkeys(("native_group_norm", "native_batch_norm_backward"), with_dense_parameters),
    **dict.fromkeys(("mm", "bmm", "dot", "addmm", "baddbmm", "addmv"), reversed_product),
    **dict.fromkeys(("scatter", "scatter_add", "index_add", "index_copy"), reversed_scatter),
    **dict.fromkeys(("sort", "topk", "kthvalue"), other_ties),
    **dict.fromkeys(("_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_qr"), other_signs),
}


def differ(op, args, kwargs, run):
    call = Call(op, list(args), kwargs, run)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return own_random_stream(call)
    difference = DIFFERENCES.get(op._opname.removesuffix("_"), Call.run)
    return difference(call) if difference is dirty_memory else an_ulp_or_two(call, difference)


open_device()
kernels.hooks.append(differ)
