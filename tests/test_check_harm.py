"""`check` costs the user no file, repeats no side effect and leaves no process behind."""

import gzip
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from pytest_amdgpu.process import lifetime
from pytest_amdgpu.program import runtime_variables

TRAINING = """
import gzip, torch
model = torch.nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with open("train.log", "w") as log, gzip.open("metrics.gz", "at") as metrics:
    for epoch in range(200):
        model(torch.randn(16, 8).cuda()).square().mean().backward()
        optimizer.step()
        print(epoch, file=log, flush=True), print(epoch, file=metrics, flush=True)
        torch.save({"epoch": epoch}, "best.pt")
        open("fresh.txt", "w").close()
        epoch == 2 and torch.ones(1).cuda().erf()
"""


@pytest.fixture
def real_run(pytester):
    files = {"best.pt": b"epoch 199", "train.log": b"a long log", "metrics.gz": gzip.compress(b"metrics")}
    for name, data in files.items():
        (pytester.path / name).write_bytes(data)
    return lambda: {name: (pytester.path / name).read_bytes() for name in files} == files


@pytest.mark.end_to_end
@pytest.mark.parametrize(("faults", "status"), [("", 0), ("abort@erf", 1)])
def test_a_run_that_is_cut_short_leaves_a_real_runs_files_as_they_were(
    pytester, check, read_matrix, real_run, faults, status
):
    result = check("--steps=5", "train.py", source=TRAINING, faults=faults)
    assert (result.ret, real_run()) == (status, True)
    result.stdout.fnmatch_lines(["*as they were before: train.log, metrics.gz, best.pt.", "*New: fresh.txt."])
    assert next(pytester.path.glob("amd-report/files/*/written/train.log")).read_text().startswith("0\n1\n2\n")
    assert any("best.pt" in note for note in read_matrix()["cells"][0]["notes"])


@pytest.mark.end_to_end
def test_a_program_that_finishes_has_all_of_its_effects_and_the_originals_are_kept(pytester, check):
    source = """
        import atexit, csv, gzip, multiprocessing, time, torch
        from concurrent.futures import ThreadPoolExecutor

        def write_slowly(name):
            time.sleep(1)
            with open(name, "w") as file:
                file.write("whole")

        rows = csv.writer(open("rows.csv", "w"))  # never closed
        rows.writerow([torch.ones(2).cuda().sum().item()])
        packed = gzip.open("rows.gz", "wb")
        packed.write(b"whole")
        atexit.register(write_slowly, "at_exit")
        multiprocessing.get_context("fork").Process(target=write_slowly, args=["by_process"]).start()
        ThreadPoolExecutor(1).submit(write_slowly, "by_pool")
    """
    (pytester.path / "rows.csv").write_text("real results")
    result = check("train.py", source=source)
    written = [(pytester.path / name).read_text() for name in ("rows.csv", "at_exit", "by_process", "by_pool")]
    assert (result.ret, written) == (0, ["2.0\n", "whole", "whole", "whole"])
    assert gzip.decompress((pytester.path / "rows.gz").read_bytes()) == b"whole"
    result.stdout.fnmatch_lines(["*the originals are in amd-report/files/*/originals: rows.csv."])
    assert next(pytester.path.glob("amd-report/files/*/originals/rows.csv")).read_text() == "real results"


@pytest.mark.end_to_end
@pytest.mark.parametrize(("backend", "faults"), [("sim", "raise@erf"), ("sim", "abort@erf"), ("sim-directml", "")])
def test_a_failing_program_runs_once(pytester, check, backend, faults):
    source = """
        import torch
        print("started", file=open("starts", "a"))
        x = torch.ones(4).cuda().erf().bfloat16()
        torch.save(x.cpu(), "cache.pt")
    """
    result = check("train.py", source=source, faults=faults, backend=backend)
    assert (result.ret, (pytester.path / "starts").read_text()) == (1, "started\n")
    assert (pytester.path / "cache.pt").exists() == (backend == "sim-directml")  # a prediction carries on
    if faults == "raise@erf":
        result.stdout.fnmatch_lines(["*The same call works on the CPU: aten::erf(float32[[]4[]])."])


@pytest.mark.end_to_end
def test_several_targets_each_start_from_the_same_files_and_write_them_once(pytester, check):
    source = """
        import os, torch
        assert not os.path.exists("cache.pt")
        torch.save(torch.ones(4).cuda().sin().cpu(), "cache.pt")
        print("row", file=open("results.csv", "a"))
    """
    (pytester.path / "results.csv").write_text("old\n")
    assert check("--amd-target=gfx1100,gfx942", "train.py", source=source, backend="sim-rocm").ret == 0
    assert (pytester.path / "results.csv").read_text() == "old\nrow\n"
    assert (pytester.path / "cache.pt").exists()


@pytest.mark.end_to_end
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGHUP", "SIGINT"])
def test_a_check_that_is_killed_leaves_no_process_no_shared_memory_and_no_change(pytester, real_run, name):
    source = """
        import os, subprocess, time, torch
        from multiprocessing import shared_memory
        children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
        memory = shared_memory.SharedMemory(create=True, size=1 << 20)
        torch.save(torch.ones(1).cuda().cpu(), "best.pt")
        print("ready", memory.name, os.getppid(), os.getpid(), *(child.pid for child in children))
        time.sleep(600)
    """
    pytester.makepyfile(train=source)
    command = [sys.executable, "-m", "pytest_amdgpu", "check", "--amd-backend=sim", "train.py"]

    def heed_signals():  # under nohup, or in a shell's background, a child inherits that they are ignored
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed_signals) as process:
        _, memory, *pids = next(line for line in process.stdout if line.startswith("ready")).split()
        process.send_signal(getattr(signal, name))
        output = process.stdout.read()
    deadline = time.monotonic() + 60
    while any(lifetime.is_running(int(pid)) for pid in pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not [pid for pid in pids if lifetime.is_running(int(pid))]
    assert (os.path.exists(f"/dev/shm/{memory}"), real_run()) == (False, True)
    if name == "SIGINT":
        assert (process.returncode, (pytester.path / "amd-report/matrix.html").exists()) == (2, True)
        assert "INTERRUPTED" in output
        assert "as they were before: best.pt" in output


def test_the_runtime_starts_after_the_script_has_set_its_variables_and_a_hang_is_read_from_its_log(pytester, check):
    backend = """
        import os
        print("the runtime starts with", os.environ.get("MY_SETTING"), os.environ.get("HSA_OVERRIDE_GFX_VERSION"))
        assert os.environ["HSA_OVERRIDE_GFX_VERSION"], "this GPU is unusable without it"
    """
    source = """
        import os
        os.environ["HSA_OVERRIDE_GFX_VERSION"] = "10.3.0"
        os.environ["MY_SETTING"] = str(6 * 7)
        import runtime, torch
        torch.ones(1).cuda()
        if os.environ["AMD_LOG_LEVEL"] == "1":
            os.write(2, b":1:rocdevice.cpp: HW Exception Error\\n")
        raise RuntimeError("HIP error: unspecified launch failure")
    """
    pytester.makepyfile(runtime=backend)
    result = check("train.py", source=source, backend="runtime:cpu")
    result.stdout.fnmatch_lines(
        ["the runtime starts with 42 10.3.0", "*FAILED: it can't run on this device", "*The GPU hung*"]
    )


def test_only_variables_that_a_script_always_sets_reach_the_probe(tmp_path, monkeypatch):
    source = """
        import os
        os.environ["HIP_VISIBLE_DEVICES"] = "1"
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        os.environ.setdefault("MIOPEN_FIND_MODE", "2")
        os.environ["HOME"] = "/elsewhere"
        if False:
            os.environ["HSA_OVERRIDE_GFX_VERSION"] = "11.0.0"
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("MIOPEN_FIND_MODE", "1")
    found = runtime_variables.set_by(tmp_path / "train.py")
    assert found == {"HIP_VISIBLE_DEVICES": "1", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}


@pytest.mark.parametrize(
    ("given", "index", "wanted"),
    [
        ({}, 0, {}),
        ({}, 1, {"CUDA_VISIBLE_DEVICES": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "3,2"}, 1, {"CUDA_VISIBLE_DEVICES": "2"}),
        ({"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "4,5,6"}, 2, {"HIP_VISIBLE_DEVICES": "6"}),
    ],
)
def test_the_selected_device_becomes_the_programs_first(monkeypatch, given, index, wanted):
    monkeypatch.setattr(os, "environ", given)
    assert runtime_variables.putting_first(index) == wanted
