"""`pytest-amdgpu check`, on programs that know nothing of it."""

import json
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/unchanged/train.py"
LOOP = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
kept = []
for step in range(10**9):
    output = model(torch.randn(512, 8, device="cuda"))
    loss = output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {}
"""


@pytest.mark.end_to_end
def test_the_example_passes_and_a_fault_of_one_percent_is_named(pytester, check, read_matrix):
    shutil.copy(EXAMPLE, pytester.path)
    result = check("--steps=14", "train.py", "--lr", "3e-4", "--amp")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "train.py: PASSED",
            "*Stopped after 14 optimizer steps*",
            "*Leaks*None*",
            "*.cuda()*: train.py:28 and train.py:34",
        ]
    )
    metrics = read_matrix()["by_id"]["models/train.py/any/test"]["metrics"]
    assert metrics["ops_checked"] > 50
    assert metrics["peak_bytes"] > 32 * 8 * 26 * 26 * 2
    result = check("--steps=3", "train.py", faults="scale=1.01@gelu,convolution_backward")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["*aten::gelu in Net.features.2 is 1% off*train.py:17*", "*convolution_backward in Net.features.0*backward*"]
    )


@pytest.mark.end_to_end
def test_a_leak_has_its_line_and_a_list_of_losses_is_none(check):
    result = check("--steps=30", "train.py", source=LOOP.format("kept.append(output.detach() * 2)"))
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*FAILED: leaks", "*Each step keeps a float32[[]512, 1[]]*train.py:13"])
    assert check("--steps=100", "train.py", source=LOOP.format("kept.append(loss.detach())")).ret == 0


def test_a_death_has_its_line_and_keeps_what_was_found(check, read_matrix):
    result = check("train.py", source=LOOP.format("step == 4 and loss.sin()"), faults="abort@sin; scale=1.1@tanh")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*died with SIGABRT, at train.py:13*", "*aten::tanh in Sequential.1*"])
    assert {problem["status"] for problem in read_matrix()["cells"][0]["problems"]} == {"crash", "mismatch"}


@pytest.mark.end_to_end
def test_a_hang_is_ended(check, read_matrix):
    result = check("--amd-timeout=15", "train.py", source=LOOP.format("loss.sin()"), faults="hang@sin")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*no progress*", "*The call was aten::sin(float32[[][]]), first made at train.py:13."])
    assert read_matrix()["cells"][0]["status"] == "timeout"


@pytest.mark.end_to_end
def test_the_programs_own_bug_is_told_from_the_devices(check):
    result = check("train.py", source=LOOP.format("output @ output"))
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*The program's own error, not the device's: *shapes cannot be*", "*At train.py:13*"])
    result = check("train.py", source=LOOP.format("loss.sin()"), faults="unsupported@sin")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*FAILED: it can't run on this device", "*At train.py:13: loss.sin()"])


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("line", "advice"),
    [("import flash_attn", "scaled_dot_product_attention"), ("torch.ones(1, device='cuda:1')", "one card")],
)
def test_what_needs_cuda_has_its_line_and_a_workaround(check, line, advice):
    result = check("train.py", source=f"import torch\n{line}")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*At train.py:2*", f"*Workaround: *{advice}*"])


def test_a_program_gets_its_own_arguments_and_may_not_pass_without_the_device(pytester, check):
    pytester.makepyfile(**{"tool/__main__": "import sys, torch\nprint(__name__, sys.argv[1:], torch.ones(1) + 1)"})
    result = check("-m", "tool", "--steps", "--", "-h", "a b")
    assert result.ret == 4
    result.stdout.fnmatch_lines(["__main__ ['--steps', '--', '-h', 'a b']*", "ERROR: *did not use the device*"])


def test_spawned_workers_and_inference_with_a_growing_cache(check):
    source = """
        import torch
        assert torch.cuda.is_available()

        class Decoder(torch.nn.Linear):
            def forward(self, token, cache):
                return torch.cat([cache, super().forward(token)])

        class Tokens(torch.utils.data.Dataset):
            def __len__(self): return 20
            def __getitem__(self, index): return torch.ones(512)

        if __name__ == "__main__":
            model, cache = Decoder(512, 512).cuda(), torch.zeros(0, 512, device=0)
            with torch.inference_mode():
                for token in torch.utils.data.DataLoader(Tokens(), num_workers=1, multiprocessing_context="spawn"):
                    cache = model(token.cuda(), cache)
            print("rows", len(cache.cpu() + 1))
    """
    result = check("train.py", source=source)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["rows 20", "*To its end: 20 model calls*", "*Leaks*inputs grow too*"])


def test_work_that_comes_late_is_checked_and_an_overflow_is_named(check):
    source = """
        import torch
        denoiser, decoder = torch.nn.Linear(4, 4).cuda(), torch.nn.Linear(4, 4).half().cuda()
        torch.nn.init.constant_(decoder.weight, 100)
        with torch.no_grad():
            for _ in range(6):
                denoiser(torch.ones(4).cuda())
            decoder(torch.full((2, 4), 1000.0).half().cuda())
    """
    result = check("train.py", source=source)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*aten::addmm in Linear overflows float16*train.py:7, and so does the output*"])


@pytest.mark.end_to_end
def test_a_baseline_tolerates_what_it_lists_and_no_new_fallback(pytester, check):
    pytester.makepyfile(train=LOOP.format("loss.sin()"))
    check("--steps=4", "--amd-update-baseline", "train.py", faults="scale=1.1@tanh")
    assert "aten::tanh" in json.dumps(json.loads((pytester.path / "amd-baseline.json").read_text())["cells"])
    gated = ("--steps=4", "--amd-baseline=amd-baseline.json", "train.py")
    assert check(*gated, faults="scale=1.1@tanh").ret == 0
    result = check(*gated, faults="scale=1.1@tanh; fall_back@sin")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*CPU fallback aten::sin*train.py:13*"])


def test_a_prediction_lists_every_blocker(check):
    source = LOOP.format("output.data_ptr(); output.bfloat16()")
    result = check("--steps=3", "train.py", source=source, backend="sim-directml")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*Blocker*Cannot access data pointer*", "*a bfloat16 tensor would end the process*"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "needs a program"),
        (("absent.py",), "there is no script absent.py"),
        (("train.py", "--amd-no-cpu-fallback"), "Put it before train.py"),
        (("--steps=0", "train.py"), "not a number of steps"),
        (("--lr", "3", "train.py"), "--help"),
    ],
)
def test_bad_input_gets_its_cause(check, args, message):
    result = check(*args, source="pass")
    assert (result.ret, message in result.stderr.str(), "Traceback" in result.stderr.str()) == (4, True, False)


@pytest.mark.end_to_end
def test_the_example_is_predicted_as_the_real_plugin_runs_it(pytester, check, read_matrix):
    """tests/rigs/test_null_adapter.py has the other side."""
    shutil.copy(EXAMPLE, pytester.path)
    result = check("--steps=3", "train.py", "--amp", backend="sim-directml")
    result.stdout.fnmatch_lines(["*Blocker*'aten::conv2d'*'AutocastPrivateUse1'*", "*at *train.py:17*"])
    assert any("aten::lerp.Scalar_out" in reason for reason in read_matrix()["cells"][0]["metrics"]["reasons"])
