"""After one reset of the GPU, however it arrives, no work of that kind reaches the GPU again unasked."""

import pytest
from msgspec.structs import replace

from pytest_amdgpu.process.shared_answers import SharedAnswers
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.gate import Gate
from pytest_amdgpu.results.outcomes import failure, to_cell
from pytest_amdgpu.session.resets import ResetLog

pytestmark = pytest.mark.end_to_end

RADEON = """
import os, time
from pytest_amdgpu.backends.sim import kernels, open_device

open_device()
calls, lost = [], []

def reset(how):
    with open("resets", "a") as file:
        file.write("x")
    if how == "timeout":
        time.sleep(600)
    if how == "abort":
        os.write(2, b"HW Exception by GPU node-1 reason :GPU Hang")
        os.abort()
    if os.environ.get("AMD_LOG_LEVEL"):
        os.write(2, b"PAL failed to submit CMD! result:-7\\n" + b"hipModuleLaunchKernel: Returned an error\\n" * 200)
    lost.append(True)

def kernel(op, args, kwargs, run):
    if not lost and {when}:
        reset("{how}")
    if lost:
        raise RuntimeError("HIP error: unspecified launch failure")
    return run(args, kwargs)

kernels.hooks.append(kernel)
"""
OPS = ("--amd-suite=ops", "--amd-ops=sin,exp", "--amd-dtypes=fp32,fp16", "--amd-depth=quick")
SIN = 'op._opname == "sin"'


@pytest.fixture
def run(pytester, run_pytest):
    """Runs pytest on a device that resets `when` it meets an op. Gives the exit status, and all the resets so far."""

    def run(when, how, *options, faults=""):
        pytester.makepyfile(radeon=RADEON.format(when=when, how=how))
        status = run_pytest("--amd-backend=radeon:sim", *options, faults=faults).ret
        return status, len((pytester.path / "resets").read_text())

    return run


def statuses(matrix, name):
    return sorted(cell["status"] for cell in matrix["cells"] if name in cell["name"])


@pytest.mark.parametrize(
    ("how", "more", "status"),
    [("timeout", "--amd-timeout=1", "timeout"), ("exception", "-n0", "error"), ("abort", "-n2", "crash")],
)
def test_an_op_resets_the_gpu_once_in_all_its_dtypes_phases_and_workers(run, read_matrix, how, more, status):
    assert run(SIN, how, *OPS, more) == (1, 1)
    assert statuses(read_matrix(), "sin") == sorted([status, *["not_run"] * 3])
    assert statuses(read_matrix(), "exp") == ["pass"] * 4
    left_out = next(cell for cell in read_matrix()["cells"] if cell["status"] == "not_run")
    assert "reset in ops/sin/" in left_out["detail"]


def test_resuming_does_not_repeat_a_reset_but_asking_for_a_cell_does(run, read_matrix):
    assert run(SIN, "abort", *OPS, "-x") == (1, 1)
    assert run(SIN, "abort", *OPS, "--amd-resume") == (1, 1)
    assert statuses(read_matrix(), "sin") == ["crash", *["not_run"] * 3]
    assert run(SIN, "abort", "--amd-rerun=ops/sin/float16/forward") == (1, 2)


def test_a_baseline_that_tolerates_a_reset_can_pass(run):
    assert run(SIN, "abort", *OPS, "--amd-baseline=known.toml", "--amd-update-baseline") == (0, 1)
    assert run(SIN, "abort", *OPS, "--amd-baseline=known.toml") == (0, 2)


def test_a_reset_in_a_step_that_only_gathers_facts_counts_too(run, read_matrix):
    traced = f"{SIN} and any(frame.name == '_trace' for frame in __import__('traceback').extract_stack())"
    assert run(traced, "abort", *OPS) == (1, 1)
    assert statuses(read_matrix(), "sin") == ["crash", *["not_run"] * 3]


def test_the_search_for_the_largest_batch_skips_miopens_on_a_radeon(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        searching="""
        import functools, os
        from pytest_amdgpu.backends import module
        from pytest_amdgpu.backends.sim import kernels, open_device

        def kernel(op, args, kwargs, run):
            if op._opname == "convolution" and len(args[0]) > 16:
                if os.environ.get("MIOPEN_FIND_MODE") != "FAST":
                    os.abort()
                raise RuntimeError("HIP out of memory")
            return run(args, kwargs)

        open_device()
        kernels.hooks.append(kernel)
        module.DeviceInfo = functools.partial(module.DeviceInfo, arch="gfx1100")
        """
    )
    options = "--amd-suite=memory", "--amd-max-batch", "--amd-depth=quick", "-k", "unet.max_batch"
    assert run_pytest("--amd-backend=searching:sim", *options).ret == 0
    assert read_matrix()["cells"][0]["metrics"]["largest_batch"] == 16


def test_one_convolutions_reset_stops_the_other_layers(run, read_matrix):
    options = "--amd-suite=kernels", "--amd-depth=quick", "-k", "conv1d or conv2d or conv3d"
    assert run('op._opname == "convolution"', "exception", *options) == (1, 1)
    assert set(statuses(read_matrix(), "conv")[1:]) == {"not_run"}


@pytest.mark.parametrize(("how", "status"), [("exception", "error"), ("abort", "crash")])
def test_an_isolated_test_that_hangs_the_gpu_is_named_and_not_tried_again(pytester, run, read_matrix, how, status):
    pytester.makepyfile(
        test_own="""
        import pytest, torch

        @pytest.mark.parametrize("size", [1, 2])
        def test_sin(amd_device, size):
            torch.ones(size).to(amd_device).sin()

        def test_exp(amd_device):
            torch.ones(1).to(amd_device).exp()
        """
    )
    assert run(SIN, how, "--amd-isolate") == (1, 1)
    other, first, second = read_matrix()["cells"]
    assert [cell["status"] for cell in (first, second, other)] == [status, "not_run", "pass"]
    assert [problem["code"] for problem in first["problems"]] == ["gpu_hang"]


CONV = "ops/nn.functional.conv2d/float16/forward"
RESNET, GPT = "throughput/resnet50/float32/inference", "memory/gpt/float32/training"


@pytest.mark.parametrize(
    ("culprit", "family", "left_out", "kept"),
    [
        (
            CONV,
            "opinfo",
            ["ops/nn.functional.conv3d/float32/backward", "kernels/conv1d.a.b/float32/forward", RESNET],
            GPT,
        ),
        (CONV, "grids", ["ops/nn.functional.conv1d/float32/forward"], RESNET),
        ("kernels/conv3d.a.b/float16/forward", "shapes", [RESNET], CONV),
        ("fp16/resnet18.autocast/float16/inference", "", ["export/resnet18.onnx/float32/inference", RESNET], GPT),
        ("multi_gpu/collective.reduce/int64/forward", "", ["multi_gpu/collective.broadcast/float32/forward"], GPT),
    ],
)
def test_a_reset_stops_work_of_its_kind_and_size_in_every_suite(culprit, family, left_out, kept):
    hang = replace(failure(Cause.GPU_HANG, "", "error"), family=family)
    resets = ResetLog(SharedAnswers(None), lambda: [to_cell(CellKey.parse(culprit), [hang])])
    assert [cell for cell in (*left_out, kept) if resets.left_out(CellKey.parse(cell), Gate())] == left_out
