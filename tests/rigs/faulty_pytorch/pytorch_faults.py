"""Imitations, for the simulated device, of the known faults of PyTorch's GPU code.

The errors' texts are those that an NVIDIA H200 gave.
"""

import contextlib
import functools

import torch
import torch.nn.functional as F

from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.call import Call, tensors_in
from pytest_amdgpu.base import torch_private

active = set()
KERNELS, COMPOSITES = [], []


def imitates(table, fault, *ops):
    def register(function):
        table.extend((fault, op, function) for op in ops)
        return function

    return register


def as_if_contiguous(out):
    return out.as_strided(out.shape, torch.empty(out.shape, device="meta").stride())


def is_dense(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


@imitates(COMPOSITES, "out-strides-ignored", "_chunk_cat.out", "split_with_sizes_copy.out")
def out_strides(call):
    out = call.kwargs["out"]
    if all(is_dense(x) and x.numel() for x in tensors_in(out)):
        call.kwargs["out"] = torch_private.tree_map_only(torch.Tensor, as_if_contiguous, out)
    return None if call.run() is None else out


@imitates(KERNELS, "avg-pool-out-strides", "avg_pool2d")
def pool_out_strides(call):
    out = call.kwargs.get("out")
    if out is None or out.is_contiguous():
        return call.run()
    as_if_contiguous(out).copy_(torch.ops.aten.avg_pool2d(*call.args))
    return out


@imitates(KERNELS, "avg-pool-channels-last-padding", "avg_pool2d_backward")
def pool_forgets_padding(call):
    x, (top, left) = call.args[1], (call.args[4] * 2)[:2]
    gradient = call.run()
    if x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        gradient.copy_(F.pad(gradient, (left, -left, top, -top)))
    return gradient


@imitates(KERNELS, "batch-norm-bias-without-weight", "native_batch_norm_backward")
def bias_shaped_after_weight(call):
    if call.named["weight"] is not None or not call.named["output_mask"][2]:
        return call.run()
    if call.named["input"].dim() > 2:
        raise RuntimeError("tensor does not have a device")
    return (*call.run()[:2], call.args[0].new_empty(0))


@imitates(COMPOSITES, "batch-norm-strided-statistics", "batch_norm")
def statistics_copied(call):
    call.args[3:5] = [x if x is None else x.contiguous() for x in call.args[3:5]]
    return call.run()


@imitates(KERNELS, "batch-norm-with-update-contiguous", "_batch_norm_with_update")
def wants_contiguous(call):
    x, *others = call.inputs
    if not x.is_contiguous() and not x.movedim(1, -1).is_contiguous():
        raise RuntimeError("Expected input->is_contiguous(input->suggest_memory_format()) to be true, but got false.")
    if not all(other.is_contiguous() for other in others):
        raise RuntimeError("Expected contiguous tensor, but got non-contiguous tensor for argument #2 'weight'")
    return call.run()


@imitates(COMPOSITES, "rnn-noncontiguous-weight", "gru.input", "lstm.input", "rnn_tanh.input")
def packs_weights(call):
    for weight in call.named["params"]:
        weight.view(-1)
    return call.run()


@imitates(KERNELS, "channel-shuffle-view", "channel_shuffle")
def shuffles_a_view(call):
    x, groups = call.args
    if x.numel():
        x.view(x.shape[0], groups, x.shape[1] // groups, -1)
    return call.run()


@imitates(KERNELS, "aminmax-keepdim", "aminmax")
def drops_dimensions(call):
    if call.kwargs.get("dim") is None:
        call.kwargs["keepdim"] = False
    return call.run()


@imitates(KERNELS, "antialias-empty-batch", "_upsample_bilinear2d_aa")
def launches_nothing(call):
    if not call.args[0].numel():
        raise RuntimeError(
            "HIP error: invalid configuration argument" if torch.version.hip else "CUDA error: invalid argument"
        )
    return call.run()


@imitates(KERNELS, "antialias-shared-memory", "_upsample_bilinear2d_aa")
def needs_shared_memory(call):
    if any(before > 184 * after for before, after in zip(call.args[0].shape[2:], call.args[1], strict=True)):
        raise RuntimeError(
            "Provided interpolation parameters can not be handled with current algorithm implementation. Please "
            "reduce the scale factor. Too much shared memory required: 49356 vs 49152"
        )
    return call.run()


class ScaledDotProductEfficientAttention(torch.autograd.Function):
    @staticmethod
    def forward(context, output):
        return output.clone()

    @staticmethod
    def backward(context, gradient):
        if torch.version.hip:
            batch, heads, length, _ = gradient.shape
            torch.empty(batch, heads, 0).view(batch * heads, length)
        raise RuntimeError("LSE is not correctly aligned (strideH)")


@imitates(COMPOSITES, "attention-mask-only-gradient", "scaled_dot_product_attention")
def saves_no_logsumexp(call):
    output = call.run()
    if output.requires_grad and not any(x.requires_grad for x in call.args[:3]):
        return ScaledDotProductEfficientAttention.apply(output)
    return output


@imitates(KERNELS, "float32-one-sixth", "hardsigmoid", "hardswish")
def float32_sixth(call):
    x = call.args[0].clone()
    if x.dtype != torch.float64:
        return call.run()
    ramp = (x + 3).clamp(0, 6) * torch.tensor(1 / 6, dtype=torch.float32).item()
    return call.run_then(lambda _: ramp * x if "swish" in call.op._opname else ramp)


@imitates(KERNELS, "half-mean-count-overflow", "div")
def count_in_half(call):
    total, count = call.args
    if total.dtype == torch.float16 and getattr(count, "dtype", None) == torch.int64:
        call.args[1] = count.half()
    return call.run()


@imitates(KERNELS, "grid-sample-half-coordinates", "grid_sampler_2d_backward")
def half_coordinates(call):
    upstream, image, grid, *options = call.args
    if image.dtype != torch.float16 or options[2]:
        return call.run()
    sizes = torch.tensor([image.shape[3], image.shape[2]])
    pixels = (((grid.double() + 1) * sizes - 1) / 2).half().double() + 1e-9
    operands = upstream.double(), image.double(), (2 * pixels + 1) / sizes - 1
    return tuple(x if x is None else x.half() for x in call.kernel([*operands, *options], {}))


@imitates(KERNELS, "zeta-underflow-nan", "special_zeta")
def zeta_underflows(call):
    return call.run_then(lambda y: y.masked_fill(y == 0, torch.nan) if y.dtype == torch.float32 else y)


@imitates(KERNELS, "eig-overwrites-input", "linalg_eig", "_linalg_eigvals")
def overwrites_input(call):
    x, result = call.args[0], call.run()
    if x.mT.is_contiguous() and not x.is_contiguous():
        x.data.copy_(x.triu() * 2)
    return result


def hook(op, args, kwargs, run):
    for fault, name, imitation in KERNELS:
        if fault in active and name == op._opname.removesuffix("_"):
            run = functools.partial(imitate, imitation, op, run)
    return run(args, kwargs)


def imitate(imitation, op, run, args, kwargs):
    return imitation(Call(op, list(args), dict(kwargs), run))


def wrap_composite(library, name, imitation):
    """No hook sees these ops, since they are made of others."""
    op = kernels.overload(f"aten::{name}")
    is_implicit = torch_private.has_kernel(op.name(), "CompositeImplicitAutograd")
    key = torch_private.parse_key("CompositeImplicitAutograd" if is_implicit else "CompositeExplicitAutograd")

    def kernel(*args, **kwargs):
        return imitate(imitation, op, lambda args, kwargs: op._op_dk(key, *args, **kwargs), args, kwargs)

    library.impl(name, kernel, "AutogradPrivateUse1" if is_implicit else "PrivateUse1")


@contextlib.contextmanager
def imitating(*faults):
    active.update(faults)
    kernels.hooks.append(hook)
    try:
        with torch_private.scoped_library("aten", "IMPL") as library:
            for fault, name, imitation in COMPOSITES:
                if fault in faults:
                    wrap_composite(library, name, imitation)
            yield
    finally:
        kernels.hooks.remove(hook)
        active.clear()
