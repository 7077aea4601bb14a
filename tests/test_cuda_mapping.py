"""The mapping of `cuda`, against what CUDA does. Most of its tests are in `programs/written_for_cuda.py`."""

from pathlib import Path

import pytest

from pytest_amdgpu.report import mapped_calls

pytestmark = pytest.mark.end_to_end

PROGRAMS = Path(__file__).with_name("programs")


def test_every_name_and_every_way_to_a_device(pytester, run_pytest):
    pytester.makepyfile(test_mine=(PROGRAMS / "written_for_cuda.py").read_text("utf-8"))
    result = run_pytest("--amd-backend=sim", "--amd-as-cuda", "--tb=short")
    assert result.ret == pytest.ExitCode.OK
    assert result.parseoutcomes()["passed"] > 20


def test_kernels_in_other_modules_see_the_real_device(pytester, run_pytest):
    pytester.makepyfile(
        my_backend="import my_registration",
        my_registration="""
        import torch
        from my_kernels import negate
        from pytest_amdgpu.backends.sim import open_device

        open_device()
        library = torch.library.Library("aten", "IMPL")
        library.impl("add.out", lambda x, y, alpha=1, out=None: out.copy_(x.cpu() + alpha * y.cpu()), "PrivateUse1")
        library.impl("neg", negate, "PrivateUse1")
        """,
        my_kernels="import my_helpers\ndef negate(x): return (-my_helpers.on_host(x)).to(x.device)",
        my_helpers="def on_host(x): return x.cpu() if x.device.type == 'sim' else x",
        test_mine="""
        import torch
        def test_it():
            x = -torch.ones(2).cuda()
            assert (x.device.type, x.tolist()) == ("cuda", [-1, -1])
        """,
    )
    run_pytest("--amd-backend=my_backend:sim", "--amd-as-cuda").assert_outcomes(passed=1)


def test_the_list_has_the_users_lines_and_only_what_the_code_says(check):
    source = """
        import torch
        device = torch.accelerator.current_accelerator()
        x = torch.ones(2).to(device).to(device.type).to(torch.device(0))
        torch.cuda.amp.GradScaler()
        with torch.autocast(x.device.type):
            x.sum().item()
        """
    output = check("train.py", source=source).stdout.str()
    assert "GradScaler: train.py:4" in output
    assert '"cuda"' not in output


def test_the_list_is_grouped_by_kind():
    calls = {
        ".cuda()": [f"a.py:{line}" for line in range(1, 30)],
        '"cuda" as a device': ["a.py:1", "inside timm"],
        "torch.cuda.empty_cache()": ["b.py:2", "inside peft"],
        "torch.cuda.is_available()": ["inside timm"],
    }
    assert mapped_calls.lines(calls)[1:] == [
        'Placing tensors, with .cuda() and "cuda" as a device: a.py:1, a.py:2, a.py:3 and 26 more',
        "Memory, with torch.cuda.empty_cache(): b.py:2",
        "Inside libraries: timm and peft",
    ]


def test_a_prediction_goes_on_past_what_needs_cuda(check, read_matrix):
    source = """
        import torch
        layer = torch.compile(torch.nn.Linear(2, 2).cuda())
        assert "_orig_mod.weight" in layer.state_dict()
        y = torch.compile(mode="max-autotune")(lambda x: x + 1)(layer(torch.ones(2, 2).to("cuda:1")))
        with torch.autocast("cuda"):
            (y @ y).sum().item()
        """
    result = check("train.py", source=source, backend="sim-directml")
    assert (result.ret, "the rest of it is unknown" in result.stdout.str()) == (1, False)
    assert read_matrix()["cells"][0]["metrics"]["blockers"] == ["A second card, cuda:1", "autocast", "torch.compile"]


def test_an_exception_in_backward_reaches_the_program(check):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1)).cuda()
        model(torch.ones(4, 8).cuda()).square().mean().backward()
        """
    result = check("train.py", source=source, faults="unsupported@gelu_backward")
    assert (result.ret, "SIGABRT" in result.stdout.str()) == (1, False)
    result.stdout.fnmatch_lines_random(["*NotImplementedError*", "*train.py:3*"])
