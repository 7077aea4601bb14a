"""A model that amplifies rounding passes with a note, and faults that no single op shows still fail."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.end_to_end

RIG = Path(__file__).parent / "rigs/conforming_gpu"
MODELS = """
import pytest, torch
from torch import nn
from pytest_amdgpu.backends.sim import kernels, open_device as plant

class Chaotic(nn.Sequential):
    def __init__(self, depth=24):
        super().__init__(*(nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh()) for _ in range(depth)))
        for layer in self:
            nn.init.normal_(layer[0].weight, std=1.0)

class Buckets(nn.Module):
    "Like T5's positions: powers of two lie exactly on the edges."
    def __init__(self, choose=lambda x: x.long()):
        super().__init__()
        self.choose, self.table, self.out = choose, nn.Embedding(8, 32), nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def forward(self, x):
        return self.out(x + self.table(self.choose(torch.arange(1.0, 65, device=x.device).log2())))

class Experts(nn.Module):
    "The router's scores come in pairs that nearly tie."
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4, bias=False), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.router.weight.data[1::2] = self.router.weight.data[::2] * (1 + 1e-7)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(1).topk(1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen[:, 0] == number).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, (expert(x[rows]).tanh() * shares[rows]).to(x.dtype))
        return mixed, chosen

X = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
fails = lambda text: pytest.raises(AssertionError, match=text)

def changing(name, change):
    def hook(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname == name:
            change(result)
        return result
    kernels.hooks.insert(0, hook)

@pytest.fixture(autouse=True)
def conforming(amd):
    torch.manual_seed(0)
    before = list(kernels.hooks)
    changing("log2", lambda y: y.copy_(y.nextafter(torch.zeros(()))))  # an ulp off, even where the CPU is exact
    yield
    kernels.hooks[:] = before

@pytest.fixture
def watched(monkeypatch):
    "Whether each op is being checked. A kernel can't tell, since torch leaves the mode to call it."
    from pytest_amdgpu.checks import model_parity
    now, check = [], model_parity._check_ops
    monkeypatch.setattr(model_parity, "_check_ops", lambda *args: (now.append(1), check(*args), now.clear())[1])
    return now

def test_chaotic(amd):
    amd.assert_matches_cpu(Chaotic, X, backward=True)

@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_chaotic_in_half(amd, dtype):
    amd.assert_matches_cpu(Chaotic(8).to(dtype), X.to(dtype), backward=True)

@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_chaotic_under_autocast(amd, dtype):
    with torch.autocast("sim", dtype):
        amd.assert_matches_cpu(Chaotic(8), X, backward=True)

@pytest.mark.parametrize("choose", [
    lambda x: x.long(),
    lambda x: x.floor_().long(),
    lambda x: (x // 1).to(torch.long),
    lambda x: (x[:, None] >= torch.arange(7, device=x.device)).sum(1),
    lambda x: torch.bucketize(x, torch.arange(7.0, device=x.device), right=True),
], ids=["long", "floor_", "floordiv", "compare", "bucketize"])
def test_buckets(amd, choose):
    amd.assert_matches_cpu(Buckets(choose), X, backward=True)

def test_experts(amd):
    amd.assert_matches_cpu(Experts, X, backward=True)

def test_experts_that_tie(amd):
    changing("topk", lambda result: result[1].bitwise_xor_(1))
    amd.assert_matches_cpu(Experts().bfloat16(), X.bfloat16(), backward=True)

def test_experts_on_a_device_that_never_repeats_itself(amd):
    changing("mm", lambda y: y.mul_(1 + 2e-7 * torch.randn(y.shape)))
    amd.assert_matches_cpu(Experts, X, backward=True)

def test_an_output_whose_length_depends_on_a_choice(amd):
    class Select(Buckets):
        def forward(self, x):
            return x[torch.arange(1.0, 65, device=x.device).log2() >= 5]
    amd.assert_matches_cpu(Select, X)

SENSITIVE = pytest.mark.parametrize("make", [Chaotic, Buckets, Experts])

@SENSITIVE
def test_fault_that_hides_from_the_check_of_each_op(amd, make, watched):
    changing("tanh", lambda y: watched or y.mul_(1.01))
    with fails("Rounding does not explain that"):
        amd.assert_matches_cpu(make, X)

@pytest.mark.parametrize("make", [Buckets, Experts])
def test_fault_in_the_compared_run_only(amd, make, watched, monkeypatch):
    from pytest_amdgpu.checks import model_parity
    measure, over = model_parity.measure_sensitivity, []
    monkeypatch.setattr(model_parity, "measure_sensitivity", lambda *args: over.append(1) or measure(*args))
    changing("tanh", lambda y: watched or over or y[:2].zero_())
    with fails("Rounding does not explain that: output"):
        amd.assert_matches_cpu(make, X)

@pytest.mark.parametrize("make", [Buckets, Experts])
def test_fault_hidden_in_backward(amd, make, watched):
    changing("tanh_backward", lambda y: watched or y.mul_(1.2))
    with fails("Rounding does not explain that: the vector of all gradients"):
        amd.assert_matches_cpu(make, X, backward=True)

@SENSITIVE
def test_fault_in_a_transfer(amd, make, watched):
    changing("copy_", lambda y: not watched and y.shape == X.shape and torch.equal(y, X) and y.mul_(1.01))
    with fails("Rounding does not explain that"):
        amd.assert_matches_cpu(make, X)

def test_fault_in_a_choice(amd, watched):
    changing("topk", lambda result: watched or result[1][:4].add_(2).remainder_(4))
    with fails("Rounding does not explain that"):
        amd.assert_matches_cpu(Experts, X)

def test_fault_that_only_tips_choices(amd, watched):
    changing("log2", lambda y: watched or y.mul_(1 - 5e-4))
    with fails("input 1 of call 1 to `long` is 0.05% off"):
        amd.assert_matches_cpu(Buckets, X)

def test_fault_below_each_ops_limit_that_adds_up(amd):
    model = nn.Sequential(Buckets(), *(nn.LeakyReLU(0.9) for _ in range(30)))
    plant("scale=1.00008@leaky_relu")
    with fails(r"^Against the CPU.*Rounding does not explain that: the output of \\d+ is"):
        amd.assert_matches_cpu(model, X)

def test_fault_in_the_models_code_for_this_device(amd):
    class TwoPaths(nn.Module):
        def forward(self, x):
            return x if x.is_cpu else x * 1.01
    with fails("Rounding does not explain that: the output of 0 is 1% off"):
        amd.assert_matches_cpu(nn.Sequential(TwoPaths(), Chaotic()), X)

def test_fault_of_the_model_in_half_precision_is_still_a_finding(amd):
    with fails("Keep the model's most sensitive modules in float32"):
        amd.assert_fp16_safe(lambda: Chaotic(8), X)
"""


def test_sensitive_models_pass_with_figures_and_hidden_faults_fail(pytester, run_pytest, read_matrix, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(RIG), prepend=os.pathsep)
    pytester.makepyfile(test_models=MODELS)
    run_pytest("--amd-backend=conforming_gpu:sim").assert_outcomes(passed=29)
    cells = {cell["name"].partition("::")[2]: cell for cell in read_matrix()["cells"]}
    notes = {name: " ".join(cell["notes"]) for name, cell in cells.items() if not name.startswith("test_fault")}
    assert [name for name, note in notes.items() if "The model is sensitive to rounding" not in note] == []
    assert re.search(r"is [\d.]+% off.*rounding alone moves it by [\d.]+%", notes["test_chaotic"])
    assert "tips 6 of its choices, first in call 1 to `long`" in notes["test_buckets[long]"]
    assert "comparing says little" in notes["test_chaotic_under_autocast[dtype1]"]
    assert "`topk`" in notes["test_experts"]


def test_the_gradient_of_a_complex_product_is_no_alarm(pytester, run_pytest, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(RIG), prepend=os.pathsep)
    pytester.makepyfile("""
        import torch

        class Product(torch.nn.Linear):
            def forward(self, x): return (x @ self.weight).abs()

        def test_it(amd):
            model, x = Product(6, 6, bias=False, dtype=torch.cfloat), torch.randn(3, 6, dtype=torch.cfloat)
            amd.assert_matches_cpu(model, x, backward=True)
    """)
    run_pytest("--amd-backend=conforming_gpu:sim").assert_outcomes(passed=1)
