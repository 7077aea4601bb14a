"""The benchmarks' runner must count all of a command's work, and never pass without measuring."""

import json
import subprocess
import sys

import pytest

from benchmarks.measuring import ROOT, Bench

_WORKER = "import time\nheld = b'x' * 2**27\nwhile time.process_time() < 0.5: pass\ntime.sleep(0.5)"
_DETACHES = f"""
import subprocess, sys, time
subprocess.Popen([sys.executable, "-c", {_WORKER!r}], start_new_session=True)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def measured(code):
    """In a process of its own, since the runner adopts orphans."""
    run = f"Bench(ROOT).run(sys.executable, '-c', {code!r})"
    return python("-c", f"import sys; from benchmarks.measuring import *; u = {run}; print([u.cpu, u.peak])")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the runner")
def test_a_detached_process_that_outlives_the_command_is_counted():
    assert json.loads(measured(_DETACHES).stdout)[0] >= 0.45


def test_the_peak_memory_includes_children():
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {_WORKER!r}])"
    assert json.loads(measured(code).stdout)[1] > 2**27


def test_a_failing_command_gives_no_figure():
    assert "exited with status 3" in measured("raise SystemExit(3)").stderr


def test_a_missed_target_is_marked(tmp_path, capsys):
    bench = Bench(tmp_path)
    bench.figure("met", 1.2, most=1.5)
    bench.figure("slow", 2, most=1.5)
    assert bench.verdicts == [True, False]
    assert capsys.readouterr().out == "met: 1.2 (target: at most 1.5)\nslow: 2 (target: at most 1.5) MISSED\n"


def test_rows_that_match_nothing_fail_and_list_the_choices():
    done = python("-m", "benchmarks", "interfaces", "--rows", "no-such-row")
    assert done.returncode == 1
    assert "check/small" in done.stdout
