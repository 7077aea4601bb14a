"""Options, configuration and text that real projects have."""

import sys

import pytest

pytestmark = pytest.mark.end_to_end

OPS = ("--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=int64", "--amd-ops=neg")


def test_warnings_may_be_errors(pytester, run_pytest):
    pytester.makepyfile(
        """
        import pytest, torch
        @pytest.mark.amd_isolate
        def test(amd_device): torch.ones(1, device=amd_device)
        """
    )
    run_pytest("--amd-backend=sim", "-W", "error").assert_outcomes(passed=1)
    result = pytester.run(sys.executable, "-m", "pytest_amdgpu", "run", "--amd-backend=sim", *OPS, "-W", "error")
    assert result.ret == 0
    assert "Warning" not in result.stdout.str() + result.stderr.str()


def test_xdists_groups_do_not_change_a_cells_id(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        test_mine="""
        import pytest, torch
        @pytest.mark.xdist_group("gpu")
        @pytest.mark.parametrize("address", ["a@b"])
        def test(amd_device, address): torch.ones(1, device=amd_device)
        @pytest.mark.xdist_group("gpu")
        @pytest.mark.amd_isolate
        def test_isolated(amd_device): torch.ones(1, device=amd_device)
        """
    )
    assert run_pytest("--amd-backend=cpu", "-n1", "--dist=loadgroup").ret == 0
    assert [cell["name"] for cell in read_matrix()["cells"]] == [
        "test_mine.py::test[a@b]",
        "test_mine.py::test_isolated",
    ]


@pytest.mark.parametrize("how", ["-n0", "-n1", "--amd-isolate"])
def test_any_text_in_an_exception_stays_text(pytester, run_pytest, read_matrix, how):
    pytester.makepyfile(
        r"""
        import os, pytest
        def test_file_name(amd_device): raise RuntimeError(os.fsdecode(b"caf\xe9.pt"))
        def test_skip(amd_device): pytest.skip(os.fsdecode(b"caf\xe9.pt"))
        def test_driver(amd_device):
            os.write(2, b"\x1b[2Jlast words\n::error::from the log\n")
            raise RuntimeError("\x1b]0;title\x07failed\n::error::forged\r::warning::forged")
        """
    )
    result = run_pytest("--amd-backend=cpu", how, "--color=no", "-ra")
    assert result.ret == 1
    assert "\x1b" not in result.stdout.str()
    assert not [line for line in result.outlines if line.lstrip().startswith("::")]
    assert "caf?.pt" in read_matrix()["cells"][1]["detail"]


def test_a_drivers_text_in_a_suite_stays_text(pytester, run_pytest):
    pytester.makepyfile(
        rude=r"""
        import torch
        from pytest_amdgpu.backends.sim import open_device
        open_device()
        def neg(x): raise RuntimeError("\x1b[2Jfailed\n::error::forged")
        library = torch.library.Library("aten", "IMPL")
        library.impl("neg", neg, "PrivateUse1")
        """
    )
    result = run_pytest("--amd-backend=rude:sim", *OPS, "--color=no")
    assert result.ret == 1
    assert "forged" in result.stdout.str()
    assert "\x1b" not in result.stdout.str()
    assert not [line for line in result.outlines if line.lstrip().startswith("::")]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
def test_native_toml_takes_lists_and_numbers(pytester, run_pytest, read_matrix):
    pytester.makepyprojecttoml(
        """
        [tool.pytest]
        amd_suite = ["ops"]
        amd_ops = ["abs", "neg"]
        amd_dtypes = "int64"
        amd_depth = "quick"
        amd_timeout = 30.5
        """
    )
    assert run_pytest("--amd-backend=cpu").ret == 0
    assert [cell["name"] for cell in read_matrix()["cells"]] == ["abs", "neg"]
