"""`pytest-amdgpu model`, on models that need no download. tests/pretrained has the others."""

import sys

import pytest

MODELS = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Dropout(), nn.Flatten(), nn.Linear(3600, 2))

class Loud(nn.Linear):
    def forward(self, x, gain):
        return {"scores": super().forward(x * gain)}

def loud():
    return Loud(4, 4), {"x": torch.full((2, 4), 300.0), "gain": torch.full((4,), 300.0)}

def odd():
    return nn.Bilinear(2, 3, 4)
"""


@pytest.fixture
def model(pytester, monkeypatch):
    def run(*args, faults=""):
        pytester.makepyfile(mine=MODELS)
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "model", "--amd-backend=sim", *args)

    return run


def test_it_ends_with_a_line_for_each_model(model, read_matrix):
    result = model("mine:build", "--amd-depth=quick", "mine:loud", faults="fall_back@gelu_backward")
    assert result.ret == 1
    first, second = sorted(result.outlines[-2:])
    assert first.startswith("mine:build: runs in float32, float16 and bfloat16; trains; training falls back on 1 op;")
    assert second.startswith("mine:loud: runs in float32 and bfloat16; overflows in float16; trains")
    assert {cell["suite"] for cell in read_matrix()["cells"]} == {"fallback", "fp16", "memory", "throughput"}


def test_a_wrong_op_is_named(model):
    result = model("mine.py:build", "--amd-suite=fp16", "--amd-dtypes=fp32", faults="scale=1.01@gelu_backward")
    assert (result.ret, result.outlines[-1]) == (1, "mine.py:build: runs in float32; training gets gelu_backward wrong")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["resnet18"], "does not say where the model is from"),
        (["torchvision:resnet19"], "Did you mean 'resnet18'"),
        (["mine:odd"], "can't be derived"),
        (["mine:build", "--layers=2"], "only an hf: model"),
    ],
)
def test_bad_input_gets_its_cause(model, args, message):
    result = model(*args)
    assert (result.ret, message in result.stderr.str(), "Traceback" in result.stderr.str()) == (4, True, False)
