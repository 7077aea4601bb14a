import importlib.util

import pytest


@pytest.fixture(autouse=True)
def vulkan(require):
    require(importlib.util.find_spec("torchvulkan"), "torchvulkan and mesa-vulkan-drivers")


def test_a_software_device_is_refused_unless_asked_for(run_pytest):
    result = run_pytest("--amd-backend=vulkan")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*found 0: llvmpipe*(software)*--amd-any-vendor*"])


def test_a_sample_of_ops_passes_in_every_family(run_pytest, read_matrix):
    ops = "mul,sort,gather,nn.functional.dropout,linalg.eigh"
    result = run_pytest(
        "--amd-backend=vulkan", "--amd-any-vendor", "--amd-suite=ops", f"--amd-ops={ops}", "--amd-dtypes=fp32,fp16"
    )
    matrix = read_matrix()
    assert (result.ret, matrix["evidence"]) == (0, "software")
    assert {cell["status"] for cell in matrix["cells"]} == {"pass"}


def test_its_known_faults_are_found(run_pytest, read_matrix):
    args = ("--amd-backend=vulkan", "--amd-any-vendor", "--amd-suite=ops", "--amd-cases=opinfo,values", "-k", "forward")
    run_pytest(*args, "--amd-ops=tanh,atan2", "--amd-dtypes=fp32")
    cells = read_matrix()["cells"]
    assert {(cell["name"], problem["kind"]) for cell in cells for problem in cell["problems"]} >= {
        ("tanh", "tiny"),
        ("atan2", "zeros"),
    }


def test_the_workload_suites_give_a_whole_report(run_pytest, read_matrix):
    args = (
        "--amd-backend=vulkan",
        "--amd-any-vendor",
        "--amd-suite=all",
        "--amd-depth=quick",
        "--amd-dtypes=fp32,fp16",
    )
    result = run_pytest(*args, "--amd-ops=mnist,gpt,accumulate.*,optim.Adam")
    matrix = read_matrix()
    assert (result.ret, matrix["complete"]) == (0, True)
    assert {cell["suite"] for cell in matrix["cells"]} == {"fallback", "fp16", "memory", "throughput", "export"}
