"""Every child's death is read in one way, whether it was a worker, an isolated test or a checked program."""

import pytest

from pytest_amdgpu.process import deaths

HANG = "HW Exception by GPU node-1 (Agent handle: 0x55) reason :GPU Hang"
STACK = """Fatal Python error: Aborted

Stack (most recent call first):
  File "/env/torch/nn/conv.py", line 5 in forward
  File "/project/train.py", line 41 in main
  File "/env/_pytest/python.py", line 9 in call
Extension modules: numpy
"""


@pytest.mark.parametrize(
    ("output", "code", "is_a_reset"),
    [
        ("last words", "process_died", False),
        (HANG, "gpu_hang", True),
        (HANG + "\nlater noise" * 100, "gpu_hang", True),
        ("Memory access fault by GPU node-1", "gpu_memory_fault", False),
    ],
    ids=["an abort", "a hang", "a buried hang", "a memory fault"],
)
def test_the_drivers_words_give_the_cause(output, code, is_a_reset):
    outcome = deaths.crash(-6, deaths.last_output(f"{output}\n{STACK}")).outcome()
    assert (outcome.status, outcome.code, "gpu_reset" in outcome.metrics) == ("crash", code, is_a_reset)
    assert deaths.with_gpu_fault(outcome, deaths.last_output(output)) == outcome


@pytest.mark.parametrize("on_device", [True, False])
def test_a_timeout_is_a_reset_only_in_the_devices_own_work(on_device):
    outcome = deaths.hang(5, "", on_device).outcome()
    assert (outcome.code, "gpu_reset" in outcome.metrics) == ("hung", on_device)


def test_a_deep_stack_does_not_bury_the_last_words():
    log = deaths.last_output("last words\n" + '  File "/project/deep.py", line 1 in f\n' * 100)
    assert log.startswith("last words")


def test_the_users_line_is_found_and_pytests_frames_are_left_out():
    assert deaths.place_in(STACK, lambda file: file.partition("/project/")[2]) == "train.py:41"
    assert "_pytest" not in deaths.last_output(STACK)
