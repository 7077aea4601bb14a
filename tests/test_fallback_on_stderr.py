"""A fallback that is announced only on stderr is seen, and the user's stderr still arrives whole."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import types
import warnings
from collections import Counter

import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.checks.fallback import Watcher
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.files.undo_log import FileChanges
from pytest_amdgpu.program.running import Result
from pytest_amdgpu.program.verdict import judge

MESSAGE = "The operator 'aten::sin.out' is not supported here and will fall back to run on the CPU."
WAYS = {
    "native": lambda: os.write(2, f"{MESSAGE}\n".encode()),
    "print": lambda: print(MESSAGE, file=sys.stderr, flush=True),
    "shown warning": lambda: sys.stderr.write(
        warnings.warn(MESSAGE, stacklevel=1)
        or warnings.formatwarning(MESSAGE, UserWarning, "x.py", 1, "runs on the CPU")
    ),
}


@pytest.fixture
def watcher():
    def fallback_in(message):
        return Backend.fallback_in(Cpu(), message)

    return Watcher(types.SimpleNamespace(device=torch.device("cuda"), allocations=int, fallback_in=fallback_in))


@contextlib.contextmanager
def stderr_into_a_pipe():
    reading, writing = os.pipe()
    original = os.dup(2)
    os.dup2(writing, 2)
    try:
        yield reading
    finally:
        os.dup2(original, 2)
        for descriptor in (original, reading, writing):
            os.close(descriptor)


@pytest.mark.parametrize("way", WAYS)
def test_under_capture_it_counts_once_in_each_block(watcher, capfd, recwarn, way):
    with watcher.watching(Fallbacks()) as outer:
        with watcher.watching(Fallbacks()) as inner:
            WAYS[way]()
        with watcher.watching(Fallbacks()) as clean:
            os.write(2, b"mine\n")
        with watcher.looking_away():
            WAYS[way]()
    assert [(found.ops, found.calls.total()) for found in (outer, inner)] == [(["aten::sin.out"], 1)] * 2
    assert not clean.calls
    assert capfd.readouterr().err.count(MESSAGE) == 2


def test_a_stream_that_is_no_file_is_heard_too(watcher):
    with contextlib.redirect_stderr(io.StringIO()) as stream, watcher.watching(Fallbacks()) as found:
        WAYS["print"]()
    assert (found.ops, stream.getvalue()) == (["aten::sin.out"], f"{MESSAGE}\n")


def test_a_programs_own_log_is_no_fallback(watcher):
    with watcher.watching(Fallbacks()) as found:
        print("The tokenizer runs on the CPU.", file=sys.stderr, flush=True)
    assert not found.calls


def test_without_capture_it_is_relayed(watcher):
    with stderr_into_a_pipe() as pipe:
        with watcher.watching(Fallbacks()) as found:
            os.write(2, b"before \xff\n")
            WAYS["native"]()
        os.write(2, b"after")
        assert os.read(pipe, 1000) == b"before \xff\n" + MESSAGE.encode() + b"\nafter"
    assert found.ops == ["aten::sin.out"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_flood_and_the_last_words_of_a_death_get_through_the_relay():
    script = """
import os
from pytest_amdgpu.process import stderr
with stderr.reading_back(may_relay=True) as read:
    os.write(2, b"x" * 300000)
    assert len(read()) == 300000
    os.write(2, b"last words")
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"x" * 300000 + b"last words")


def test_a_programs_output_adds_only_the_fallbacks_that_are_new():
    request = m.Request(m.Program("train.py", ()), "sim", "", DeviceInfo(0, "sim", "simulated"), "sim:0", True)
    seen = m.Seen(1, True, used_device=True, fallbacks=[("aten::sin", "train.py:3", 1)])
    printed = Counter({"aten::sin.out": 1, "aten::cos.out": 2})
    result = Result(request, [seen], m.Ending("finished"), True, "", 0, printed, FileChanges(), 0)
    [outcome] = [outcome for outcome in judge(result, None).outcomes if outcome.family == m.FALLBACKS]
    assert outcome.fallback_ops == ["aten::cos.out", "aten::sin"]
    assert "aten::cos.out, 2 calls" in outcome.detail


def test_a_librarys_warning_about_its_own_work_is_no_fallback(pytester, run_pytest):
    pytester.makepyfile("""
        import torch, warnings

        def test_it(amd):
            with amd.no_cpu_fallback():
                torch.ones(2, device=amd.device).sin()
                warnings.warn("This policy is intended to run on the CPU")
    """)
    run_pytest("--amd-backend=sim").assert_outcomes(passed=1)


@pytest.mark.end_to_end
@pytest.mark.parametrize("capture", ["fd", "no"])
def test_it_fails_a_users_test(pytester, run_pytest, capture):
    pytester.makepyfile(
        test_user="""
        import os, torch

        def test_block(amd):
            with amd.no_cpu_fallback():
                torch.ones(2).to(amd.device).lgamma()

        def test_option(amd_device):
            os.write(2, b"my own words\\n")
            torch.ones(2).to(amd_device).lgamma()

        def test_healthy(amd_device):
            torch.ones(2).to(amd_device).sin()
        """
    )
    options = ("--amd-backend=sim", "--amd-no-cpu-fallback", f"--capture={capture}", "-rf")
    result = run_pytest(*options, faults="fall_back=stderr@lgamma")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*CPU fallback aten::lgamma*, 1 call*"])
    assert "my own words" in (result.errlines if capture == "no" else result.outlines)
