"""A model that meets several faults has each of them reported, whatever the first one does to those behind it."""

import pytest
import torch
from torch import nn

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.sim import open_device as plant
from pytest_amdgpu.checks.model_parity import compare_with_cpu
from pytest_amdgpu.checks.op_problems import further_problems
from pytest_amdgpu.checks.parity import check_each_op
from pytest_amdgpu.checks.parity_wording import parity_outcome

plant("")  # on collection: autograd learns of no device after the first backward pass
X = torch.linspace(-2, 2, 48).reshape(6, 8)
OPS = ("sin", "tanh", "cos", "sigmoid", "exp", "atan", "erf")


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        for name in (*OPS, "tanh"):
            x = getattr(torch, name)(x)
        return (x - 0.5).relu_() + 1


@pytest.fixture(autouse=True)
def healthy_again():
    yield
    plant("")


def compare(faults, model=None, batch=X, backward=True):
    backend = registry.create("sim")
    backend.device = plant(faults)
    parity = compare_with_cpu(model or Chain(), batch, backend.device, backward, check_each_op)
    return parity, further_problems("matches_cpu", parity, backend)


@pytest.mark.parametrize("first", ["scale=1.1", "zeros", "scale=nan", "wrong_shape"])
def test_a_wrong_op_hides_none_behind_it_and_blames_no_other(first):
    parity, further = compare(f"{first}@sin; scale=1.1@tanh,sigmoid_backward", backward=first != "wrong_shape")
    kinds = [outcome.kind for outcome in (parity_outcome(parity), *further)]
    backward = [] if first == "wrong_shape" else ["aten::sigmoid_backward (backward)", "aten::sin (backward)"]
    assert kinds == ["aten::sin (forward)", "aten::tanh (forward)", *backward]
    assert {(each.status, each.family, each.code) for each in further} == {("mismatch", "matches_cpu", "wrong_op")}


def test_a_wrong_op_does_not_cover_for_one_that_gives_another_dtype():
    parity, further = compare("scale=1.1@sin; wrong_dtype@erf", backward=False)
    assert [each.kind for each in (parity_outcome(parity), *further)] == ["aten::sin (forward)", "aten::erf (forward)"]
    assert "is torch.float64, and should be torch.float32" in further[0].detail


def test_the_message_names_them_all():
    parity, _ = compare(f"scale=1.1@{','.join(OPS)}")
    assert all(f"aten::{name} " in parity_outcome(parity).detail for name in OPS)


def test_ops_that_raise_hide_none_before_or_behind_them():
    parity, further = compare(
        "scale=1.1@addmm,atan; unsupported@tanh,relu; raise@sigmoid_backward; spoil@tanh_backward"
    )
    assert {(each.status, each.kind) for each in further} == {
        ("mismatch", "aten::addmm (forward)"),
        ("unsupported", "aten::tanh (forward)"),
        ("mismatch", "aten::atan (forward)"),
        ("unsupported", "aten::relu_ (forward)"),
        ("error", "aten::sigmoid_backward (backward)"),
        ("mismatch", "aten::tanh_backward (backward)"),
    }
    with pytest.raises(NotImplementedError) as raised:
        parity_outcome(parity)
    assert all(each.kind.partition(" ")[0] in raised.value.__notes__[0] for each in further)


def test_a_model_that_catches_an_exception_is_checked_on_its_other_path():
    class Careful(nn.Module):
        def forward(self, x):
            try:
                return x.tanh()
            except NotImplementedError:
                return 2 * (2 * x).sigmoid() - 1

    parity, further = compare("unsupported@tanh; scale=1.1@sigmoid", Careful(), backward=False)
    assert (parity_outcome(parity).kind, further) == ("aten::sigmoid (forward)", [])


def test_the_models_own_mistake_blames_no_op():
    parity, further = compare("", batch=X[:, :5])
    assert "cannot be multiplied" in str(parity.error)
    assert not further


def test_a_fused_kernel_is_checked_beside_another_wrong_op():
    model = nn.Sequential(nn.Tanh(), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    parity, further = compare("scale=1.1@tanh,_transformer_encoder_layer_fwd", model, X[None], backward=False)
    assert [each.kind for each in further] == ["aten::_transformer_encoder_layer_fwd (forward)"]
    assert len(parity.ops.wrong_ops) == 2


def test_each_op_is_a_problem_of_the_tests_cell(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        """
        import torch
        from torch import nn

        def test_wrong(amd): amd.assert_matches_cpu(nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.ones(3))
        def test_raises(amd): amd.assert_matches_cpu(nn.Sequential(nn.SiLU(), nn.Tanh()), torch.ones(3))
        """
    )
    result = run_pytest("--amd-backend=sim", faults="scale=1.1@tanh,sigmoid; unsupported@silu")
    result.stdout.fnmatch_lines(["E*aten::silu in 0 raises NotImplementedError*", "E*aten::tanh in 1 is 10% off*"])
    problems = {
        cell["name"].partition("::")[2]: {(each["status"], each["kind"]) for each in cell["problems"] if each["family"]}
        for cell in read_matrix()["cells"]
    }
    assert problems == {
        "test_wrong": {("mismatch", "aten::tanh (forward)"), ("mismatch", "aten::sigmoid (forward)")},
        "test_raises": {("unsupported", "aten::silu (forward)"), ("mismatch", "aten::tanh (forward)")},
    }
