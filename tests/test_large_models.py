"""The ways in which the checks save memory and time on a large model must lose no bug."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim import open_device as plant
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks import gradients, model_parity
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker, OpFindings, check_each_op, checker, judging, tensor_lists
from pytest_amdgpu.numerics import compare as judge
from pytest_amdgpu.numerics import policies
from pytest_amdgpu.suites.workloads.named.capacity import require_memory

DEVICE = plant("")  # on collection: autograd learns of no device after the first backward pass
X = torch.linspace(-2, 2, 48).reshape(6, 8)


@pytest.fixture(autouse=True)
def healthy_again():
    hooks = list(kernels.hooks)
    yield
    kernels.hooks[:] = hooks
    plant("")


class Layers(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.checkpoints = checkpoints

    def forward(self, x):
        x = self.first(x).tanh()
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True) if self.checkpoints else self.shared(x)
        return x


def without_ops(model, work):
    return OpFindings((), 0, {})


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("fault", ["", "scale=2@tanh_backward", "scale=nan@tanh_backward"])
def test_gradients_are_judged_without_the_check_of_each_op(fault, checkpoints):
    parity = model_parity.compare_with_cpu(Layers(checkpoints), X, plant(fault), True, without_ops)
    assert str(parity.gap).startswith("the vector of all gradients") if fault else parity.gap is None


def test_right_gradients_are_never_joined_and_the_cpus_never_pile_up(monkeypatch):
    taken, alive = [], []

    def take(source, original=gradients.take_gradient):
        alive.append(sum(earlier() is not None for earlier in taken))
        taken.append(weakref.ref(source.grad) if source.grad is not None else lambda: None)
        return original(source)

    monkeypatch.setattr(gradients, "take_gradient", take)
    monkeypatch.setattr(model_parity, "joined", None)
    assert model_parity.compare_with_cpu(Layers(), X, DEVICE, True, check_each_op).gap is None
    assert alive == [0] * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("last", [1.0, 1.002, 1.5, 1e4, float("inf"), float("nan")])
@pytest.mark.parametrize("scale", [1.0, 1.0005, 1.02])
def test_a_comparison_in_parts_is_that_of_the_whole(monkeypatch, dtype, last, scale):
    expected = torch.randn(1000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected[0], expected[-1] = float("-inf"), 1.0
    actual = (expected * scale).to(dtype)
    actual[-1] = last
    for policy in (policies.one_op(actual), policies.whole_model(1e-3, dtype), judge.Policy(dtype, element=1e-2)):
        whole = judge.compare(actual, expected, policy)
        with monkeypatch.context() as patch:
            patch.setattr(judge, "_AT_ONCE", 64)
            in_parts = judge.compare(actual, expected, policy)
        assert (in_parts.kind, in_parts.index) == (whole.kind, whole.index)
        assert in_parts.error == pytest.approx(whole.error, rel=1e-4)


def check_list(monkeypatch, work, spoil=lambda args: None):
    def hook(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname == "add_":
            spoil(args)
        return result

    monkeypatch.setattr(tensor_lists, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(tensor_lists, "_ELEMENTS_IN_A_GROUP", 1)
    weights, terms = ([(X * (number + side)).to(DEVICE) for number in range(3)] for side in (1, 5))
    kernels.hooks.append(hook)
    with OpChecker(ModuleTracker(None), corrects=True) as found:
        work(weights, terms)
    assert found.unchecked == {}
    return [str(wrong) for wrong in found.wrong_ops]


def test_lists_that_are_too_large_to_copy_are_checked_all_the_same(monkeypatch):
    assert check_list(monkeypatch, torch._foreach_add_) == []
    (wrong,) = check_list(monkeypatch, torch._foreach_add_, lambda args: args[0].mul_(1.01))
    assert wrong.startswith("aten::_foreach_add_.List is 1% off")


def test_a_change_to_such_a_list_is_found(monkeypatch):
    def spoil_the_last(args):
        if args[1][0, 0] == -14:
            args[1][5, 7] = 0

    (wrong,) = check_list(monkeypatch, torch._foreach_add_, spoil_the_last)
    assert "changes its input `other`, which has other values in its tensor 2" in wrong


def test_such_a_list_may_be_the_one_that_is_written(monkeypatch):
    assert check_list(monkeypatch, lambda weights, _: torch._foreach_add_(weights, weights)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_reference_is_computed_before_the_device_is_waited_for(monkeypatch, dtype):
    events = []

    def noting(event, function):
        return lambda *args: events.append(event) or function(*args)

    monkeypatch.setattr(judging, "run_on_cpu", noting("reference", judging.run_on_cpu))
    monkeypatch.setattr(checker, "_effects_on_host", noting("wait", checker._effects_on_host))
    x = X.to(DEVICE, dtype)
    with OpChecker(ModuleTracker(None)) as found:
        x.tanh()
    assert (events, found.checked, found.wrong_ops) == (["reference", "wait"], 1, [])


def test_a_model_that_can_be_checked_but_not_timed_is_told_so(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=24 * 10**6))
    require_memory(lambda: nn.Linear(1000, 1000), is_timed=False)
    with pytest.raises(SetupError, match="--amd-suite=fp16,fallback,memory"):
        require_memory(lambda: nn.Linear(1000, 1000), is_timed=True)
    with pytest.raises(SetupError, match=r"there are 0\. Try it with few layers"):
        require_memory(lambda: nn.Linear(2000, 1000), is_timed=False)
