import pytest

COUNTING_BACKEND = """
import pathlib
from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.backends.sim import Simulated

class Card(Simulated):
    def describe(self):
        with pathlib.Path(__file__).with_name("opened").open("a") as log:
            print("once", file=log)
        return [DeviceInfo(0, "Test card", "simulated", arch="gfx1031", memory_bytes=8 * 2**30 - 2**24)]
"""


@pytest.fixture
def card(pytester):
    """A third party's backend, registered through the entry point."""
    pytester.makepyfile(card=COUNTING_BACKEND)
    metadata = pytester.mkdir("card-1.dist-info")
    (metadata / "METADATA").write_text("Name: card\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pytest_amdgpu.backends]\ncard = card:Card\n")
    return "--amd-backend=card"


def test_without_hardware_tests_skip_and_say_what_was_found(pytester, run_pytest):
    pytester.makepyfile(
        """
        import sys, pytest

        def test_dml(dml_device): assert 0
        def test_rocm(rocm_device): assert 0
        def test_opencl(opencl_device): assert 0
        def test_any(amd_device): assert 0
        @pytest.mark.amd_rocm
        def test_marked(): assert 0
        @pytest.mark.amd_requires(min_memory_gb=1)
        def test_requires(): assert 0
        @pytest.mark.amd_xfail("rocm", reason="no")
        @pytest.mark.amd_skip(backend="directml")
        def test_plain(): assert "torch" not in sys.modules
        """
    )
    result = run_pytest("-rs")
    result.assert_outcomes(passed=1, skipped=6)
    assert result.ret == 0
    result.stdout.fnmatch_lines_random(
        ["*needs directml: the torch_directml package is not installed*", "*needs rocm: torch * is a * build*"]
    )


@pytest.mark.end_to_end
def test_markers_follow_the_device(pytester, run_pytest, card):
    pytester.makepyfile(
        """
        import unittest, pytest
        mark = pytest.mark

        def test_device(amd_device):
            import torch
            assert (torch.ones(2, device=amd_device) * 2).tolist() == [2, 2] and amd_device.type == "sim"
        def test_other_backend(dml_device): assert 0
        @mark.amd_requires(backend=["rocm", "card"], arch="gfx103*", dtype="FP16", min_memory_gb=8, torch=">=2.4")
        def test_all_met(): pass
        @mark.amd_requires(arch="gfx11*")
        def test_arch(): assert 0
        @mark.amd_requires(min_memory_gb=12)
        def test_memory(): assert 0
        @mark.amd_requires(torch="<2")
        def test_torch(): assert 0
        @mark.amd_requires(dtype="bfloat16")
        def test_dtype(): assert 0
        @mark.amd_skip(arch="gfx1031", reason="hangs")
        def test_skip(): assert 0
        @mark.amd_skip("card", arch="gfx900")
        def test_not_all_conditions_hold(): pass
        @mark.amd_xfail("card", reason="no kernel")
        def test_xfail(): assert 0
        @mark.amd_xfail("card")
        def test_xfail_is_strict(): pass
        @mark.amd_directml
        class TestUnit(unittest.TestCase):
            def test_it(self): assert 0
        """
    )
    result = run_pytest(card, "-rsx", faults="abort@copy if dtype=bfloat16")
    result.assert_outcomes(passed=3, skipped=7, xfailed=1, failed=1)
    result.stdout.fnmatch_lines_random(
        [
            "amdgpu: card on Test card (sim:0, gfx1031, torch *",
            "*needs directml: --amd-backend selects card.",
            "*needs arch gfx11[*], and Test card is gfx1031",
            "*needs 12 GB of memory, and Test card has 8.0 GB",
            "*needs bfloat16, and copying it to Test card failed: The process died with SIGABRT",
            "*on Test card (card): hangs",
            "XFAIL*no kernel",
        ]
    )


def test_a_typo_in_a_marker_is_an_error_even_with_no_device(pytester, run_pytest):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.amd_rocm
        @pytest.mark.amd_requires(min_memory=8)
        def test_name(): pass
        @pytest.mark.amd_xfail("direktml")
        def test_backend(): pass
        @pytest.mark.amd_skip(dtype="flaot16")
        def test_dtype(): pass
        @pytest.mark.amd_requires(torch="2.4")
        def test_specifier(): pass
        @pytest.mark.amd_rocm(arch="gfx1100")
        def test_no_arguments(): pass
        @pytest.mark.amd_requires(min_memory_gb="8")
        def test_type(): pass
        """
    )
    result = run_pytest()
    result.assert_outcomes(errors=6)
    result.stdout.fnmatch_lines(["*Did you mean 'min_memory_gb'?*", "*Did you mean 'directml'?*"])


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_detection_happens_once_a_run(pytester, run_pytest, card, workers):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.parametrize("n", range(8))
        @pytest.mark.amd_requires("card")
        def test_it(n): pass
        """
    )
    run_pytest(workers).assert_outcomes(passed=8)
    assert (pytester.path / "opened").read_text().split() == ["once"]


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "source",
    ["", "def test_plain(): pass", "def test_other(rocm_device): pass", "def test_skips(amd_device): pytest.skip()"],
)
def test_a_run_in_which_nothing_used_the_device_is_not_green(pytester, run_pytest, source):
    pytester.makepyfile(f"import pytest\n{source}")
    result = run_pytest("--amd-backend=cpu")
    assert result.ret == 4
    result.stdout.fnmatch_lines(["ERROR: --amd-backend=cpu: no test ran on the device*--amd-suite=all*"])
