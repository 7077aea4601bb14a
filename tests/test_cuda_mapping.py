"""The mapping of `cuda`, against what CUDA does. Its tests are in `programs/`, since they need a process of their own."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


def test_every_name_and_every_way_to_a_device(pytester, run_pytest):
    pytester.makepyfile(test_mine=(PROGRAMS / "written_for_cuda.py").read_text("utf-8"))
    result = run_pytest("--amd-backend=sim", "--amd-as-cuda", "--tb=short")
    assert result.ret == pytest.ExitCode.OK
    assert result.parseoutcomes()["passed"] > 20
