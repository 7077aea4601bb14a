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
    entries = json.loads(Path(advice.__file__).with_name("errors.json").read_bytes())
    assert sorted(entry["id"] for entry in entries if entry["sources"]) == sorted({id for id, _ in KNOWN})


@pytest.mark.parametrize("text", UNKNOWN)
def test_other_texts_get_no_hint(text):
    assert hint(text) == ""


def test_a_hint_loads_no_third_party_package():
    code = "from pytest_amdgpu.base.advice import hint; assert hint('torch.dml')"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(advice.__file__).parents[2], check=True)
