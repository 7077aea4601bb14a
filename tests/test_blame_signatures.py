"""Each signature knows its own issue, and no other."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.checks.blame.matcher import Matcher, known_issue_in, known_issue_raised
from pytest_amdgpu.checks.blame.signatures import SIGNATURES
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES

spec = importlib.util.spec_from_file_location("faults", Path(__file__).parent / "rigs/faulty_pytorch/pytorch_faults.py")
faults = importlib.util.module_from_spec(spec)
spec.loader.exec_module(faults)
aten = torch.ops.aten

KERNELS = {
    "out-strides-ignored": "copy,cat",
    "avg-pool-out-strides": "avg_pool2d",
    "avg-pool-channels-last-padding": "avg_pool2d_backward",
    "batch-norm-bias-without-weight": "native_batch_norm_backward",
    "batch-norm-strided-statistics": "native_batch_norm",
    "batch-norm-with-update-contiguous": "_batch_norm_with_update",
    "rnn-noncontiguous-weight": "_thnn_fused_*_cell,tanh",
    "channel-shuffle-view": "channel_shuffle",
    "aminmax-keepdim": "aminmax",
    "antialias-empty-batch": "_upsample_bilinear2d_aa",
    "antialias-shared-memory": "_upsample_bilinear2d_aa",
    "attention-mask-only-gradient": "_softmax_backward_data",
    "float32-one-sixth": "hardsigmoid,hardswish",
    "half-mean-count-overflow": "div",
    "grid-sample-half-coordinates": "grid_sampler_2d_backward",
    "zeta-underflow-nan": "special_zeta",
    "eig-overwrites-input": "linalg_eig,_linalg_eigvals",
}
each_fault = pytest.mark.parametrize(
    ("fault", "op"),
    [pytest.param(fault, op, id=f"{fault.id}-{op}") for fault in KNOWN_ISSUES.values() for op in fault.ops],
)


@pytest.fixture
def device():
    yield open_device("")
    open_device("")


def is_present(issue, device, dtype, op):
    return Matcher(issue, device, dtype, op).is_present


def test_each_record_has_a_signature_that_fits_it():
    assert list(SIGNATURES) == list(KNOWN_ISSUES)
    for issue in KNOWN_ISSUES.values():
        signature = SIGNATURES[issue.id]
        assert issue.is_silent == bool(signature.repair) == bool(signature.wrong_in), issue.id
        assert bool(issue.refusal) == bool(signature.raised_by), issue.id
        assert {*signature.wrong_in.values(), *signature.raised_by.values()} <= {"", *issue.ops}, issue.id
        assert all(hasattr(aten, name) for name in signature.wrong_in), issue.id


def dtypes_of(fault):
    names = fault.dtypes or ("float32", "float64", "float16", "bfloat16")
    if fault.id.startswith(("eig", "antialias")):
        names = names[:2]
    if fault.id.startswith(("out-strides", "channel", "aminmax")):
        names += ("int64", "bool")
    return [getattr(torch, name) for name in names]


@each_fault
def test_a_probe_tells_its_fault_from_a_sound_device(fault, op, device):
    assert [dtype for dtype in dtypes_of(fault) if is_present(fault, device, dtype, op)] == []
    with faults.imitating(fault.id):
        assert [dtype for dtype in dtypes_of(fault) if not is_present(fault, device, dtype, op)] == []


@each_fault
def test_a_probe_is_not_fooled_by_another_fault(fault, op, device):
    dtype = dtypes_of(fault)[0]
    with faults.imitating(*KNOWN_ISSUES.keys() - {fault.id}):
        assert not is_present(fault, device, dtype, op)
    for other in ("raise@{}", "zeros@{}", "scale=1.01@{}", "raise@{} if transposed", "spoil@{} if channels_last"):
        open_device(other.format(KERNELS[fault.id]))
        assert not is_present(fault, device, dtype, op), other


@each_fault
def test_a_probe_refuses_a_second_fault_on_top_of_its_own(fault, op, device):
    effects = {"batch-norm-strided-statistics": "skip_update", "eig-overwrites-input": "zeros"}
    open_device(f"{effects.get(fault.id, 'scale=1.05')}@{KERNELS[fault.id]}")
    with faults.imitating(fault.id):
        assert not is_present(fault, device, dtypes_of(fault)[0], op)


def test_a_wrong_aten_call_needs_both_the_trigger_and_the_probe(device):
    x = torch.ones(1, 2, 4, 4, device=device)
    last, one = x.contiguous(memory_format=torch.channels_last), x[0, :, 0, 0]

    def pool(image, padding):
        return aten.avg_pool2d_backward.default, (x, image, [3, 3], [1, 1], [padding] * 2, False, True, None)

    def norm(weight):
        return aten.native_batch_norm_backward.default, (x, x, weight, None, None, one, one, True, 1e-5, [True] * 3)

    def divide(count):
        return aten.div.Tensor, (one.half(), torch.tensor(count).to(device))

    calls = [
        ("avg-pool-channels-last-padding", pool(last, 1)),
        (None, pool(last, 0)),
        (None, pool(x, 1)),
        ("batch-norm-bias-without-weight", norm(None)),
        (None, norm(one)),
        ("float32-one-sixth", (aten.hardswish_.default, (x.double(),))),
        (None, (aten.hardswish.default, (x,))),
        ("half-mean-count-overflow", divide(70_000)),
        (None, divide(7)),
        ("zeta-underflow-nan", (aten.special_zeta.other_scalar, (one * 200, 7))),
        ("zeta-underflow-nan", (aten.special_zeta.self_scalar, (200, one * 7))),
        (None, (aten.channel_shuffle.default, (x.mT, 2))),  # that fault raises, so it explains no wrong result
    ]

    def blamed():
        return [getattr(known_issue_in(op, args, {}, device), "id", None) for _, (op, args) in calls]

    assert set(blamed()) == {None}
    with faults.imitating(*KNOWN_ISSUES):
        assert blamed() == [expected for expected, _ in calls]


def raised_by(program):
    with pytest.raises(RuntimeError) as caught:
        program()
    return caught.value


@pytest.mark.parametrize("hip", [None, "7.2"])
def test_an_exception_is_blamed_only_if_the_faulty_op_raised_it(device, hip, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)  # the imitations then use ROCm's words
    x = torch.ones(4, 4, 2, 3, device=device)
    bias, mask = torch.ones(4, device=device, requires_grad=True), torch.ones(2, 2, device=device, requires_grad=True)
    layer = torch.nn.GRU(3, 5).to(device)
    layer.weight_ih_l0.data = layer.weight_ih_l0.data.T.contiguous().T
    programs = {
        "channel-shuffle-view": lambda: torch.nn.ChannelShuffle(2)(x.mT),
        "rnn-noncontiguous-weight": lambda: layer(x[0]),
        "batch-norm-bias-without-weight": lambda: F.instance_norm(x, bias=bias).sum().backward(),
        "antialias-empty-batch": lambda: F.interpolate(x[:0], (2, 2), mode="bilinear", antialias=True),
        "attention-mask-only-gradient": lambda: F.scaled_dot_product_attention(x, x, x, mask).sum().backward(),
        None: lambda: F.channel_shuffle(x, 2).mT.view(-1),
    }
    with faults.imitating(*KNOWN_ISSUES):
        errors = [raised_by(program) for program in programs.values()]
        assert [getattr(known_issue_raised(error, device), "id", None) for error in errors] == list(programs)
        assert not known_issue_raised(raised_by(lambda: torch.reshape(x[:0], (2, 3))), device)
    assert not any(known_issue_raised(error, device) for error in errors)
