import re
import sys

import machines as m
import pytest
from msgspec.structs import replace
from setups import BROKEN, FLAWED, HEALTHY, Setup, first_kernel_fails, sees_nothing

from pytest_amdgpu.backends.tables import RELEASES
from pytest_amdgpu.doctor import render
from pytest_amdgpu.doctor.diagnosis import diagnose, read_facts
from pytest_amdgpu.doctor.facts import HipAnswer, HipGpu
from pytest_amdgpu.doctor.hip_model import HipDevice, target_for
from pytest_amdgpu.doctor.overrides import endangers_the_gpu
from pytest_amdgpu.doctor.rules_packages import _listed_needs
from pytest_amdgpu.doctor.sysfs import linux_gpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds Linux's sysfs")


@pytest.mark.parametrize(("first", "fix", "setup"), [pytest.param(*case[1:], id=case[0]) for case in BROKEN])
def test_a_broken_set_up_gets_its_cause_first(tmp_path, first, fix, setup):
    facts = setup.facts(tmp_path)
    diagnosis = diagnose(facts)
    print(render.as_text(diagnosis))
    assert (diagnosis.findings[0].id, diagnosis.findings[0].severity, diagnosis.usable) == (first, "error", [])
    assert fix in diagnosis.findings[0].fix
    assert endangers_the_gpu(facts) == (first == "override-harmful")
    (tmp_path / "saved.json").write_text(render.as_json(diagnosis))
    assert read_facts(tmp_path / "saved.json") == facts


@pytest.mark.parametrize(("warning", "setup"), FLAWED, ids=[warning for warning, _ in FLAWED])
def test_a_set_up_that_works_but_is_flawed_gets_one_warning(tmp_path, warning, setup):
    diagnosis = diagnose(setup.facts(tmp_path))
    print(render.as_text(diagnosis))
    assert [(found.id, found.severity) for found in diagnosis.findings if found.severity != "info"] == [
        (warning, "warning")
    ]
    assert diagnosis.usable


@pytest.mark.parametrize("setup", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_set_up_gets_no_warning(tmp_path, setup):
    diagnosis = diagnose(setup.facts(tmp_path))
    print(render.as_text(diagnosis))
    assert [finding for finding in diagnosis.findings if finding.severity != "info"] == []
    assert diagnosis.usable == list(setup.probes)


def test_what_the_tables_lack_is_only_not_listed(tmp_path):
    [finding] = diagnose(HEALTHY["a card, a torch and a Python newer than the tables"].facts(tmp_path)).findings
    assert (finding.id, finding.severity) == ("not-listed", "info")
    assert "gfx1300, torch 3.1" in finding.message


@pytest.mark.parametrize(
    ("os", "cards", "command"),
    [
        ("Linux", [m.RX_6600], "export HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        ("Linux", [m.RX_6750_XT, m.VEGA_8_CEZANNE], "export HSA_OVERRIDE_GFX_VERSION_1=10.3.0"),
        ("Linux", [m.RX_5700], None),
        ("Linux", [m.RX_7600], None),
        ("Windows", [m.RX_6600], None),
    ],
)
def test_an_override_is_offered_second_and_only_where_it_is_safe(tmp_path, os, cards, command):
    findings = diagnose(Setup(os, cards, m.ROCM_62, first_kernel_fails(m.device(cards[0]))).facts(tmp_path)).findings
    assert findings[0].id == "gfx-target-missing"
    assert "HSA_OVERRIDE" not in findings[0].fix
    assert [found.fix.splitlines()[-1].strip() for found in findings if found.id == "override-needed"] == [
        command
    ] * bool(command)


@pytest.mark.parametrize(
    "value", ["", "10.3", "gfx1030", "10.3.0 ", "10.3.0.0", '"10.3.0"', "64.0.0", "10.256.0", "9.0.a"]
)
def test_values_that_the_runtime_rejects(value):
    assert (target_for(value), target_for("9.0.10")) == ("", "gfx90a")


@pytest.mark.parametrize(
    ("os", "cards", "backend", "last_word"),
    [
        ("Linux", [m.RAPHAEL, m.RX_7900_XT], "rocm", '"torchvision[device-gfx1100,device-gfx1036]>=0.29.0a0"'),
        ("Docker", [m.MI300X] * 2, "rocm", '"torchvision[device-gfx942]>=0.29.0a0"'),
        ("Windows", [m.RX_6600], "rocm", '"torchvision[device-gfx1032]>=0.29.0a0"'),
        ("WSL2", [m.RX_7900_XT, m.RAPHAEL], "rocm", '"torchvision[device-gfx1100]>=0.29.0a0"'),
        ("WSL2", [m.RX_6600], "directml", "torch-directml"),
        ("Windows", [m.VEGA_8_CEZANNE], "directml", "torch-directml"),
        ("Windows", [m.FUTURE], "directml", "torch-directml"),
        ("Linux", [m.VEGA_8_PICASSO], "vulkan", "torchvulkan"),
    ],
)
def test_the_recommendation_suits_the_card_and_the_system(tmp_path, os, cards, backend, last_word):
    best = diagnose(Setup(os, cards, None).facts(tmp_path)).recommendation
    assert (best.backend, best.installed, best.commands[-1].split()[-1]) == (backend, False, last_word)


def test_a_better_backend_goes_beside_one_that_works(tmp_path):
    best = diagnose(HEALTHY["RX 6750 XT on DirectML"].facts(tmp_path)).recommendation
    assert best.commands[:2] == ["python -m venv .venv-rocm", "./.venv-rocm/Scripts/Activate.ps1"]
    assert not any("uninstall" in command for command in best.commands)


@pytest.mark.parametrize("shell", ["bash", "powershell"])
def test_no_command_removes_torch_before_its_replacement_is_there(tmp_path, shell):
    for number, (*_, setup) in enumerate(BROKEN):
        facts = setup.facts(tmp_path / str(number))
        best = diagnose(replace(facts, system=replace(facts.system, shell=shell))).recommendation
        for command in best.commands if best else ():
            assert "uninstall" not in re.split(r"&&|if \(\$\?\)", command)[0]


def test_old_cards_get_the_nightly_index(tmp_path):
    card = m.Card("AMD Radeon VII", 0x66AF, 90006, "gfx906", 16)
    [command] = diagnose(Setup("Linux", [card], m.CUDA_13).facts(tmp_path)).recommendation.commands
    assert "--force-reinstall --pre --index-url https://nightly.repo.amd.com/" in command


def test_an_apus_memory_is_what_it_may_map(tmp_path):
    m.linux_tree(tmp_path, [m.RAPHAEL, m.RX_7900_XT])
    for device in tmp_path.glob("sys/devices/pci*/*"):
        (device / "mem_info_gtt_total").write_text(str(31 << 30))
    assert [gpu.memory_bytes >> 30 for gpu in linux_gpus(tmp_path)] == [31, 20]


@pytest.mark.parametrize(
    ("answers", "first"),
    [
        (
            [HipAnswer("torch's"), HipAnswer("the system's", [HipGpu("", "0000:03:00.0", "gfx1100")])],
            "torch-misses-gpu",
        ),
        ([HipAnswer("torch's"), HipAnswer("the system's")], "hip-misses-gpu"),
    ],
)
def test_hips_own_answer_tells_a_broken_torch_from_a_broken_rocm(tmp_path, answers, first):
    facts = Setup("Linux", [m.RX_7900_XT], m.ROCM_62, sees_nothing(), other={"hip": answers}).facts(tmp_path)
    assert [finding.id for finding in diagnose(facts).findings if finding.severity == "error"] == [first]


def test_hips_own_answer_outweighs_the_model(tmp_path):
    answer = HipAnswer("torch's", [HipGpu("", "0000:04:00.0", "gfx1036")])
    setup = Setup("Linux", [m.RX_7900_XT, m.RAPHAEL], None, variables={"HIP_VISIBLE_DEVICES": ""})
    facts = setup.facts(tmp_path)
    assert diagnose(facts).hip_devices == []
    assert diagnose(replace(facts, hip=[answer])).hip_devices == [HipDevice(1, "gfx1036")]


def test_one_torchvision_serves_two_releases_of_torch():
    assert "10.2" in RELEASES.torch["2.15"].rocm
    assert _listed_needs("torchvision", "0.29.2") == {"torch": ">=2.14"}
