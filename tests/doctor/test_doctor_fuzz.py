"""Seeded damage to everything that the doctor parses. It must still give a diagnosis."""

import contextlib
import json
import random
import sys
from pathlib import Path

import machines as m
import msgspec
import pytest
from setups import BROKEN, FLAWED, HEALTHY

from pytest_amdgpu.base.advice import explanations
from pytest_amdgpu.doctor import listings, render, sysfs, system
from pytest_amdgpu.doctor.diagnosis import diagnose
from pytest_amdgpu.doctor.facts import Facts, System

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds Linux's sysfs")

PIECES = ["", "\0", "\n", "{", "}", '"', "\\", ",", "-1", "9" * 5000, "0x", "²", "İ", "null", "[]", "1e999", "GPU-"]


def damaged(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        text = text[:start] + rng.choice(PIECES) + text[start + rng.choice([0, 1, 5, len(text)]) :]
    return text


def check(facts):
    diagnosis = diagnose(facts)
    severities = [finding.severity for finding in diagnosis.findings]
    assert severities == sorted(severities, key=["error", "warning", "info"].index)
    assert ("error" in severities) != bool(diagnosis.usable)
    assert all(finding.message and finding.fix for finding in diagnosis.findings)
    assert render.as_text(diagnosis).replace("\n", "").isprintable()
    assert render.as_markdown(diagnosis).endswith("</details>")
    assert msgspec.convert(json.loads(render.as_json(diagnosis))["facts"], Facts) == facts


def test_sysfs(tmp_path):
    rng = random.Random(1)
    m.linux_tree(tmp_path, [m.RX_7900_XT, m.FUTURE])
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    for _ in range(100):
        path = rng.choice(files)
        original = path.read_text(encoding="utf-8")
        path.write_text(damaged(original, rng), encoding="utf-8")
        facts = Facts(system.describe_system(tmp_path, {}), sysfs.linux_gpus(tmp_path))
        assert len(facts.amd_gpus) >= 2
        check(facts)
        path.write_text(original, encoding="utf-8")


def test_command_output():
    rng = random.Random(2)
    for _ in range(300):
        gpus = listings.parse_video_controllers(damaged(m.video_controllers([m.RX_6600, m.RAPHAEL]), rng))
        gpus += listings.parse_nvidia_smi(damaged("NVIDIA L4, 550.120, 23034\n", rng))
        assert len(gpus) <= 3
        check(Facts(System("Windows", "3.12.0"), gpus))


def test_an_error_is_found_among_any_noise():
    rng = random.Random(3)
    lines = (Path(__file__).with_name("samples") / "errors.txt").read_text(encoding="utf-8").splitlines()
    for _ in range(200):
        id, text = rng.choice(lines).split(None, 1)
        noise = [damaged(rng.choice(lines), rng) + "\udcff" for _ in range(2)]
        assert id in [found.id for found in explanations(f"{noise[0]}\n{text}\n{noise[1]}")]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_saved_facts_crossed_and_damaged(tmp_path):
    rng = random.Random(4)
    setups = [case[-1] for case in (*BROKEN, *FLAWED)] + list(HEALTHY.values())
    saved = [msgspec.json.encode(setup.facts(tmp_path / str(index))) for index, setup in enumerate(setups)]
    accepted = 0
    for _ in range(600):
        first, second = (json.loads(text) for text in rng.sample(saved, 2))
        crossed = {key: rng.choice([first, first, second])[key] for key in first}
        for holder, key in rng.sample(list(places(crossed)), 2):
            value = holder[key]
            holder[key] = (
                damaged(value, rng) if isinstance(value, str) else rng.choice([None, [], {}, -1, 10**18, True])
            )
        with contextlib.suppress(msgspec.ValidationError):
            facts = msgspec.convert(crossed, Facts)
            accepted += 1
            check(facts)
    assert accepted > 100
