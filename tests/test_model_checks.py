"""The `amd` fixture's checks, each on a healthy device and on a broken one."""

import pytest

CHECKS = """
import dataclasses, random, unittest, warnings
import numpy, pytest, torch
from torch import nn
import pytest_amdgpu
from pytest_amdgpu.backends.sim import open_device as plant

@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    extra: dict

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2))
        self.head, self.side = nn.Linear(32, 4), nn.Tanh()

    def forward(self, x, scale=1.0):
        hidden = self.body(x * scale)
        return Output(self.head(hidden), {"side": [self.side(hidden)], "best": hidden.argmax(1)})

class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32), nn.Hardtanh()
        nn.init.constant_(self.up.weight, 9000)

    def forward(self, x):
        return self.down(self.up(x.abs().to(self.up.weight.dtype)).to(x.dtype))

torch.manual_seed(0)
X = torch.randn(16, 32)
fails = lambda text: pytest.raises(AssertionError, match=text)

@pytest.fixture(autouse=True)
def healthy_again():
    yield
    plant("")

@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_percent_is_named(amd, dtype):
    make, batch = lambda: Net().to(dtype), {"x": X.to(dtype), "scale": 2.0}
    amd.assert_matches_cpu(make, batch, backward=True)
    plant("scale=1.01@tanh")
    with fails(r"aten::tanh in side is 1"):
        amd.assert_matches_cpu(make, batch)
    plant("scale=1.01@gelu_backward")
    amd.assert_matches_cpu(make, batch)
    with fails(r"aten::gelu_backward in body.2 .*backward"):
        amd.assert_matches_cpu(make, batch, backward=True)

def test_tied_weights_stay_tied(amd):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    amd.assert_matches_cpu(model, X, backward=True)

def test_a_wrong_copy_shows_in_the_output(amd):
    plant("scale=1.1@copy if rank=1")
    with fails(r"output.logits is"):
        amd.assert_matches_cpu(lambda: Net().eval(), X)

def test_nothing_of_the_users_changes(amd):
    model, batch = Net(), X.clone()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    torch.backends.cuda.matmul.allow_tf32 = True
    states = lambda: (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist(),
                      torch.is_warn_always_enabled(), list(warnings.filters), torch.backends.cuda.matmul.allow_tf32)
    was = states()
    step = lambda: torch.rand(3, device=amd.device) * random.random() * numpy.random.rand(700).sum()
    with amd.no_cpu_fallback():
        amd.assert_matches_cpu(lambda: model, batch, backward=True)
        amd.assert_fp16_safe(model, batch)
        amd.assert_no_leak(step, warmup=2, steps=8)
        assert amd.benchmark(step, items=3).items_per_second > 0
    assert states() == was and model.training and torch.equal(batch, X)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert all(p.grad is None and p.is_cpu and p.dtype == torch.float32 for p in model.parameters())

def test_overflow_is_named_though_the_output_is_finite(amd):
    with fails(r"up gives NaN or infinity where float32 peaks at \\d+,\\d+"):
        amd.assert_fp16_safe(Loud, X)
    def keeping_float32(model):
        model.register_buffer("marker", torch.ones(1).half())
        return model
    amd.assert_fp16_safe(Loud, X, half=keeping_float32)

def test_a_wrong_op_is_reported_beside_an_overflow(amd):
    plant("scale=1.1@sigmoid")
    with fails(r"1.up gives NaN or infinity .* The first wrong op: aten::sigmoid in 0"):
        amd.assert_fp16_safe(nn.Sequential(nn.Sigmoid(), Loud()), X)

def test_a_synchronize_that_does_not_wait_is_noted(amd):
    plant("queue_unfinished=0.05@sin")
    assert amd.benchmark(lambda: torch.ones(3, device=amd.device).sin()).step_seconds >= 0.05

@pytest.mark.parametrize("signal", ["warning", "silent"])
def test_fallbacks_are_counted_with_their_line(amd, signal):
    plant(f"fall_back={signal}@sin,cos")
    x = torch.ones(3, device=amd.device)
    with amd.no_cpu_fallback(allow=["sin", "aten::cos"]):
        with fails(r"aten::sin, 2 calls, from test_checks.py:\\d+\\.$"), amd.no_cpu_fallback(allow=["aten::cos"]):
            x.sin().cos().sin()
    with fails("aten::sin"), amd.no_cpu_fallback(), warnings.catch_warnings():
        warnings.simplefilter("ignore" if signal == "silent" else "always")
        x.sin()

def test_the_users_profiler_and_warnings_still_work(amd):
    with pytest.warns(UserWarning, match="mine"), amd.no_cpu_fallback():
        with torch.profiler.profile() as profile:
            torch.ones(3, device=amd.device).sin()
        warnings.warn("mine")
    assert "aten::sin" in {event.name for event in profile.events()}

def test_a_leak_is_traced_to_its_line(amd):
    model, x, kept = nn.Linear(4, 4).to(amd.device), torch.ones(4, device=amd.device), []
    def step(keep):
        loss = model(x).sum()
        loss.backward()
        kept.append(keep(loss))
    amd.assert_no_leak(lambda: step(torch.Tensor.item), warmup=2, steps=8)
    with fails(r"8 more tensors in 8 steps, such as float32\\[\\] on sim:0 with grad_fn, made at test_checks.py:\\d+"):
        amd.assert_no_leak(lambda: step(lambda loss: loss), warmup=2, steps=8)

def test_the_benchmark_waits_for_the_device(amd):
    from pytest_amdgpu.backends.sim.work_queue import WorkQueue
    plant("queue=0.05@sin")
    amd.benchmark(lambda: [torch.ones(3, device=amd.device).sin()])
    assert WorkQueue.seconds == 0

def test_info(amd):
    assert (amd.info.backend, amd.info.evidence, amd.info.versions["torch"]) == ("sim", "simulated", torch.__version__)
    assert amd.info.capabilities["bfloat16"] and not amd.info.capabilities["flash_attention"]

def test_mistakes_are_named(amd):
    with pytest.raises(TypeError, match="make_model has to be"):
        amd.assert_matches_cpu(lambda: None, X)
    with pytest.raises(TypeError, match="no float16"):
        amd.assert_fp16_safe(Net, X, half=Net)

class Plain(unittest.TestCase):
    def test_function(self):
        plant("scale=1.01@gelu")
        with self.assertRaisesRegex(AssertionError, "aten::gelu"):
            pytest_amdgpu.assert_matches_cpu(Net, X)
"""


@pytest.mark.end_to_end
def test_the_checks_pass_on_a_healthy_device_and_name_each_fault(pytester, run_pytest, read_matrix):
    pytester.makepyfile(test_checks=CHECKS)
    result = run_pytest("--amd-backend=sim")
    result.assert_outcomes(passed=16)
    result.stdout.fnmatch_lines(["*benchmark: 3 tests*"])
    cells = {cell["name"].partition("::")[2]: cell for cell in read_matrix()["cells"]}
    assert {cell["suite"] for cell in cells.values()} == {"models"}
    assert cells["test_nothing_of_the_users_changes"]["metrics"]["samples_per_second"] > 0
    assert cells["test_a_leak_is_traced_to_its_line"]["status"] == "leak"
    assert cells["test_a_synchronize_that_does_not_wait_is_noted"]["notes"][0].startswith("synchronize() returns")
    assert cells["Plain::test_function"]["metrics"]["first_wrong_module"] == "body.2"


def test_the_marker_and_the_option_apply_to_unchanged_tests(pytester, run_pytest):
    pytester.makepyfile(
        """
        import pytest, torch

        def test_own_device(): torch.ones(2, device="sim").sin()
        def test_allowed_by_option(amd_device): torch.ones(2, device=amd_device).cos()
        @pytest.mark.amd_no_cpu_fallback(allow=["sin"])
        def test_allowed_by_marker(amd_device): torch.ones(2, device=amd_device).sin()
        @pytest.mark.amd_no_cpu_fallback(alow=["sin"])
        def test_typo(): pass
        """
    )
    options = ("--amd-backend=sim", "--amd-no-cpu-fallback", "--amd-allow-fallback=cos")
    result = run_pytest(*options, faults="fall_back@sin,cos")
    result.assert_outcomes(passed=2, failed=1, errors=1)
    result.stdout.fnmatch_lines_random(["E*CPU fallback aten::sin, 1 call, from test_*.py:3.", "*its one argument is*"])


def test_the_functions_work_in_a_script_and_skip_under_unittest(pytester, monkeypatch):
    script = pytester.makepyfile(
        """
        import torch, unittest, pytest_amdgpu

        class Test(unittest.TestCase):
            def test(self): pytest_amdgpu.assert_matches_cpu(torch.nn.Tanh, torch.ones(3))

        unittest.main()
        """
    )
    assert "OK (skipped=1)" in pytester.runpython(script).stderr.str()
    monkeypatch.setenv("PYTEST_AMDGPU_BACKEND", "sim")
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "scale=1.01@tanh")
    assert "CheckFailed: The first wrong op: aten::tanh" in pytester.runpython(script).stderr.str()
