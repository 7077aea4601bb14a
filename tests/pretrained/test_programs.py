"""Programs in the usual style of popular libraries, unedited."""

import shutil
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
CHECK = (sys.executable, "-m", "pytest_amdgpu", "check")


@pytest.mark.parametrize(
    ("name", "op", "module"),
    [
        ("trainer", "gelu", "BertForSequenceClassification.bert.encoder.layer.0.intermediate"),
        ("lightning", "gelu", "Sequential.1"),
        ("generate", "tanh", "GPT2LMHeadModel.transformer.h.0.mlp.act"),
        ("peft", "tanh", "PeftModelForCausalLM.base_model.model.transformer.h.0.mlp.act"),
        ("timm", "_softmax", ""),
        ("diffusers", "silu", "UNet2DConditionModel.time_embedding.act"),
    ],
)
def test_only_a_planted_fault_fails_it(pytester, monkeypatch, read_matrix, name, op, module):
    shutil.copy(PROGRAMS / f"with_{name}.py", pytester.path)
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", f"scale=1.01@{op}")
    result = pytester.run(*CHECK, "--amd-backend=sim", "--steps=14", f"with_{name}.py")
    result.stdout.fnmatch_lines([f"*aten::{op}*{module}*% off*at with_{name}.py:*"])
    assert [problem["kind"] for problem in read_matrix()["cells"][0]["problems"]] == [f"aten::{op} (forward)"]


def test_the_trainer_is_predicted_as_the_real_plugin_runs_it(pytester, read_matrix):
    shutil.copy(PROGRAMS / "with_trainer.py", pytester.path)
    assert pytester.run(*CHECK, "--amd-backend=sim-directml", "--steps=4", "with_trainer.py").ret == 0
    assert read_matrix()["cells"][0]["fallback_ops"] == ["aten::lerp.Scalar_out"]
