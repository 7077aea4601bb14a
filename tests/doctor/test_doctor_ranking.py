"""Which of a text's several causes --explain leads with."""

import pytest

from pytest_amdgpu.doctor.explaining import explain
from pytest_amdgpu.doctor.facts import AMD, Build, Facts, Gpu, System

NO_KERNELS, NO_GPUS = "HIP error: invalid device function", "RuntimeError: No CUDA GPUs are available"
CRASH = "Segmentation fault (core dumped)"
RX_6600, RX_7900 = Gpu("RX 6600", AMD, target="gfx1032"), Gpu("RX 7900 XT", AMD, target="gfx1100")
RYZEN = Gpu("Radeon Graphics", AMD, target="gfx90c", integrated=True)


def machine(*gpus, os="Linux", **facts):
    return Facts(System(os, "3.12"), list(gpus), **facts)


@pytest.mark.parametrize(
    ("log", "facts", "first_fix"),
    [
        (NO_KERNELS, machine(), "Install a build for the card"),
        (NO_KERNELS, machine(RX_6600), "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        (f"/home/a/main.py on gfx1032: {NO_KERNELS}", machine(), "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
        (f"/home/a: built for gfx900 gfx906 gfx1030 gfx1100: {NO_KERNELS}", machine(), "Install a build for the card"),
        (NO_KERNELS, machine(RX_6600, os="Windows"), "Install a build for the card"),
        (NO_KERNELS, machine(RX_7900, RYZEN, os="Windows"), "HIP_VISIBLE_DEVICES"),
        (CRASH, machine(RYZEN, variables={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}), "Unset it"),
        (CRASH, machine(RYZEN, torch=Build("2.13.0a0+rocm7.14.0a20260612")), "the nightly that last worked"),
        (f"torch 2.9.0.dev20250801+rocm6.4\n{CRASH}", machine(), "the nightly that last worked"),
        (CRASH, machine(RYZEN, torch=Build("2.9.1+rocm6.4")), "checks the build"),
        ("HIP error: invalid argument", machine(RX_7900), "Find the call"),
        ("in scaled_dot_product_attention\nHIP error: invalid argument", machine(), "enable_flash_sdp(False)"),
        ("Memory access fault by GPU node-1", machine(RX_7900), "Find the call"),
        (NO_GPUS, machine(RX_7900), "prints the install command"),
        (NO_GPUS, machine(RX_7900, os="Windows"), "prints the install command"),
        (rf"C:\ComfyUI-Zluda\main.py {NO_GPUS}", machine(), "Update ZLUDA"),
        (NO_GPUS, machine(RX_7900, os="WSL2"), "libhsa-runtime64.so"),
    ],
)
def test_the_cause_that_suits_the_log_and_the_machine_leads(log, facts, first_fix):
    [finding] = explain(log, facts)
    assert first_fix in finding.fix.splitlines()[0]


def test_other_causes_follow_unless_they_are_ruled_out():
    [anywhere], [here] = (explain(NO_KERNELS, facts) for facts in (machine(), machine(RX_7900, os="Windows")))
    assert all(words in anywhere.fix for words in ("10.3.0", "Polaris", "HIP_VISIBLE_DEVICES"))
    assert [words in here.fix for words in ("10.3.0", "Polaris", "HIP_VISIBLE_DEVICES")] == [False, False, True]
