"""No credential reaches a file that we write, and what only sounds like one stays readable."""

import json
import random
import string
import subprocess
import sys

import pytest

from pytest_amdgpu.cli import main
from pytest_amdgpu.results import secrets
from pytest_amdgpu.results.baseline import read_baseline
from pytest_amdgpu.results.document import Problem
from pytest_amdgpu.results.outcomes import general_cause
from pytest_amdgpu.results.privacy import cell_without_secrets, without_paths
from pytest_amdgpu.results.secrets import MASK, masked
from tests.browser.pages import cell, matrix_of, saved

VALUE = "FAKE123"
ADD = "ops/add/float32/forward"


def made_up(length, seed=0):
    """Generated, so that scanners find nothing in this file that looks like a token."""
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))


def holders(folder, value):
    return [path.name for path in folder.rglob("*") if path.is_file() and value.encode() in path.read_bytes()]


@pytest.fixture(autouse=True)
def no_program(monkeypatch):
    monkeypatch.setattr(secrets, "_program_arguments", [])


@pytest.mark.parametrize("value", [VALUE, "MY_SECRET_KEY7", "hunter2", "p@ss!w0rd", made_up(40)])
@pytest.mark.parametrize(
    "form",
    [
        "train.py --hf-token X --lr 3",
        "train.py --token X",
        "train.py --api-key=X --lr=3",
        "overrides: wandb.key=X trainer.devices=1",
        "++logger.comet.api_key=X",
        "Namespace(hf_token='X', upload=False)",
        "{'apiKey': 'X', 'n': 1}",
        '{"client_secret": "X"}',
        r'"{\"password\": \"X\"}"',
        "Command '['false', '--api-key', 'X']' returned non-zero exit status 1.",
        "Authorization: Bearer X",
        "{'Authorization': 'Basic X'}",
        "db:\n  password: X\n  port: 5432",
        "AWS_SECRET_ACCESS_KEY=X PGPASSWORD=X python train.py",
        'os.environ["MY_SERVICE_TOKEN"] = "X"',
        "Invalid API key: X.",
        "login(use_auth_token=b'X')",
        "https://bucket.example/w.pt?X-Amz-Date=20260101&X-Amz-Signature=X&part=2",
        "https://blob.example/w.pt?sv=2024&sig=X",
    ],
)
def test_a_value_is_masked_by_its_name_and_nothing_else_is(form, value):
    before, after = (form.replace("X", part).replace(f"{part}-Amz", "X-Amz") for part in (value, MASK))
    assert masked(before) == after
    assert masked(after) == after


@pytest.mark.parametrize(
    "token",
    [
        *(prefix + made_up(36) for prefix in ("hf_", "ghp_", "github_pat_11_", "sk-", "sk-ant-api03-", "glpat-")),
        *(prefix + made_up(36) for prefix in ("xoxb-12-", "AIza", "pypi-AgE", "wandb_v1_")),
        "AKIA" + made_up(16).upper(),
        f"eyJ{made_up(20)}.{made_up(30, 1)}.{made_up(30, 2)}",
    ],
)
def test_a_well_known_token_needs_no_name(token):
    assert masked(f"401 for {token} today") == f"401 for {MASK} today"


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgres://ada:X@db:5432/runs",
        "s3://AKID:a/X+g@bucket",
        "Cookie: theme=dark; session=X",
        "Server=db;Pwd=X;Uid=ada",
        "git clone https://X@git.example/a/b",
        "post(auth=('ada', 'X'), key='X')",
        "-----BEGIN RSA PRIVATE KEY-----\nX\nX\n-----END RSA PRIVATE KEY-----",
        "Namespace(token='X')\nValueError: X was refused",
        "Namespace(hf_token='X",
    ],
)
def test_other_places_of_a_secret(text):
    assert VALUE not in masked(text.replace("X", VALUE))


@pytest.mark.parametrize(
    "text",
    [
        "train.py --max-tokens 512 --max_new_tokens=20 --tokenizer gpt2 --pad-token [PAD] --key layer1.weight",
        "Namespace(tokenizer='bert-base-uncased', pad_token_id=50256, eos_token='</s>', hf_token=None, token=True)",
        "TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PWD=/srv/run7x9 HF_TOKEN_PATH=/etc/t0k3n",
        "sdpa(query=float16[2, 4], key=float16[2, 4]), key: torch.Size([2, 4]), key=tensor([1.]), key=2x4x8x16",
        "Expected query, key, and value to have the same dtype, but got key.dtype: c10::Half, key: bfloat16",
        "Missing key: 'encoder.layers.0.self_attn.k_proj.weight'; dispatch key: AutogradPrivateUse1",
        "KeyError: 'HF_TOKEN'; token='hello'; next_token=50256; key_padding_mask=mask2d; loss_per_token=1.5e-05",
        "usage: train.py [--hf-token HF_TOKEN]; pass --api-key to log in. Wrong password: try again",
        'login(token=os.environ["HF_TOKEN"], api_key=args.api_key, password=given)',
        "hf_hub_download failed for hf_DistilBertForQuestionAnswering, hf_GPT2LMHead and sk-learn",
        "ssh://git@host/a.git http://localhost:29500/a@b?page=123456 commit 3df1d68e8d5f45f1b9346d92b9bdc3c3fc89d5f4",
        "tests/test_secret.py::test_api_key[float16] at auth.py:12, backward pass: conv2d",
        "Unexpected key: Mixed_5b.branch1x1.conv.weight, key='T5Block.0', key=conv1x1_out",
        "expected one of ['api_key', 'model']",
    ],
)
def test_what_only_sounds_secret_stays(text):
    assert masked(text) == text


def test_the_values_of_variables_and_arguments_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "first11")
    monkeypatch.setenv("DATABASE_URL", "postgres://ada:sec%21ond@db/runs")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "parallel")
    monkeypatch.setenv("DB_PASSWORD", "float32")
    secrets.note_arguments(
        ["--password", "swordfish", "wandb.key=fourth4", "--tokenizer", "gpt2-xl", "--max-tokens=512"]
    )
    assert masked("first11, sec!ond, swordfish, fourth4") == ", ".join([MASK] * 4)
    assert masked("parallel gpt2-xl 512 float32") == "parallel gpt2-xl 512 float32"


def test_what_is_left_of_a_secret_that_was_cut_is_masked(monkeypatch):
    value = made_up(40)
    monkeypatch.setenv("WANDB_API_KEY", value)
    for length in range(8, 40):
        assert masked(f"refused {value[:length]}") == f"refused {MASK}"
        assert masked(f"{value[-length:]} refused") == f"{MASK} refused"
    assert masked(f"assert '{value[:12]}...{value[-13:]}' == 1") == f"assert '{MASK}...{MASK}' == 1"
    assert masked(f"{'a long line ' * 9}hf_{made_up(9, 1)}").endswith(f"line {MASK}")
    assert general_cause(f"{'x' * 195} {value}") == f"{'x' * 195} {MASK}"[:200]


def test_a_script_still_runs(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "attend")
    script = (
        f"# --api-key {VALUE}\nattend = key = secret = b'?sig={VALUE}0'\ngiven = dict(api_key='{VALUE}', key=attend)\n"
    )
    names = {}
    exec(cell_without_secrets(cell(ADD, script=script)).script, names)
    assert names["given"] == {"api_key": MASK, "key": f"?sig={VALUE}0".encode()}


def test_the_doctors_texts_are_masked():
    assert (
        without_paths(f"pip failed for https://ada:{VALUE}@index.example/")
        == f"pip failed for https://{MASK}@index.example/"
    )


def test_a_matrix_that_was_saved_with_secrets_gives_none_away(tmp_path, capsys):
    tokens = [f"hf_{made_up(34, seed)}" for seed in (1, 2)]
    problem = Problem("", "", "error", f"ValueError: {VALUE} was refused", 1, code="raised", decides=True)
    texts = {"detail": f"Namespace(hf_token='{VALUE}')", "notes": [VALUE], "metrics": {"said": [VALUE]}}
    cells = [cell(f"models/t.py::test[{token}]/any/test", "error", problems=[problem], **texts) for token in tokens]
    [old] = saved(tmp_path, matrix_of(*cells))
    out = tmp_path / "out"
    assert main(["report", old, "--out", str(out)]) == main(["merge", old, "--out", str(out / "all.json")]) == 0
    merged = json.loads((out / "all.json").read_bytes())
    assert [one["name"] for one in merged["cells"]] == [f"t.py::test[{MASK}]", f"t.py::test[{MASK}-2]"]
    capsys.readouterr()
    assert main(["findings", old, "--json"]) == 0
    listed = capsys.readouterr().out
    assert main(["findings", old, "--issue", json.loads(listed)["findings"][0]["id"]]) == 0
    (out / "printed").write_text(listed + capsys.readouterr().out, encoding="utf-8")
    assert [holders(out, value) for value in (VALUE, VALUE.lower(), *tokens)] == [[]] * 4


def test_a_baseline_that_was_saved_with_secrets_is_read_without(tmp_path):
    entry = {"status": "error", "problems": {"error": {f"refused --api-key={VALUE}": "1"}}}
    cells = {f"models/t.py::test[hf_{made_up(34)}]/any/test": entry}
    (tmp_path / "b.json").write_text(json.dumps({"format_version": 2, "kind": "baseline", "cells": cells}))
    read = read_baseline(tmp_path / "b.json").cells[f"models/t.py::test[{MASK}]/any/test"]
    assert read.problems == {"error": {f"refused --api-key={MASK}": "1"}}


TESTS = """
import logging, os, pytest

@pytest.mark.parametrize("given", os.environ["HF_TOKEN"].split() + [os.environ["WANDB_API_KEY"]])
def test_upload(amd_device, given):
    print(given)
    logging.warning(given)
    raise RuntimeError(f"{given} was refused")

@pytest.mark.parametrize("api_key", ["FAKE123"], ids=str)
def test_login(amd_device, api_key):
    assert api_key == "FAKE"
"""


@pytest.mark.end_to_end
def test_a_tests_secrets_reach_no_report_and_its_baseline_outlives_them(pytester, run_pytest, monkeypatch):
    pytester.makepyfile(test_mine=TESTS)
    out = pytester.mkdir("out")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(out / "summary.md"))
    files = ["--amd-report=out", "--junitxml=out/junit.xml", "-ojunit_logging=all", "--html=out/pytest.html", "-l"]
    gated = ["--amd-baseline=out/baseline.json"]
    for seed, (options, status) in enumerate([([], 1), ([*gated, "--amd-update-baseline"], 0), (gated, 0)]):
        values = {"HF_TOKEN": made_up(20 + seed, seed), "WANDB_API_KEY": made_up(40, seed + 10)}
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        result = run_pytest("--amd-backend=sim", *files, *options)
        assert result.ret == status
        (out / "terminal").write_text(result.stdout.str(), encoding="utf-8")
        assert [holders(out, value[:10]) for value in (*values.values(), VALUE)] == [[], [], []]
    assert len(json.loads((out / "baseline.json").read_bytes())["cells"]) == 3


PROGRAM = """
import argparse, os, subprocess, sys, torch
parser = argparse.ArgumentParser()
parser.add_argument("--hf-token")
args = parser.parse_args()
print(args)
print(args.hf_token)
torch.erf(torch.randn(4).cuda())
os.environ["LOADED_API_KEY"] = "FAKE" + "789"
subprocess.run([sys.executable, "-c", "exit(1)", os.environ["WANDB_API_KEY"], os.environ["LOADED_API_KEY"]], check=True)
"""


@pytest.mark.end_to_end
@pytest.mark.parametrize("faults", ["abort@erf", ""])
def test_a_checked_programs_secrets_reach_no_file(tmp_path, monkeypatch, faults):
    (tmp_path / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
    monkeypatch.setenv("WANDB_API_KEY", "FAKE456")
    check = ["check", "--amd-backend=sim", "--amd-report=out", "--junitxml=out/junit.xml"]
    check += ["--amd-baseline=out/baseline.json", "--amd-update-baseline", "train.py", "--hf-token", "hf_FAKE123"]
    subprocess.run([sys.executable, "-m", "pytest_amdgpu", *check], cwd=tmp_path, check=False)
    assert main(["report", str(tmp_path / "out"), "--out", str(tmp_path / "out/site")]) == 0
    assert "matrix.json" in holders(tmp_path / "out", MASK)
    assert not holders(tmp_path / "out", "FAKE")
