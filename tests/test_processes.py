"""The one way to run a child, against children that really misbehave."""

import os
import sys
import threading
import time

import pytest

from pytest_amdgpu.process.launching import output_of, run_forked


def test_a_flood_is_cut_off_and_its_reader_ends():
    before = set(threading.enumerate())
    assert output_of([sys.executable, "-c", "while True: print('x')"], 60).split() == ["x"] * 2000
    for reader in set(threading.enumerate()) - before:
        reader.join(10)
        assert not reader.is_alive()


def test_a_grandchild_that_holds_the_pipe_is_not_waited_for():
    code = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']); print(1)"
    start = time.monotonic()
    assert output_of([sys.executable, "-c", code], 60).strip() == "1"
    assert time.monotonic() - start < 30


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_work_leaves_what_it_wrote_and_its_last_words():
    def work(file):
        file.write(b"so far")
        os.write(2, b"x" * 5000 + b"the end")
        os._exit(3)

    assert run_forked(work) == (3, b"so far", "x" * 1993 + "the end")
