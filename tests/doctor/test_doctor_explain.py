import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_amdgpu.base import advice
from pytest_amdgpu.base.advice import explanations, hint

# One known error on each line, after its id.
SAMPLES = Path(__file__).with_name("samples") / "errors.txt"
KNOWN = [line.split(None, 1) for line in SAMPLES.read_text(encoding="utf-8").splitlines()]
UNKNOWN = [
    "",
    "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)",
    "ModuleNotFoundError: No module named 'torchvision'",
    "UnicodeDecodeError: 'utf-8' codec can't decode byte 0xff in position 0: invalid start byte",
    'x.to("cuda"); torch_directml.device(); torch.backends.openmp.is_available()',
    "Successfully installed torch-directml-0.2.5.dev240914",
    "OSError: [WinError 87] The parameter is incorrect",
    "Provides extra: device-gfx1100, HSA_OVERRIDE_GFX_VERSION=10.3.0",
]


@pytest.mark.parametrize(("id", "text"), KNOWN)
def test_a_known_error_is_recognised_even_when_wrapped_and_coloured(id, text):
    wrapped = "\x1b[31m" + "\x1b[0m\r\n    ".join([text[: text.rfind(" ") + 1], text[text.rfind(" ") + 1 :]])
    for form in (text, f"Traceback (most recent call last):\n{wrapped}\ndone"):
        assert explanations(form)[0].id == id
    assert hint(text) == f"{explanations(text)[0].cause} {explanations(text)[0].fix}"
    assert hint(f"{text} {hint(text)}") == ""


def test_every_entry_has_a_sample_and_a_source():
    rows = json.loads(Path(advice.__file__).with_name("advice.json").read_bytes())
    assert [row["id"] for row in rows if row["sources"]] == list(advice.table())
    assert sorted(row["id"] for row in rows if "patterns" in row) == sorted({id for id, _ in KNOWN})
    assert all(row.patterns or row.symptom or row.blocker for row in advice.table().values())


@pytest.mark.parametrize(
    ("symptom", "if_it_falls_back", "if_it_fails"),
    [
        ("aten::_foreach_lerp_.Scalar", "lerp_", "lerp_"),
        ("aten::_fused_sgd_", "fused=False", "fused=False"),
        ("aten::_thnn_fused_gru_cell", "loop of linear", "loop of linear"),
        ("Cannot set version_counter for inference tensor", "no_grad", "no_grad"),
        ("aten::view_as_complex", "", "FFTs"),
        ("uint16", "", "int32"),
        ("autocast", "", ".half()"),
        ("aten::lgamma.out", "", ".cpu()"),
    ],
)
def test_a_workaround_suits_the_symptom(symptom, if_it_falls_back, if_it_fails):
    way = advice.workaround_in(symptom)
    assert if_it_falls_back in way if if_it_falls_back else not way
    assert if_it_fails in advice.workaround_in(symptom, is_blocker=True)


@pytest.mark.parametrize("text", UNKNOWN)
def test_other_texts_get_no_hint(text):
    assert hint(text) == ""


def test_a_hint_loads_no_third_party_package():
    code = "from pytest_amdgpu.base.advice import hint; assert hint('torch.dml')"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(advice.__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("error", "cause", "evidence"),
    [
        ("HIP error: invalid argument", "attention", "aten::_scaled_dot_product_flash_attention"),
        ("Memory access fault by GPU node-1", "HSA_OVERRIDE", "HSA_OVERRIDE_GFX_VERSION"),
        ("HW Exception by GPU node-1", "HSA_OVERRIDE", "HSA_OVERRIDE_GFX_VERSION"),
        ("Memory access fault by GPU node-1", "index", "aten::gather"),
        ("HIP error: an illegal memory access was encountered", "index", "return torch.embedding(weight, input)"),
        ("HIP error: unspecified launch failure", "index", "aten::nll_loss_forward"),
    ],
)
def test_a_particular_cause_is_given_only_with_evidence(error, cause, evidence):
    assert hint(error)
    assert cause not in hint(f"aten::convolution: {error}", context="aten::relu PATH")
    assert cause in hint(f"{evidence}: {error}")
    assert (cause in hint(error, context=evidence)) == (cause != "index")
