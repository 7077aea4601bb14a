"""The ops suite, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time

import jsonschema
import psutil
import pytest

from pytest_amdgpu.results.document import json_schema

pytestmark = pytest.mark.end_to_end

QUICK = ("--amd-backend=sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=float32")


def test_each_fault_costs_its_own_cell_and_xdist_gives_the_same(pytester, run_pytest, read_matrix):
    faults = (
        "abort@ceil; segfault@floor; hang@frac; lose_device@trunc; scale=1.001@erf; unsupported@exp2; raise@log2;"
        "fall_back@tan; fall_back=stderr@atan; fall_back=silent@log10"
    )
    expected = {"ceil": "crash", "floor": "crash", "frac": "timeout", "trunc": "error", "erf": "mismatch"}
    expected |= {"exp2": "unsupported", "log2": "error", "linalg.det.singular": "not_applicable"}
    expected |= dict.fromkeys(("abs", "tan", "atan", "log10", "zeros"), "pass")
    args = (*QUICK, f"--amd-ops={','.join(expected)}", "-k", "forward", "--amd-timeout=1.5")

    result = run_pytest(*args, "--html=pages/pytest.html", faults=faults)

    assert result.ret == 1
    result.assert_outcomes(passed=5, failed=6, xfailed=1, skipped=1)
    matrix = read_matrix()
    cells = {cell["name"]: cell for cell in matrix.pop("by_id").values()}
    jsonschema.validate(matrix, json_schema())
    assert {name: cell["status"] for name, cell in cells.items()} == expected
    assert (matrix["complete"], matrix["evidence"], matrix["environment"]["backend"]) == (True, "simulated", "sim")
    for name in ("tan", "atan", "log10"):
        assert (cells[name]["placement"], cells[name]["fallback_ops"]) == ("fallback", [f"aten::{name}"])
    assert (cells["abs"]["placement"], cells["abs"]["aten_ops"]) == ("device", ["aten::abs"])
    assert cells["ceil"]["aten_ops"] == ["aten::ceil"]
    assert cells["erf"]["metrics"]["max_rel_error"] == pytest.approx(1e-3, rel=0.01)
    assert len(list((pytester.path / "amd-report/repro").iterdir())) == 6
    assert "Not AMD hardware" in (pytester.path / "amd-report/matrix.html").read_text(encoding="utf-8")
    assert 'href="../amd-report/matrix.html"' in (pytester.path / "pages/pytest.html").read_text(encoding="utf-8")

    run_pytest(*args, "-n2", "--amd-report=spread", faults=faults)

    def stable(matrix):  # a death's log holds addresses
        return [{**cell, "detail": cell["detail"].splitlines()[:1]} for cell in matrix["cells"]]

    assert stable(read_matrix("spread")) == stable(matrix)


def test_a_dtype_that_aborts_is_found_out_once(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        counted="""
        from pytest_amdgpu.backends.sim import open_device
        open_device()
        with open("starts", "a") as log: print("start", file=log)
        """
    )
    args = ("--amd-backend=counted:sim", "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=bf16,fp32")
    run_pytest(*args, "--amd-ops=a?os*,sin*", faults="abort@copy if dtype=bfloat16")
    matrix = read_matrix()
    assert {(cell["dtype"], cell["status"]) for cell in matrix["cells"]} == {("bfloat16", "crash"), ("float32", "pass")}
    assert len((pytester.path / "starts").read_text().split()) == 3
    assert matrix["evidence"] == "unknown"


def test_ops_that_the_catalogue_lacks_are_reported(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        newer="""
        from pytest_amdgpu.suites.ops.entries import entries
        entries()["brand_new"] = entries()["abs"]
        """
    )
    result = run_pytest(*QUICK, "--amd-backend=newer:cpu", "--amd-ops=abs")
    result.stdout.fnmatch_lines(["Ops of this torch that pytest-amdgpu has no tests for: brand_new"])
    assert read_matrix()["uncatalogued_ops"] == ["brand_new"]


def test_a_run_of_nothing_but_inapplicable_cells_is_not_green(run_pytest):
    assert run_pytest(*QUICK, "--amd-ops=jiterator_unary").ret == 4


def test_suites_run_alone_or_beside_named_paths(pytester, run_pytest):
    pytester.makepyfile(test_mine="def check_mine(): pass")
    pytester.makeini("[pytest]\npython_functions = check_*")
    args = (*QUICK, "--amd-ops=abs", "--collect-only", "-q")
    assert sum("::" in line for line in run_pytest(*args).outlines) == 2
    assert sum("::" in line for line in run_pytest(*args, "test_mine.py").outlines) == 3


def test_the_run_command_ignores_the_folders_configuration(pytester, read_matrix):
    pytester.makeconftest("raise SystemExit('conftest was read')")
    pytester.makeini("[pytest]\naddopts = --no-such-option")
    result = pytester.run(sys.executable, "-m", "pytest_amdgpu", "run", *QUICK, "--amd-ops=abs")
    assert result.ret == 0
    assert len(read_matrix()["cells"]) == 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_an_interrupted_run(tmp_path, how):
    marker = tmp_path / "hanging"
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", *QUICK, "--amd-ops=abs,sinh,tan"],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_AMDGPU_SIM_FAULTS": f"hang@sinh if once={marker}"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    while not marker.exists():
        assert process.poll() is None
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)

    assert process.wait(60) != 0
    assert children
    assert not [child for child in psutil.wait_procs(children, timeout=5)[1] if child.status() != "zombie"]
    if how != signal.SIGKILL:
        matrix = json.loads((tmp_path / "amd-report/matrix.json").read_text())
        assert not matrix["complete"]
        assert {(cell["name"], cell["status"]) for cell in matrix["cells"]} == {
            ("abs", "pass"),
            ("sinh", "not_run"),
            ("tan", "not_run"),
        }
