"""Predictions for DirectML, and from a measured matrix."""

import contextlib
import json
import runpy
import sys

import pytest

from pytest_amdgpu.prediction.handlers import would_be_caught
from pytest_amdgpu.prediction.ledger import Finding, Ledger
from pytest_amdgpu.prediction.profile import Rule
from tools.measure_profile.induction import induce

TESTS = """
import unittest, pytest, torch, pytest_amdgpu, torch_directml
from torch import nn

def train(device, optimizer):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4)).to(device)
    stepper = optimizer(model.parameters(), lr=0.1)
    model(torch.ones(2, 4).to(device)).sum().backward()
    stepper.step()

@pytest.fixture(scope="module")
def shared(dml_device): return torch.ones(2).to(dml_device).lgamma()

def test_clear(dml_device):
    train(dml_device, torch.optim.SGD)
    assert (torch.arange(3.0).to(dml_device) * 2).tolist() == [0, 2, 4]
def test_adam(amd):
    with pytest.raises(AssertionError, match="Predicted: CPU fallback aten::lerp.Scalar_out, 4 calls, from AdamW"):
        with amd.no_cpu_fallback(): train(amd.device, torch.optim.AdamW)
    assert amd.benchmark(lambda: None) is None
def test_warns(shared): pass
def test_warns_too(shared): pass
def test_three_blockers(dml_device):
    x = torch.ones(3, 2, 4).to(dml_device)
    nn.LSTM(4, 4).to(dml_device)(x)
    x.bfloat16()
    x * (x > 0)
def test_handles_a_missing_kernel(dml_device):
    with pytest.raises(NotImplementedError, match="Could not run 'aten::_thnn_fused_gru_cell' .* 'CPU' backend"):
        nn.GRU(4, 4).to(dml_device)(torch.ones(3, 2, 4).to(dml_device))
def test_cannot_catch_an_abort(dml_device):
    try: torch.fft.fft(torch.ones(4).to(dml_device))
    except Exception: pass
def test_modes(dml_device):
    layer, x = nn.Linear(4, 4).to(dml_device), torch.ones(2, 4).to(dml_device)
    with torch.inference_mode(): layer(x)
    with torch.autocast(dml_device.type): layer(x)
def test_newer_op(dml_device): torch.randn_like(torch.ones(3).to(dml_device), generator=torch.Generator())
@pytest.mark.amd_xfail("directml", reason="no conv3d")
def test_expected(dml_device): nn.Conv3d(1, 1, 1).to(dml_device)(torch.ones(1, 1, 2, 2, 2).to(dml_device))
def test_own_device(): torch.ones(2).to(torch_directml.device()).lgamma()
def test_other_backend(rocm_device): pass
def test_wrong_shapes(dml_device):
    x = torch.ones(1, 4, 6, 6).to(dml_device)
    torch.eye(3, device=dml_device), x.median(1), nn.MaxPool2d(3, 2, ceil_mode=True)(x)
    nn.ConvTranspose2d(4, 6, 3, groups=2).to(dml_device)(x)
def test_wrong_ranks(dml_device):
    x = torch.ones(4, 6, 6).to(dml_device)
    x[0].unique(), nn.MaxPool2d(2)(x)
def test_their_sound_neighbours(dml_device):
    x = torch.rand(1, 4, 7, 7).to(dml_device).requires_grad_()
    nn.MaxPool2d(3, 2, ceil_mode=True)(x), nn.ConvTranspose2d(4, 6, 3).to(dml_device)(x)
    x.detach().flatten().unique()
    similarity = torch.cosine_similarity(x, x + 1)
    torch.testing.assert_close(similarity.cpu(), torch.cosine_similarity(x.cpu(), x.cpu() + 1))
    similarity.sum().backward()
class Case(unittest.TestCase):
    def test(self):
        x = torch.ones(2, 3).to(pytest_amdgpu.open_amd().device)
        x.flip(-1)
        x.bfloat16()
"""


def predictions(matrix):
    cells = (cell for cell in matrix["cells"] if "prediction" in cell["metrics"])
    return {c["name"].partition("::")[2]: (c["metrics"]["prediction"], *c["metrics"]["blockers"]) for c in cells}


@pytest.mark.end_to_end
def test_unchanged_tests_get_all_of_their_blockers(pytester, run_pytest, read_matrix):
    pytester.makepyfile(test_mine=TESTS)
    result = run_pytest("--amd-backend=sim-directml")
    result.assert_outcomes(passed=8, failed=6, xfailed=1, skipped=1)
    matrix = read_matrix()
    assert (matrix["evidence"], matrix["environment"]["profile"][:14]) == ("predicted", "torch-directml")
    assert predictions(matrix) == {
        "test_clear": ("no known blocker",),
        "test_adam": ("falls back",),
        "test_own_device": ("falls back",),
        "test_warns": ("falls back",),
        "test_warns_too": ("falls back",),
        "test_three_blockers": ("blocked", "aten::_thnn_fused_lstm_cell", "aten::mul.out", "bfloat16"),
        "test_handles_a_missing_kernel": ("no known blocker",),
        "test_cannot_catch_an_abort": ("blocked", "complex64"),
        "test_modes": ("blocked", "autocast", "inference_mode"),
        "test_newer_op": ("unknown",),
        "test_wrong_shapes": (
            "blocked",
            "aten::convolution_overrideable",
            "aten::eye.m_out",
            "aten::max_pool2d_with_indices",
            "aten::median.dim_values",
        ),
        "test_wrong_ranks": ("blocked", "aten::_unique2", "aten::max_pool2d_with_indices"),
        "test_their_sound_neighbours": ("no known blocker",),
        "test_expected": ("blocked", "aten::convolution_overrideable"),
        "Case::test": ("blocked", "aten::flip", "bfloat16"),
    }
    result.stdout.fnmatch_lines_random(
        [
            "*'aten::lerp.Scalar_out' is not currently supported on the DML backend and will fall back*",
            "*a bfloat16 tensor would end the process* in * tests, from *test_mine.py:25*Workaround: Use float16*",
        ]
    )
    assert " works" not in result.stdout.str()
    assert "samples_per_second" not in json.dumps(matrix)


ONCE = """
import contextlib, unittest, pytest, torch

def refused(device): torch.nn.GRU(4, 4).to(device)(torch.ones(3, 2, 4).to(device))
def effect(name):
    with open("effects", "a") as file: print(name, file=file)
@contextlib.contextmanager
def forgiving():
    try: yield
    except RuntimeError: effect("forgiven")
class Quiet:
    def __enter__(self): pass
    def __exit__(self, *_): return True
def translated(device):
    try: refused(device)
    except RuntimeError as error: raise KeyError from error

def test_blocked(dml_device):
    effect("before")
    try:
        with torch.no_grad(): refused(dml_device)
    except KeyError: pass
    except Exception:
        effect("never")
        raise
    torch.ones(2).to(dml_device).bfloat16()
    effect("after")
def test_own_fallback(dml_device):
    try: refused(dml_device)
    except (KeyError, RuntimeError): effect("fallback")
    with forgiving(): refused(dml_device)
    with Quiet(): refused(dml_device)
    with contextlib.suppress(NotImplementedError): refused(dml_device)
    pytest.raises(NotImplementedError, refused, dml_device)
    unittest.TestCase().assertRaises(NotImplementedError, refused, dml_device)
    try: translated(dml_device)
    except KeyError: pass
def test_caught_then_blocked(dml_device):
    with pytest.raises(NotImplementedError): refused(dml_device)
    torch.ones(2).to(dml_device).bfloat16()
def test_let_through(dml_device):
    try: refused(dml_device)
    except RuntimeError as error:
        if "out of memory" not in str(error): raise
def test_skips_too_late(dml_device):
    refused(dml_device)
    pytest.skip()
@pytest.mark.xfail(raises=NotImplementedError, strict=True)
def test_expected(dml_device): refused(dml_device)
class Case(unittest.TestCase):
    @unittest.expectedFailure
    def test(self): refused(__import__("torch_directml").device())
"""


def test_a_blocked_test_runs_once_and_what_it_catches_is_no_blocker(pytester, run_pytest, read_matrix):
    pytester.makepyfile(test_mine=ONCE)
    result = run_pytest("--amd-backend=sim-directml")
    result.assert_outcomes(passed=1, failed=4, xfailed=2)
    assert (pytester.path / "effects").read_text().split() == ["before", "after", "fallback", "forgiven"]
    found, gru = predictions(read_matrix()), "aten::_thnn_fused_gru_cell"
    assert found["test_blocked"] == ("blocked", gru, "bfloat16")
    assert found["test_own_fallback"] == ("no known blocker",)
    assert found["test_caught_then_blocked"] == ("blocked", "bfloat16")
    assert found["test_let_through"] == found["test_skips_too_late"] == found["test_expected"] == ("blocked", gru)
    result.stdout.fnmatch_lines(
        [">*with torch.no_grad(): refused(dml_device)", "E*NotImplementedError: Could not run*"]
    )


def test_running_or_importing_a_script_catches_nothing(pytester):
    pytester.syspathinsert()
    script = pytester.makepyfile(asks=f"from {would_be_caught.__module__} import *; said = would_be_caught(KeyError)")
    assert not runpy.run_path(str(script))["said"]
    assert not runpy.run_module("asks", alter_sys=True)["said"]
    assert not __import__("asks").said
    with contextlib.suppress(KeyError):
        said = runpy.run_path(str(script))["said"]
    assert said


@pytest.mark.end_to_end
def test_a_measured_matrix_is_a_profile_for_tests_and_scripts(pytester, run_pytest, read_matrix):
    faults = "unsupported@sin; fall_back@cos; scale=2@tanh; abort@exp if empty"
    ops = ("--amd-ops=sin,cos,tanh,exp,neg", "--amd-dtypes=fp32", "--amd-cases=opinfo,shapes", "--amd-depth=quick")
    run_pytest("--amd-backend=sim", "--amd-suite=ops", *ops, "-k", "forward", "--amd-report=nightly", faults=faults)
    pytester.makepyfile(
        test_mine="""
        import pytest, torch

        @pytest.mark.parametrize("name", ["sin", "cos", "tanh", "exp", "neg", "erf"])
        def test(amd_device, name): getattr(torch.ones(3).to(amd_device), name)()
        def test_empty(amd_device): torch.ones(0).to(amd_device).exp()
        def test_dtype(amd_device): torch.ones(3).half().to(amd_device).neg()
        def step(device): torch.ones(3).to(device).sin().cos().tanh()
        def script(): torch.ones(3).cos()
        """
    )
    run_pytest("--amd-backend=sim", "--amd-profile=nightly/matrix.json").assert_outcomes(passed=5, failed=3)
    assert predictions(read_matrix()) == {
        "test[sin]": ("blocked", "aten::sin"),
        "test[cos]": ("falls back",),
        "test[tanh]": ("blocked", "aten::tanh"),
        "test[exp]": ("no known blocker",),
        "test[neg]": ("no known blocker",),
        "test[erf]": ("unknown",),
        "test_empty": ("blocked", "aten::exp"),
        "test_dtype": ("unknown",),
    }
    predict = (sys.executable, "-m", "pytest_amdgpu", "predict", "--profile", "nightly")
    result = pytester.run(*predict, "test_mine:step", "test_mine.py:script")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["Predicted from *: 1 blocked, 1 unknown", "*aten::sin*", "*aten::tanh*", "*aten::cos*CPU*"]
    )

    (pytester.path / "cut.json").write_text(json.dumps({**read_matrix("nightly"), "complete": False}))
    for file, message in (("cut.json", "is incomplete"), ("amd-report", "is itself a prediction")):
        result = run_pytest("--amd-backend=sim", f"--amd-profile={file}")
        assert (result.ret, message in result.stderr.str()) == (4, True)


def test_reasons_are_listed_by_cause():
    ledger = Ledger()
    for number in range(300):
        ledger.note(Finding("fallback", f"op{number}", f"op{number}", "would run on the CPU"))
    for op in ("first", "second", "second"):
        ledger.note(Finding("crash", op, op, "would end the process: no {op}", "Avoid it."))
    ledger.note(Finding("crash", "third", "third", "would end the process: bad {op}"))
    reasons = ledger.outcome(stopped=False, finished=True).metrics["reasons"]
    assert [reason.partition(", from")[0] for reason in reasons] == [
        "first and second would end the process: no ... (3 calls",
        "third would end the process: bad third (1 call",
        "op0, op1, op2, op3 and 296 more would run on the CPU (300 calls",
    ]


@pytest.mark.parametrize("limit", ["b", "c"])
def test_a_rule_is_the_shortest_condition_that_nothing_contradicts(limit):
    fault = Rule("op", (), "raises", "no")
    calls = ["ab", "abc", "ac", "ad", "bd", "cd"]
    results = {("op", frozenset(call)): {fault if {"a", limit} <= set(call) else None} for call in calls}
    assert [rule.when for rule in induce(results)] == [("a", limit)]
