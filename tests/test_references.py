"""The references, against kernels that owe nothing to the simulated device's and that save other values."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def seed():
    open_device("")  # torch can't add a device after its first backward, and other tests need this one
    torch.manual_seed(0)


class Answering(PlainDispatchMode):
    """Stands in for a device's kernels."""

    def __init__(self, calls):
        super().__init__()
        self.calls = list(calls)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.calls and self.calls[0][0] in (func, func.overloadpacket):
            return self.calls.pop(0)[2]
        return func(*args, **(kwargs or {}))


def judge(*calls):
    """Each call is an op, its arguments, what a device answers, and perhaps keywords. Gives the wrong ops' names."""
    with Answering(calls), OpChecker(ModuleTracker(None)) as checker:
        for op, args, _, *keywords in calls:
            op(*args, **dict(*keywords))
    assert not checker.unchecked
    assert checker.checked == len(calls)
    return [wrong.op.removeprefix("aten::") for wrong in checker.wrong_ops]


def holds(op, args, answer, keywords=(), compared=1, after=()):
    """The answer passes, and fails with 3% in any one of its first results."""
    assert judge(*after, (op, args, tuple(answer), keywords)) == []
    for position in range(compared):
        if answer[position] is not None:
            spoiled = list(answer)
            part = answer[position]
            spoiled[position] = [*part[:-1], part[-1] * 1.03] if isinstance(part, list) else part * 1.03
            assert judge(*after, (op, args, tuple(spoiled), keywords)) == [op._qualified_op_name[6:]], position


def with_gradients(function, sources, dtype):
    """The first result, a gradient for it, and those of the sources, worked out in float32."""
    leaves = [source.float().requires_grad_() for source in sources]
    output = function(*leaves)
    upstream = torch.randn(output.shape).to(dtype)
    grads = torch.autograd.grad(output, leaves, upstream.float())
    for source in sources:
        source.requires_grad_(False)
    return output.detach().to(dtype), upstream, [g.to(s.dtype) for g, s in zip(grads, sources, strict=True)]


JUNK = torch.full((3,), math.nan)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def qkv(dtype, queries=7, keys=10, groups=4):
    return [torch.randn(2, heads, length, 8).to(dtype) for heads, length in ((4, queries), *[(groups, keys)] * 2)]


def attend(q, k, v, mask=None, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return aten._scaled_dot_product_attention_math(q, k, v, mask, scale=scale)[0]


def causal(diagonal, queries=7, keys=10):
    return torch.full((queries, keys), -math.inf).triu(1 + diagonal)


@pytest.mark.parametrize("dtype", DTYPES)
def test_flash_attention_has_groups_and_aligns_to_the_last_key(dtype):
    given = qkv(dtype, groups=2)
    out, upstream, grads = with_gradients(lambda *x: attend(*x, causal(3), 0.2), given, dtype)
    rest, scale = (JUNK, None, None, 7, 10, JUNK, JUNK, JUNK), {"scale": 0.2}
    forward = aten._scaled_dot_product_flash_attention
    holds(forward, (*given, 0.0, True), (out, *rest), scale)
    args = upstream, *given, out, JUNK, None, None, 7, 10, 0.0, True, JUNK, JUNK
    holds(aten._scaled_dot_product_flash_attention_backward, args, grads, scale, compared=3)
    assert judge((forward, (*given, 0.0, True), (attend(*given, causal(0).to(dtype), 0.2), *rest), scale))


@pytest.mark.parametrize("dtype", DTYPES)
def test_efficient_attention_has_a_bias_and_aligns_to_the_first_key(dtype):
    given = [*qkv(dtype), torch.randn(2, 4, 7, 10).to(dtype)]
    given[3][0, 0, 2] = -math.inf
    out, upstream, grads = with_gradients(lambda q, k, v, bias: attend(q, k, v, bias + causal(0)), given, dtype)
    holds(aten._scaled_dot_product_efficient_attention, (*given, True, 0.0, True), (out, JUNK, JUNK, JUNK))
    args = upstream, *given, out, JUNK, JUNK, JUNK, 0.0, [True] * 4, True
    holds(aten._scaled_dot_product_efficient_attention_backward, args, grads, compared=4)
    overrideable = "_scaled_dot_product_fused_attention_overrideable"
    holds(getattr(aten, overrideable), (*given, 0.0, True), (out, JUNK, None, None, 7, 10, JUNK, JUNK, JUNK))
    args = upstream, *given, [True] * 4, out, JUNK, None, None, 7, 10, 0.0, True, JUNK, JUNK
    holds(getattr(aten, f"{overrideable}_backward"), args, grads, compared=4)


def test_the_lower_attention_kernels_have_positions_before_heads():
    def by_position(mask):
        return lambda *x: attend(*(each.transpose(1, 2) for each in x), mask).transpose(1, 2)

    given = [x.transpose(1, 2) for x in qkv(torch.float16)]
    window = causal(3) + torch.full((7, 10), -math.inf).tril(0)
    out, upstream, grads = with_gradients(by_position(window), given, torch.float16)
    sizes = {"window_size_left": 2, "window_size_right": 0}
    holds(aten._flash_attention_forward, (*given, None, None, 7, 10, 0.0, False, False), (out, *[JUNK] * 4), sizes)
    args = upstream, *given, out, JUNK, None, None, 7, 10, 0.0, False, JUNK, JUNK
    holds(aten._flash_attention_backward, args, grads, sizes, compared=3)
    out, upstream, grads = with_gradients(by_position(causal(3)), given, torch.float16)
    holds(aten._efficient_attention_forward, (*given, *[None] * 5, 0.0, 2), (out, JUNK, JUNK, JUNK, 7, 10))
    args = upstream, *given, None, out, None, None, 7, 10, JUNK, 0.0, JUNK, JUNK, 2, False
    holds(aten._efficient_attention_backward, args, (*grads, None), compared=3)


@pytest.mark.parametrize(("value", "wrong"), [(0.0, False), (0.7, False), (math.nan, True)])
def test_a_row_that_hides_every_key_with_a_large_bias_has_only_to_be_finite(value, wrong):
    given, bias = qkv(torch.float32), torch.zeros(2, 4, 7, 10)
    bias[:, :, 0] = torch.finfo(torch.float32).min
    out = attend(*given, bias)
    out[:, :, 0] = value
    answer = out, JUNK, JUNK, JUNK
    assert bool(judge((aten._scaled_dot_product_efficient_attention, (*given, bias, False), answer))) == wrong


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("library", ["miopen", "cudnn", "native"])
def test_batch_norm_is_judged_whatever_it_saves(library, dtype):
    x, weight, bias = (torch.randn(4, 16, 5) + 2).to(dtype), torch.randn(16), torch.randn(16)
    out, upstream, grads = with_gradients(
        lambda x, *affine: functional.batch_norm(x, None, None, *affine, True, 0.1, 0.5), [x, weight, bias], dtype
    )
    saved = [JUNK] * (3 if library == "cudnn" else 2)
    holds(getattr(aten, f"{library}_batch_norm"), (x, weight, bias, None, None, True, 0.1, 0.5), (out, *saved))
    args = (x, upstream, weight, None, None, JUNK, JUNK, 0.5, *saved[2:])
    if library == "native":
        args = (upstream, x, weight, None, None, JUNK, JUNK, True, 0.5, [True] * 3)
    holds(getattr(aten, f"{library}_batch_norm_backward"), args, grads, compared=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norms_backward_gets_its_epsilon_from_its_own_forward(dtype):
    x, weight, bias = torch.randn(6, 16).to(dtype), torch.randn(16), torch.randn(16)
    forwards, backwards = [], []
    for epsilon in (0.5, 2.0):
        out, upstream, grads = with_gradients(
            lambda x, *affine, epsilon=epsilon: functional.layer_norm(x, [16], *affine, epsilon),
            [x, weight, bias],
            dtype,
        )
        variance = x.float().var(1) + epsilon
        forwards.append((aten.native_layer_norm, (x, [16], weight, bias, epsilon), (out, JUNK, variance)))
        backwards.append(((upstream, x, [16], JUNK, variance, weight, bias, [True] * 3), grads))
    for args, grads in backwards:
        holds(aten.native_layer_norm_backward, args, grads, compared=3, after=forwards)


NETWORKS = {
    "relu": (0, lambda **options: nn.RNN(3, 4, 2, "relu", **options)),
    "tanh": (1, lambda **options: nn.RNN(3, 4, 2, bias=False, **options)),
    "lstm": (2, lambda **options: nn.LSTM(3, 4, 2, **options)),
    "projecting": (2, lambda **options: nn.LSTM(3, 4, 2, proj_size=2, **options)),
    "gru": (3, lambda **options: nn.GRU(3, 4, 2, **options)),
}


@pytest.mark.parametrize("layout", ["batch_first", "packed"])
@pytest.mark.parametrize("name", NETWORKS)
def test_recurrent_networks_agree_with_torchs_modules(name, layout):
    mode, make = NETWORKS[name]
    packed = layout == "packed"
    module = make(bidirectional=True, batch_first=True)
    x = torch.randn((7, 3) if packed else (3, 5, 3), requires_grad=True)
    sizes = [3, 2, 1, 1] if packed else []
    hidden, cell = (torch.randn(4, 3, size, requires_grad=True) for size in (module.proj_size or 4, 4))
    states = (hidden, cell) if mode == 2 else (hidden,)
    output, last = module(
        nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if packed else x, states if mode == 2 else hidden
    )
    results = [output[0] if packed else output, *(last if mode == 2 else [last])]
    upstream, weights = [torch.randn_like(result) for result in results], list(module.parameters())
    grads = torch.autograd.grad(results, [x, *states, *weights], upstream)
    grads = *[*grads[: 1 + len(states)], None][:3], list(grads[1 + len(states) :])
    with torch.no_grad():
        # cuDNN's float32 is about this far off.
        answer = [*(result * (1 + 1e-5 * torch.randn_like(result)) for result in results), JUNK, JUNK, JUNK][:5]
        first, given = (x, weights, len(weights) // 4), [*states, None][:2]
        options = 2, True, 0.0, True, True, sizes, None
        back = *given, answer[0], *[*upstream, None][:3], mode, 4
        holds(aten._cudnn_rnn, (*first, None, *given, mode, 4, module.proj_size, *options), answer, (), len(results))
        args = *first, JUNK, *back, module.proj_size, *options, JUNK, [True] * 4
        holds(aten._cudnn_rnn_backward, args, grads, compared=4)
        if not module.proj_size:
            holds(aten.miopen_rnn, (*first, *given, mode, 4, *options), answer, compared=len(results))
            holds(aten.miopen_rnn_backward, (*first, JUNK, *back, *options, JUNK, [True] * 4), grads, compared=4)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_long_recurrence_that_rounds_at_every_operation_passes(dtype):
    module, x = nn.LSTM(8, 16).to(dtype), (2 * torch.randn(100, 2, 8)).to(dtype).requires_grad_()
    zeros, weights = torch.zeros(1, 2, 16, dtype=dtype), list(module.parameters())
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        output, (hidden, cell) = module(x)
    upstream = torch.randn_like(output)
    grads = torch.autograd.grad(output, [x, *weights], upstream)
    options = 2, 16, 1, False, 0.0, True, False, [], None
    with torch.no_grad():
        holds(aten.miopen_rnn, (x, weights, 4, zeros, zeros, *options), (output, hidden, cell, JUNK, JUNK))
        args = x, weights, 4, JUNK, zeros, zeros, output, upstream, None, None, *options, JUNK, [True, *[False] * 3]
        holds(aten.miopen_rnn_backward, args, (grads[0], None, None, []))


def test_convolutions_and_products_that_only_gpus_have():
    x, weight, bias, z = torch.randn(2, 4, 7, 7), torch.randn(4, 2, 3, 3), torch.randn(4), torch.randn(2, 4, 3, 3)
    stride, padding, dilation, off = [2, 2], [1, 1], [2, 2], False
    plain = functional.conv2d(x, weight, None, stride, padding, dilation, 2)
    biased, sizes = plain + bias[:, None, None], (stride, dilation, 2)
    transposed = functional.conv_transpose2d(x, weight, None, stride, padding, [1, 0], 2, dilation)
    thin = weight[:, :1]
    depthwise = functional.conv2d(x, thin, bias, stride, padding, dilation, 4)
    a, b = torch.randn(2, 5, 6).half(), torch.randn(2, 6, 3).half()
    calls = [
        (aten.miopen_convolution, (x, weight, bias, padding, *sizes, off, off), biased),
        (aten.cudnn_convolution, (x, weight, padding, *sizes, off, off, off), plain),
        (aten.miopen_convolution_transpose, (x, weight, None, padding, [1, 0], *sizes, off, off), transposed),
        (aten.cudnn_convolution_transpose, (x, weight, padding, [1, 0], *sizes, off, off, off), transposed),
        (aten.miopen_depthwise_convolution, (x, thin, bias, padding, stride, dilation, 4, off, off), depthwise),
        (aten._conv_depthwise2d, (x, thin, [3, 3], bias, stride, padding, dilation), depthwise),
        (aten.miopen_convolution_relu, (x, weight, bias, stride, padding, dilation, 2), biased.relu()),
        (
            aten.cudnn_convolution_add_relu,
            (x, weight, z, 0.5, bias, stride, padding, dilation, 2),
            (biased + z / 2).relu(),
        ),
        (aten._softmax, (a, 1, True), a.float().softmax(1)),
        (aten._log_softmax, (a, 1, True), a.float().log_softmax(1)),
    ]
    if hasattr(aten.mm, "dtype"):
        calls.append((aten.mm.dtype, (a[0], b[0], torch.float32), a[0].float() @ b[0].float()))
        calls.append((aten.bmm.dtype, (a, b, torch.float32), a.float() @ b.float()))
    assert judge(*calls) == []
    assert len(judge(*((op, args, answer * 1.03) for op, args, answer in calls))) == len(calls)


def test_cudnns_grid_sampler():
    given = [torch.randn(2, 3, 5, 5), torch.rand(2, 4, 4, 2) * 2.2 - 1.1]
    out, upstream, grads = with_gradients(lambda *x: functional.grid_sample(*x, align_corners=True), given, DTYPES[0])
    assert judge((aten.cudnn_grid_sampler, given, out)) == []
    assert judge((aten.cudnn_grid_sampler, given, out * 1.03)) == ["cudnn_grid_sampler"]
    holds(aten.cudnn_grid_sampler_backward, (*given, upstream), grads, compared=2)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_total_may_be_rounded_after_each_term(dtype):
    terms, places = (torch.rand(3000, 2) + 1).to(dtype), torch.zeros(3000, dtype=torch.int64)
    totals = torch.stack(list(itertools.accumulate(terms)))
    assert ((totals[-1] / terms.float().sum(0) - 1).abs() > 0.02).all()
    zeros = torch.zeros(1, 2, dtype=dtype)
    assert judge((aten.cumsum, (terms, 0), totals), (aten.index_add, (zeros, 0, places, terms), totals[-1:])) == []
    assert judge((aten.cumsum, (terms[:20], 0), totals[:20] * 1.03)) == ["cumsum"]


def test_embedding_bag_scales_by_frequency_as_a_gpu_does():
    indices, offsets = torch.tensor([3, 1, 3, 0, 3, 1]), torch.tensor([0, 2, 2])

    def bags(weight):
        rows = functional.embedding(indices, weight, scale_grad_by_freq=True)
        return torch.stack([rows[:2].mean(0), torch.zeros(4), rows[2:].mean(0)])

    _, upstream, (grad,) = with_gradients(bags, [torch.randn(5, 4)], torch.float32)
    args = upstream, indices, offsets, JUNK, JUNK, JUNK, 5, True, 1, False, None
    assert judge((aten._embedding_bag_backward, args, grad)) == []
    assert judge((aten._embedding_bag_backward, args, grad * 1.03)) == ["_embedding_bag_backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [True, False])
def test_onednns_lstm_and_the_cpus_attention_are_checked(bias, dtype):
    module = nn.LSTM(8, 8, 2, bias, batch_first=True, bidirectional=True).to(dtype)
    with OpChecker(ModuleTracker(None)) as checker:
        x = module(torch.randn(3, 5, 8).to(dtype))[0].unsqueeze(1)
        functional.scaled_dot_product_attention(x, x, x, is_causal=True).backward(torch.randn_like(x))
    assert (checker.wrong_ops, checker.unchecked) == ([], {})
