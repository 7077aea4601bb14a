"""Programs that imitate public porting failures, and healthy look-alikes, each with its true answer on ROCm."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest

from pytest_amdgpu.results.metrics import TargetPrediction

PROGRAMS = Path(__file__).parents[1] / "programs" / "rocm"


@pytest.mark.parametrize(
    ("program", "target", "blocker"),
    [
        ("image_studio/main.py", "gfx1201", "*torch==2.4.1 would replace*requirements.txt:2*"),
        ("embed_sentences.py", "gfx1100-windows", "*torch.distributed is missing*embed_sentences.py:*"),
        ("choose_precision.py", "gfx942", "*torch.version.cuda is None*choose_precision.py:*"),
        ("expert_projection.py", "gfx942", "*Triton 3.*Hardware limit: 65536*expert_projection.py:*"),
        ("soft_cap.py", "gfx1030", "*PTX*soft_cap.py:*"),
        ("quantised_linear.py", "gfx1100", "*_scaled_mm*quantised_linear.py:*"),
        ("tuned_projection.py", "gfx942", ""),
        ("optional_speedup.py", "gfx1201", ""),
    ],
)
def test_each_case_gets_its_true_answer(pytester, monkeypatch, check, read_matrix, require, program, target, blocker):
    if "import triton" in (PROGRAMS / program).read_text(encoding="utf-8"):
        require(find_spec("triton"), "Triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(pytester.path / "cache"))
    shutil.copytree(PROGRAMS, pytester.path, dirs_exist_ok=True)
    result = check(f"--amd-target={target}", program, backend="sim-rocm")
    assert result.ret == (1 if blocker else 0)
    (found,) = read_matrix()["cells"][0]["metrics"]["targets"]
    assert (found["target"], found["prediction"]) == (target, "blocked" if blocker else "no known blocker")
    result.stdout.fnmatch_lines(
        ["*Target*assuming torch *+rocm*", *([f"  Blocker{blocker}Workaround*"] * bool(blocker))]
    )
    if not blocker:  # the program has checked its own values
        result.stdout.fnmatch_lines(["ok"])


TESTS = """
import subprocess
import pytest, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

def ones(*shape, dtype=torch.half):
    return torch.ones(*shape, device="cuda").to(dtype)

def multiply(dtype):
    x, scale = ones(16, 16, dtype=dtype), ones(1, dtype=torch.float)
    assert torch._scaled_mm(x, x.T, scale, scale, out_dtype=torch.bfloat16).eq(16).all()

def test_identity():
    card = torch.cuda.get_device_properties(0)
    assert torch.version.cuda is None and torch.version.hip and "+rocm" in torch.__version__
    assert card.warp_size == (64 if "Instinct" in card.name else 32)
    assert ones(1).is_cuda and card.gcnArchName.startswith(torch.cuda.get_arch_list()[0])

def test_ocp(): multiply(torch.float8_e4m3fn)
def test_fnuz(): multiply(torch.float8_e4m3fnuz)
def test_int8(): torch._int_mm(ones(32, 32, dtype=torch.int8), ones(32, 32, dtype=torch.int8))
def test_int4(): torch._convert_weight_to_int4pack(ones(8, 64, dtype=torch.uint8), 2)
def test_sparsity(): torch.sparse.to_sparse_semi_structured(ones(64, 64))
def test_distributed(): ones(1), torch.distributed.is_initialized()
def test_attention(): attend(*[ones(1, 4, 512, 8)] * 3)
def test_too_large(): torch.empty(17 << 30, dtype=torch.uint8, device="cuda")
def test_tall(): ones(600_000, 1, dtype=torch.float) @ ones(1, 1, dtype=torch.float)
def test_monitor(): subprocess.run(["nvidia-smi"])
def test_graph(): torch.cuda.CUDAGraph()
def test_own_bug(): assert ones(1) == 2

def test_forced_flash():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attend(*[ones(1, 4, 16, 8)] * 3)

def test_guarded():
    try:
        multiply(torch.float8_e4m3fn)
    except RuntimeError:
        pass
"""


def test_several_targets_give_one_table(pytester, run_pytest, read_matrix):
    pytester.makepyfile(test_card=TESTS, test_import="import torch\nNEW = torch.version.cuda >= '12'")
    pytester.makefile(".txt", requirements="xformers")
    names = ["gfx1030-windows", "gfx942", "gfx1201"]
    result = run_pytest(f"--amd-target={','.join(names)}", "--tb=no")
    assert result.ret == 1
    found = {
        cell["name"].rpartition("::")[2].removeprefix("test_"): msgspec.convert(
            cell["metrics"]["targets"], list[TargetPrediction]
        )
        for cell in read_matrix()["cells"]
    }
    letters = {"blocked": "B", "unknown": "?", "no known blocker": "-"}
    verdicts = {name: "".join(letters[each["prediction"]] for each in row) for name, row in found.items()}
    assert verdicts.pop("too_large")[::2] == "BB"  # on the largest card, it depends on this machine's memory
    assert verdicts == {
        "identity": "---",
        "attention": "---",
        "guarded": "---",
        "tall": "---",
        "ocp": "BB-",
        "fnuz": "B-B",
        "int8": "B--",
        "int4": "B-B",
        "sparsity": "B-B",
        "forced_flash": "B--",
        "distributed": "B--",
        "monitor": "BBB",
        "import": "BBB",
        "requirements": "B--",
        "graph": "???",
        "own_bug": "???",
    }
    assert [bool(each["reasons"]) for each in found["attention"]] == [True, False, False]
    assert "Its scores take 4.0 MiB" in found["attention"][0]["reasons"][0]
    assert ["corrupt results" in json.dumps(each) for each in found["tall"]] == [False, False, True]
    result.stdout.fnmatch_lines(["*gfx1030-windows*gfx942*gfx1201", "*test_ocp*blocked*blocked*no known blocker"])
