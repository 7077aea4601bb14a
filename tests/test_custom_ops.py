"""amd.check_op."""

import pytest

TESTS = """
import pytest, torch
from torch.nn import functional as F
from pytest_amdgpu.backends.sim import open_device as plant

ROWS = [(torch.randn(6, 40), torch.rand(40))]

def norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

def reference(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)

class Swish(torch.autograd.Function):
    slip = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, upstream):
        s = ctx.saved_tensors[0].sigmoid()
        return upstream * s * (1 + ctx.saved_tensors[0] * (1 - s)) * Swish.slip

@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_ops_pass(amd, dtype):
    amd.check_op(norm, [(x.to(dtype), weight.to(dtype)) for x, weight in ROWS], reference)
    amd.check_op(Swish, [(torch.randn(5, 7, dtype=dtype),)])

def test_a_wrong_gradient(amd, monkeypatch):
    monkeypatch.setattr(Swish, "slip", 1.001)
    with pytest.raises(AssertionError, match="Swish fails for the samples, backward: the gradient of x0"):
        amd.check_op(Swish, [(torch.randn(5, 7),)], F.silu)

def test_a_kernel_that_assumes_its_layout(amd):
    def doubled(x):
        return 2 * x.as_strided([x.numel()], [1]).view(x.shape)
    with pytest.raises(AssertionError, match="doubled fails for layout"):
        amd.check_op(doubled, [(torch.arange(12).view(3, 4),)], lambda x: 2 * x)

def test_a_kernel_that_covers_one_block(amd):
    def total(x):
        return x[..., :128].sum(-1)
    with pytest.raises(AssertionError, match=r"The smallest case: total\\(float32\\[\\d+, 129\\]"):
        amd.check_op(total, [(torch.randn(3, 8),)], lambda x: x.sum(-1))

def test_the_devices_own_fault_with_no_reference(amd):
    plant("spoil@rsqrt if length=64")
    with pytest.raises(AssertionError, match="norm fails for shapes"):
        amd.check_op(norm, ROWS)
    plant("")

def test_a_kernel_may_refuse_other_cases_and_have_no_gradient(amd):
    def kernel(x):
        assert x.is_contiguous()
        return x.detach() + 1
    amd.check_op(kernel, [(torch.randn(3, 8),)], lambda x: x + 1)
    with pytest.raises(AssertionError, match="No output requires a gradient"):
        amd.check_op(kernel, [(torch.randn(3, 8, requires_grad=True),)], lambda x: x + 1)

@pytest.mark.parametrize("samples", [[], torch.ones(2), [torch.ones(2)], [(1, 2)]])
def test_bad_samples(amd, samples):
    with pytest.raises(TypeError, match="list of argument tuples"):
        amd.check_op(torch.sin, samples)

def test_an_op_that_the_cpu_cannot_run_needs_a_reference(amd):
    def kernel(x):
        assert not x.is_cpu
    with pytest.raises(TypeError, match="Give reference="):
        amd.check_op(kernel, ROWS)
"""


@pytest.mark.end_to_end
def test_custom_ops_get_layouts_sizes_and_gradients(pytester, run_pytest, read_matrix):
    pytester.makepyfile(TESTS)
    run_pytest("--amd-backend=sim", "--durations=5").assert_outcomes(passed=12)
    notes = " ".join(note for cell in read_matrix()["cells"] for note in cell["notes"])
    assert "It refuses some cases (layout" in notes
    assert "Not checked: gradients" in notes
