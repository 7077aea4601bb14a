"""The doctor against AMD's real HIP and ROCr, on pretend cards."""

import json
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_amdgpu.doctor.hip_model import CUDA, HIP, OVERRIDE, ROCR

HERE = Path(__file__).with_name("null_kfd")
RIG = Path(os.environ.get("HIP_RIG", "/var/tmp/pytest-amdgpu-hip"))
PRETEND = runpy.run_path(str(HERE / "pretend.py"))
DRAWS = int(os.environ.get("HIP_RIG_DRAWS", 100))
MODEL = """
import json, msgspec
from pytest_amdgpu.doctor.collect import machine
from pytest_amdgpu.doctor.hip_model import modelled_devices
print(json.dumps(msgspec.to_builtins(modelled_devices(machine(5)))))
"""
OVERRIDES = ["10.3.0", "11.0.0", "9.0.10", " 10.3.0", "11.0.2", "10. 3.0", "10.3.9", "9.9.9", "010.03.00"]
MALFORMED = ["", "10.3", "gfx1030", "10.3.0 ", '"10.3.0"', "10.3.0.0", "64.0.0", "9.0.a"]


@pytest.fixture
def on_cards(require, tmp_path):
    require((RIG / "run").exists(), f"the HIP rig in {RIG}")

    def machine(*cards, **variables):
        PRETEND["write_machine"](tmp_path / "machine", list(cards))
        clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}

        def run(*arguments, **more):
            command = [RIG / "run", tmp_path / "machine", sys.executable, *arguments]
            return subprocess.run(command, env=clean | variables | more, cwd=tmp_path, capture_output=True, text=True)

        return run

    return machine


def draw_list(generator, count):
    def token():
        index = generator.randrange(count + 1)
        uuid = PRETEND["uuid"](index)
        odd = [f" {index}", f"{index} ", f"0{index}", "-1", "", "x", f"{index}x", f"+{index}", "GPU-XX", "GPU-"]
        named = [f"GPU-{uuid}", f"GPU-{uuid[:4]}", "GPU-ab", f"GPU-{uuid.upper()}", f"gpu-{uuid}", f"GPU-{uuid}0"]
        return generator.choice(generator.choices([[str(index)], named, odd], [5, 2, 2])[0])

    return ",".join(token() for _ in range(generator.choice([1, 1, 2, 3, 4]))) + generator.choice(["", "", "", ","])


def draw(seed):
    generator = random.Random(seed)
    count = generator.randint(1, 4)
    states = generator.choices(["", ":noid", ":missing", ":blocked", ":denied"], [24, 4, 3, 3, 1], k=count)
    cards = [generator.choice(list(PRETEND["CARDS"])) + state for state in states]
    variables = {name: draw_list(generator, count) for name in (ROCR, HIP, CUDA) if generator.random() < 0.4}
    for name in (OVERRIDE, *(f"{OVERRIDE}_{node}" for node in range(count + 1))):
        if generator.random() < 0.2:
            variables[name] = generator.choice(MALFORMED if generator.random() < 0.2 else OVERRIDES)
    return cards, variables


def real_devices(run):
    devices = json.loads(run(HERE / "hip_devices.py").stdout)["devices"]
    return [{"gpu": device["card"], "target": device["arch"].partition(":")[0]} for device in devices]


@pytest.mark.parametrize("seed", range(DRAWS))
def test_the_model_lists_what_hip_does(on_cards, seed):
    cards, variables = draw(seed)
    run = on_cards(*cards, **variables)
    assert json.loads(run("-c", MODEL).stdout) == real_devices(run), (cards, variables)


def test_the_doctor_asks_hip_and_keeps_no_serial_number(on_cards):
    run = on_cards("gfx1036", "gfx1031", "gfx1100", **{HIP: "GPU-ab03,1", f"{OVERRIDE}_2": "10.3.0"})
    printed = run("-m", "pytest_amdgpu", "doctor", "--json", ROCM_PATH=str(RIG / "runtime")).stdout
    diagnosis = json.loads(printed)
    assert diagnosis["hip_devices"] == [{"gpu": 2, "target": "gfx1100"}, {"gpu": 1, "target": "gfx1030"}]
    assert [card["name"] for card in diagnosis["facts"]["hip"][0]["cards"]] == [
        "AMD Radeon RX 7900 XTX",
        "AMD Radeon RX 6700 XT",
    ]
    assert "0123456789" not in printed


def test_one_denied_render_node_is_named(on_cards):
    diagnosis = json.loads(on_cards("gfx1100", "gfx1036:denied")("-m", "pytest_amdgpu", "doctor", "--json").stdout)
    assert (diagnosis["hip_devices"], "kfd-no-access" in [found["id"] for found in diagnosis["findings"]]) == ([], True)


def test_a_run_warns_of_a_harmful_override_before_it_looks_for_the_card(on_cards):
    run = on_cards("gfx906", **{OVERRIDE: "10.3.0"})
    assert run("-m", "pytest", "--amd-backend=rocm").stdout.startswith(f"WARNING: {OVERRIDE}=10.3.0 runs gfx1030")


def test_its_cards_are_no_hardware(on_cards):
    code = "from pytest_amdgpu.backends.protocol import evidence_for; print(evidence_for('AMD', False))"
    assert on_cards("gfx1100")("-c", code).stdout == "software\n"
