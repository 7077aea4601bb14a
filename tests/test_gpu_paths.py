"""The check of each op, on the simulated device while it takes a GPU's paths."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker
from pytest_amdgpu.numerics.tracing import OpRecorder

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
PRECISIONS = ("float32", "float16", "bfloat16", "autocast")
FLASH, EFFICIENT, CUDNN = (f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn"))


@pytest.fixture(autouse=True)
def plain_device_afterwards():
    torch.manual_seed(0)
    yield
    open_device("", paths="")


class Transformer(nn.Module):
    shape = (2, 12, 32)

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.TransformerEncoderLayer(32, 4, 32, dropout, batch_first=True)
        self.norm, self.project = nn.RMSNorm(32), nn.Linear(32, 96)
        self.bias = nn.Parameter(torch.randn(4, 12, 12))

    def forward(self, x):
        q, k, v = self.project(self.norm(self.first(x))).unflatten(-1, (12, 8)).transpose(1, 2).chunk(3, 1)
        biased = functional.scaled_dot_product_attention(q, k, v, self.bias, scale=0.5)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            grouped = functional.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        return biased + grouped


class Convolutional(nn.Sequential):
    shape = (4, 3, 10, 10)

    def __init__(self):
        first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        super().__init__(*first, nn.GroupNorm(2, 8), nn.Dropout(0.2), nn.ConvTranspose2d(8, 4, 2))


class Recurrent(nn.Module):
    shape = (3, 5, 6)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = nn.GRU(8, 8, bias=False, bidirectional=True), nn.RNN(16, 8, nonlinearity="relu")
        self.projecting, self.cell = nn.LSTM(8, 8, proj_size=4), nn.GRUCell(4, 8)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(self.lstm(x)[0], [5, 3, 2], batch_first=True)
        padded = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0]
        return self.cell(self.projecting(self.rnn(padded)[0])[1][0][0])


def check(make, precision="float32", faults="", paths="rocm", run=lambda model, x: model(x)):
    device = open_device(faults, paths=paths)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model = make()
    x = torch.randn(model.shape).to(device, dtype).requires_grad_()
    tracker = ModuleTracker(model.to(device, dtype))
    with tracker.attached(), OpChecker(tracker) as checker:
        with torch.autocast("sim", torch.float16, enabled=precision == "autocast"):
            output = run(model, x)
        if output.requires_grad:
            output.backward(torch.randn(output.shape).to(device, output.dtype))
    return checker


def verdict(checker):
    return [str(wrong) for wrong in checker.wrong_ops], dict(checker.unchecked)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", [Transformer, Convolutional, Recurrent])
@pytest.mark.parametrize("paths", ["rocm", "cuda"])
def test_a_sound_device_passes_with_every_op_checked(paths, model, precision):
    checker = check(model, precision, paths=paths)
    assert verdict(checker) == ([], {})
    assert checker.checked > 15


HALF, NOT_BFLOAT16, FLOAT32_WEIGHTS = PRECISIONS[1:], ("float32", "float16", "autocast"), ("float32", "autocast")
KERNELS = [
    ("rocm", Transformer, FLASH, HALF),
    ("rocm", Transformer, EFFICIENT, PRECISIONS),
    ("cuda", Transformer, CUDNN, HALF),
    ("rocm", Transformer, "_fused_rms_norm", PRECISIONS),
    ("rocm", Transformer, "native_layer_norm", PRECISIONS),
    ("rocm", Convolutional, "miopen_batch_norm", FLOAT32_WEIGHTS),
    ("cuda", Convolutional, "cudnn_batch_norm", FLOAT32_WEIGHTS),
    ("rocm", Convolutional, "native_batch_norm", ("float16", "bfloat16")),
    ("rocm", Convolutional, "native_group_norm", PRECISIONS),
    ("rocm", Recurrent, "miopen_rnn", NOT_BFLOAT16),
    ("cuda", Recurrent, "_cudnn_rnn", PRECISIONS),
    ("rocm", Recurrent, "_thnn_fused_lstm_cell", PRECISIONS),
    ("rocm", Recurrent, "_thnn_fused_gru_cell", PRECISIONS),
]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("paths", "model", "kernel", "precision"), [(*row[:3], precision) for row in KERNELS for precision in row[3]]
)
def test_three_percent_in_a_kernel_is_named(paths, model, kernel, precision, phase):
    if phase == "backward":
        kernel += "_backward_impl" if "lstm" in kernel else "_backward"
    wrong = check(model, precision, f"scale=1.03@{kernel}", paths).wrong
    assert (wrong.op, wrong.phase) == (f"aten::{kernel}", phase)
    assert wrong.error == pytest.approx(0.03, abs=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("kernel", "module"),
    [("miopen_convolution", "0"), ("miopen_depthwise_convolution", "4"), ("miopen_convolution_transpose", "7")],
)
def test_a_librarys_convolution_is_named_by_the_op_that_it_runs_beneath(kernel, module, precision):
    checker = check(Convolutional, precision, f"scale=1.03@{kernel}")
    assert [(wrong.op, wrong.module) for wrong in checker.wrong_ops] == [("aten::convolution", module)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_attention_with_dropout_is_checked_like_any_other(precision):
    def make():
        return Transformer(dropout=0.2)

    kernel = EFFICIENT if precision == "float32" else FLASH
    assert verdict(check(make, precision)) == ([], {})
    for name in (kernel, f"{kernel}_backward"):
        assert ("first.self_attn", f"aten::{name}") in {
            (wrong.module, wrong.op) for wrong in check(make, precision, f"scale=1.03@{name}").wrong_ops
        }
    assert check(make, precision, f"ignore=dropout_p@{kernel}").wrong.op == f"aten::{kernel}"


def test_finding_the_dropout_mask_leaves_the_random_numbers_as_they_were():
    x = torch.randn(1, 2, 20, 8).to(open_device("", paths="rocm"))
    draws = []
    for mode in (contextlib.nullcontext(), OpChecker(ModuleTracker(None))):
        torch.manual_seed(1)
        with mode:
            functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        draws.append(torch.rand(3).tolist())
    assert draws[0] == draws[1]


def test_attention_whose_mask_cannot_be_found_is_reported():
    checker = check(lambda: Transformer(dropout=0.2), faults=f"unseeded@{EFFICIENT}")
    assert not checker.wrong
    assert {op for op, _ in checker.unchecked} == {f"aten::{EFFICIENT}", f"aten::{EFFICIENT}_backward"}


def offloaded(model, x):
    hooks = lambda saved: (saved.cpu(), saved.device), lambda packed: packed[0].to(packed[1])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        return model(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        offloaded,
    ],
    ids=["reentrant", "recomputed", "offloaded"],
)
@pytest.mark.parametrize(("model", "kernel"), [(Recurrent, "_thnn_fused_gru_cell"), (Transformer, "_fused_rms_norm")])
def test_a_backward_finds_its_forward_however_the_saved_tensors_travel(run, model, kernel):
    assert verdict(check(model, run=run)) == ([], {})
    assert check(model, faults=f"scale=1.03@{kernel}_backward", run=run).wrong.op == f"aten::{kernel}_backward"


@pytest.mark.parametrize(
    ("model", "kernel"), [(Transformer, EFFICIENT), (Convolutional, "miopen_batch_norm"), (Recurrent, "miopen_rnn")]
)
def test_inference_mode_hides_no_kernel(model, kernel):
    run = torch.inference_mode()(lambda model, x: model(x))
    assert verdict(check(model, run=run)) == ([], {})
    assert check(model, faults=f"scale=1.03@{kernel}", run=run).wrong.op == f"aten::{kernel}"


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_pytorch_ocls_saved_values_pass(precision):
    def with_loss(model, x):
        return functional.cross_entropy(model(x).flatten(1), torch.arange(4, device=x.device))

    assert verdict(check(Convolutional, precision, paths="opencl", run=with_loss)) == ([], {})
    for kernel in ("native_batch_norm_backward", "nll_loss_backward"):
        assert check(Convolutional, precision, f"scale=1.03@{kernel}", "opencl", with_loss).wrong.op.endswith(kernel)


def test_dropout_between_recurrent_layers_leaves_the_first_layer_checked():
    def make():
        model = Recurrent()
        model.lstm.dropout = 0.5
        return model

    def run(model, x):
        return model.lstm(x)[0]

    checker = check(make, run=run)
    assert not checker.wrong
    assert [op for op, _ in checker.unchecked] == ["aten::miopen_rnn", "aten::miopen_rnn_backward"]
    assert check(make, faults="scale=1.03@miopen_rnn", run=run).wrong.op == "aten::miopen_rnn"


def kernels_of(function):
    with OpRecorder() as recorder:
        function()
    return {op.removeprefix("aten::") for op in recorder.ops if "attention" in op}


def test_the_choice_of_kernel_follows_sdpa_kernel_and_ends_with_the_paths():
    x = torch.randn(1, 2, 4, 8).to(open_device("", paths="rocm"), torch.float16)

    def attend():
        functional.scaled_dot_product_attention(x, x, x)

    assert kernels_of(attend) == {FLASH}
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert kernels_of(attend) == {EFFICIENT}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        attend()
    open_device("", paths="")
    assert kernels_of(attend) == set()


def test_the_environment_chooses_the_paths(monkeypatch):
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_PATHS", "rocm")
    x = torch.randn(1, 2, 4, 8).to(open_device(""))
    assert kernels_of(lambda: functional.scaled_dot_product_attention(x, x, x)) == {EFFICIENT}
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_PATHS", "rcom")
    with pytest.raises(SetupError, match="rocm"):
        open_device("")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("offset", "spread", "gradient"), [(6, 0.5, 1), (0, 6, 1), (1, 1, 1e-4)])
def test_attentions_backward_may_cancel_saturate_and_underflow(offset, spread, gradient, dtype):
    def run(faults):
        device = open_device(faults, paths="rocm")
        q, k, v, upstream = torch.randn(4, 2, 2, 96, 32)
        given = [x.to(device, dtype).requires_grad_() for x in (q * spread, k * spread + offset, v + offset)]
        with OpChecker(ModuleTracker(None)) as checker:
            functional.scaled_dot_product_attention(*given).backward((upstream * gradient).to(device, dtype))
        return checker

    assert verdict(run("")) == ([], {})
    if gradient == 1:  # otherwise float16's gradients are denormal, and may be flushed
        assert run(f"scale=1.03@{FLASH}_backward").wrong.op == f"aten::{FLASH}_backward"


def test_a_norm_whose_gradient_cancels_to_nothing_passes():
    x = torch.randn(5, 1).to(open_device("", paths="rocm")).requires_grad_()
    with OpChecker(ModuleTracker(None)) as checker:
        functional.rms_norm(x, [1], eps=1e-12).backward(x.detach().cos())
    assert verdict(checker) == ([], {})
