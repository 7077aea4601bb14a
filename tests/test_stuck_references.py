"""A CPU kernel that crashes or hangs costs one case."""

import pytest

pytestmark = pytest.mark.end_to_end

STUCK_CPU = """
import os, time, torch
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.suites.ops.entries import entries

def neg(x, **kwargs):
    if x.is_cpu and %s:
        %s
    return torch.neg(x, **kwargs)

object.__setattr__(entries()["neg"], "function", neg)
open_device()
"""


@pytest.mark.parametrize(
    ("where", "what", "note"),
    [
        ("16 in x.shape", "os.abort()", "crashes or hangs on it: neg(float32["),  # while the cases are being planned
        ("65537 in x.shape", "time.sleep(600)", "made no progress for 10 s"),
    ],
)
def test_the_rest_of_its_family_is_still_measured(pytester, run_pytest, read_matrix, where, what, note):
    pytester.makepyfile(stuck_cpu=STUCK_CPU % (where, what))
    options = ("--amd-suite=ops", "--amd-ops=neg", "--amd-dtypes=fp32", "--amd-cases=shapes", "--amd-timeout=20")
    assert run_pytest("--amd-backend=stuck_cpu:sim", *options, "-k", "forward").ret == 0
    [cell] = read_matrix()["cells"]
    assert cell["families"]["shapes"]["pass"] >= 8
    assert [text for text in cell["notes"] if note in text]
