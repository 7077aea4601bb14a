"""Predictions for a named ROCm card."""

import runpy
from importlib.util import find_spec

import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.rocm_targets import parse_targets, table
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.prediction.rocm.extensions import clang_for, judge_source
from pytest_amdgpu.prediction.rocm.identity_errors import identity_behind
from pytest_amdgpu.prediction.rocm.ledger import ledger_for
from pytest_amdgpu.prediction.rocm.requirements import judge_project
from pytest_amdgpu.prediction.rocm.rules import profile_for


def target(name):
    (found,) = parse_targets(name)
    return found


@pytest.mark.parametrize(
    ("name", "id", "gib", "capability"),
    [
        ("", "gfx1100", 24, (11, 0)),
        ("Radeon rx7900xt", "rx7900xt", 20, (11, 0)),
        ("Strix Halo-Windows", "gfx1151-windows", 96, (11, 5)),
        ("gfx90a:sramecc+:xnack-", "gfx90a", 64, (9, 0)),
        ("MI300X", "gfx942", 192, (9, 4)),
    ],
)
def test_a_card_is_known_by_its_usual_names(name, id, gib, capability):
    assert (target(name).id, target(name).card.gib, target(name).capability) == (id, gib, capability)


def test_every_card_can_be_named_by_its_id():
    for card in table().cards:
        assert target(target(card.name).id).card == card
    assert {each.system for each in parse_targets("all")} == {"Linux", "Windows"}


@pytest.mark.parametrize(
    ("name", "message"), [("RX 7900 XTZ", "Did you mean.*'RX 7900 XTX'"), ("gfx942-windows", "no torch for gfx942")]
)
def test_a_bad_target_is_explained(name, message):
    with pytest.raises(SetupError, match=message):
        parse_targets(name)


UV = '[tool.uv.sources]\ntorch = {{index = "t"{}}}\n[[tool.uv.index]]\nname = "t"\nurl = "https://x.test/whl/cu128"'
NEEDS_TORCH = '[project]\ndependencies = ["torch"]\n'


@pytest.mark.parametrize(
    ("files", "card", "effects"),
    [
        ({"requirements.txt": "torch>=2.4\ntorchvision\n-e .\n--pre\n# torch==1.0\nbitsandbytes>=0.41"}, "", []),
        ({"requirements.txt": "torch<2.9"}, "", ["raises"]),
        ({"requirements.txt": "torch==2.14.1+cu130"}, "", ["raises"]),
        ({"requirements.txt": "torch==2.4.1+rocm6.1"}, "", []),
        ({"requirements.txt": "torch==2.10.0"}, "", ["warning"]),
        ({"requirements.txt": "torchvision==0.19.1 \\\n  --hash=sha256:00"}, "", ["raises"]),
        ({"requirements.txt": "xformers==0.0.29.post3\nflash_attn\npynvml"}, "", ["raises", "warning", "warning"]),
        ({"requirements.txt": "bitsandbytes==0.43.1\nsageattention>=2.1"}, "", ["raises", "raises"]),
        ({"requirements.txt": "git+https://x.test/NVlabs/nvdiffrast.git@v0.3"}, "", ["raises"]),
        ({"requirements.txt": "triton\ntensorrt; sys_platform == 'linux'"}, "gfx1100-windows", ["raises"]),
        ({"requirements.txt": "-r base.txt", "base.txt": "-r requirements.txt\ncupy-cuda12x"}, "", ["raises"]),
        ({"requirements.txt": "-r gone.txt\ntorch=2"}, "", ["unknown", "unknown"]),
        ({"requirements.txt": "torch==2.4.1", "requirements-rocm.txt": "torch"}, "", []),
        ({"requirements-dev.txt": "tensorrt", "requirements-cuda.txt": "tensorrt"}, "", ["warning"]),
        ({"pyproject.toml": f'{NEEDS_TORCH}optional-dependencies.fast = ["tensorrt"]'}, "", []),
        ({"pyproject.toml": NEEDS_TORCH + UV.format("")}, "", ["raises"]),
        ({"pyproject.toml": NEEDS_TORCH + UV.format(', extra = "cuda"')}, "", []),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "2.4.1"\ntorchvision = "^0.19"'}, "", ["raises"]),
        ({"pyproject.toml": "[project"}, "", ["unknown"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements(tmp_path, files, card, effects, encoding):
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    assert [remark.effect for remark in judge_project(tmp_path, target(card))] == effects


@pytest.mark.parametrize(
    ("source", "topic"),
    [
        ("release = torch.version.cuda\nint(release.split('.')[0])", "version"),
        ("def sm():\n    return torch.cuda.get_device_capability()\n{(8, 0): 1}[sm()]", "capability"),
        ("major, _ = torch.cuda.get_device_capability()\nif major > 9:\n    raise RuntimeError('new')", "capability"),
        ("name = torch.cuda.get_device_name()\nassert 'NVIDIA' in name", "name"),
        ("major, _ = torch.cuda.get_device_capability()\nx = torch.ones(major)\nassert x.sum() < 0", None),
        ("print(torch.version.cuda)\n{}['learning_rate']", None),
        ("if torch.cuda.get_device_capability() > (8, 0):\n    {}['learning_rate']", None),
        ("assert torch.__version__.startswith('1.')", None),
        ("assert torch.cuda.get_device_properties(0).total_memory > 40e9", "memory"),
    ],
)
def test_an_error_is_put_down_to_the_identity_only_if_it_follows_from_it(tmp_path, monkeypatch, source, topic):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (11, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "AMD Radeon")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Properties", (), {"total_memory": 1}))
    (tmp_path / "program.py").write_text(f"import torch\n{source}\n")
    with pytest.raises((AssertionError, AttributeError, KeyError, RuntimeError)) as caught:
        runpy.run_path(str(tmp_path / "program.py"))
    assert identity_behind(caught.value.with_traceback(caught.value.__traceback__.tb_next)) == topic


def test_a_real_card_gets_the_same_advice_and_no_blocker(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    (tmp_path / "requirements.txt").write_text("torch==2.4.1")
    ledger = ledger_for(Cpu(), DeviceInfo(0, "a card", "amd-hardware", arch="gfx942:sramecc+:xnack-"))
    ledger.read_project(tmp_path)
    first, second = ledger.advice(ModuleNotFoundError("No module named 'tensorrt'", name="tensorrt"))
    assert "would replace ROCm's torch" in first
    assert "tensorrt has no build for gfx942" in second
    assert ledger.first_error is None


def test_a_measured_failure_warns_only_on_its_own_architecture():
    rules = [Rule("aten::gelu", (), "mismatch", "1% off")]
    measured = Profile(name="matrix.json", backend="rocm", torch="2.9", arch="gfx942:xnack-", warning="", rules=rules)
    for card, effects in (("gfx942", ["warning"]), ("gfx950", [])):
        assert [x.effect for x in profile_for(target(card), measured).rules if x.op == "aten::gelu"] == effects


def test_check_says_why_a_program_kept_to_the_cpu(check):
    source = """
        import torch
        fits = "sm_%d%d" % torch.cuda.get_device_capability() in torch.cuda.get_arch_list()
        torch.nn.Linear(2, 2)(torch.ones(2, device="cuda" if fits else "cpu"))
    """
    result = check("train.py", source=source, backend="sim-rocm")
    assert result.ret == 4
    result.stdout.fnmatch_lines(["*nothing was checked*", "*(11, 0), stands for gfx1100*train.py:2*"])


def test_check_lists_a_requirement_with_the_program(pytester, check, read_matrix):
    pytester.makefile(".txt", requirements="torch==2.4.1")
    assert check("train.py", source="import tensorrt", backend="sim-rocm").ret == 1
    (cell,) = read_matrix()["cells"]
    assert cell["metrics"]["blockers"] == ["The requirement torch==2.4.1", "tensorrt"]


def test_the_summary_and_the_failures_agree_on_what_is_blocked(pytester, run_pytest):
    pytester.makefile(".txt", requirements="cupy-cuda12x")
    pytester.makepyfile("""
        import torch

        def test_version():
            torch.version.cuda.split(".")

        def test_float8():
            x, scale = torch.ones(16, 16).cuda().to(torch.float8_e4m3fn), torch.ones(()).cuda()
            torch._scaled_mm(x, x.t(), scale, scale, out_dtype=torch.float16)
    """)
    gated = "--amd-backend=sim-rocm", "--amd-baseline=base.json"
    result = run_pytest(gated[0])
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["*_ requirements _*", "The requirement cupy-cuda12x has no build*"], consecutive=True)
    result.stdout.no_fnmatch_line("*no evidence*")
    run_pytest(*gated, "--amd-update-baseline").stdout.fnmatch_lines(["*0 regressions, 3 failures tolerated*"])


def test_a_blocked_import_shows_the_line_that_failed(pytester, run_pytest):
    pytester.makepyfile(test_mine="import torch\nmajor = torch.version.cuda.split('.')\ndef test_it(): pass")
    result = run_pytest("--amd-backend=sim-rocm")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([">*major = torch.version.cuda.split*", "E*AttributeError*"])


def test_a_target_needs_the_prediction(run_pytest):
    result = run_pytest("--amd-backend=cpu", "--amd-target=gfx942")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*Use --amd-backend=sim-rocm*"])


@pytest.mark.parametrize(
    ("body", "effect"),
    [
        ("x[0] = 1;", "warning"),
        ("x[0] = __shfl_down_sync(0xffffffff, x[1], 1);", "raises"),
        ('asm("tanh.approx.f32 %0, %1;" : "=f"(x[0]) : "f"(x[1]));', "raises"),
        ('int n; asm volatile("mov.u32 %0, %%laneid;" : "=r"(n)); x[0] = n;', "raises"),
        ("__shared__ volatile float s[20000]; s[threadIdx.x] = x[0]; x[1] = s[(int)x[2]];", "raises"),
        ('\n#ifndef USE_ROCM\nasm("tanh.approx.f32 %0, %1;" : "=f"(x[0]) : "f"(x[1]));\n#endif\n', "warning"),
        ("at::Half h;", "unknown"),
    ],
)
def test_an_extension_is_blocked_only_by_its_own_code(body, effect):
    if not clang_for(target("gfx942")) or not find_spec("triton"):
        pytest.skip("needs Triton, and clang 17 or newer")
    code = f"#include <torch/extension.h>\n#include <cuda_runtime.h>\n__global__ void k(float* x) {{ {body} }}"
    found, cause, _ = judge_source("k.cu", code, [], [], target("gfx942"))
    assert found == effect, cause


def test_without_clang_an_extension_is_unknown(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert judge_source("k.cu", "", [], [], target(""))[:2] == (
        "unknown",
        "was not built, since no clang here knows gfx1100",
    )
