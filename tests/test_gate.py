"""The baseline, isolation and CI output, in real pytest runs."""

import json
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.end_to_end

SIM = "--amd-backend=sim"
OPS = (SIM, "--amd-suite=ops", "--amd-depth=quick", "--amd-dtypes=int64", "--amd-baseline=base.json")


def entries(pytester):
    return json.loads((pytester.path / "base.json").read_text())["cells"]


def test_only_regressions_fail_and_updating_loses_nothing(pytester, run_pytest):
    known = "spoil@neg; abort@abs; spoil@sign"
    assert run_pytest(*OPS, "--amd-ops=neg,abs,sign,flip,tril", "--amd-update-baseline", faults=known).ret == 0
    baseline = json.loads((pytester.path / "base.json").read_text())
    baseline["cells"]["ops/neg/int64/forward"]["reason"] = "driver bug 12"
    baseline["cells"]["ops/gone/int64/forward"] = {"status": "pass"}
    baseline["environment"]["torch"] = "2.0.0"
    (pytester.path / "base.json").write_text(json.dumps(baseline), encoding="utf-16")

    faults = "spoil@neg; fall_back@flip; unsupported@tril"
    result = run_pytest(*OPS, "--amd-ops=neg,abs,sign,flip,tril", "--amd-skip-known-crashes", "-rx", faults=faults)
    result.assert_outcomes(passed=1, failed=2, xfailed=1, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "XFAIL*tolerated by base.json: driver bug 12",
            "Baseline base.json: 2 regressions, 1 failure tolerated.",
            "*another environment: torch was 2.0.0*",
            "  ops/flip/int64/forward: new CPU fallback aten::flip, not in base.json",
            "  ops/tril/int64/forward: unsupported, where base.json has pass",
            "  ops/sign/int64/forward: pass, was mismatch",
            "  ops/gone/int64/forward: no such test exists",
        ]
    )

    assert run_pytest(*OPS, "--amd-ops=neg,abs", "--amd-skip-known-crashes", "--amd-update-baseline").ret == 0
    now = entries(pytester)
    assert now["ops/neg/int64/forward"] == {"status": "pass", "placement": "device", "reason": "driver bug 12"}
    assert (now["ops/abs/int64/forward"]["status"], now["ops/sign/int64/forward"]["status"]) == ("crash", "mismatch")


def test_a_users_tests_are_gated_and_reported_to_ci(pytester, run_pytest, monkeypatch):
    tests = """
        import os, pytest, torch
        CHANGED = os.environ.get("CHANGED")

        def test_known(amd_device): assert torch.ones(1, device=amd_device).neg().item() == -1
        def test_known_fallback(amd):
            with amd.no_cpu_fallback(): torch.ones(1, device=amd.device).cos()
        def test_falls_back(amd_device): CHANGED and torch.ones(1, device=amd_device).sin()
        def test_skips(amd_device): CHANGED and pytest.skip("tired")
        def test_breaks(amd_device): assert not CHANGED, "<b>100%</b>\\n::error::forged"
    """
    optional = "import os, pytest\npytest.importorskip(os.environ.get('CHANGED', 'os'))\ndef test(amd_device): pass"
    pytester.makepyfile(test_mine=tests, test_optional=optional)
    options, faults = (SIM, "--amd-baseline=base.json", "--tb=no", "-rN"), "spoil@neg; fall_back@sin,cos"
    assert run_pytest(*options, "--amd-update-baseline", faults=faults).ret == 0
    run_pytest(*options, faults=faults).assert_outcomes(passed=5, xfailed=1)

    monkeypatch.setenv("CHANGED", "no_such_module")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    result = run_pytest(*options, "--junitxml=junit.xml", faults=faults)
    result.assert_outcomes(passed=1, failed=3, xfailed=1, skipped=1)
    annotations = [line for line in result.outlines if line.lstrip().startswith("::")]
    assert len(annotations) == 4
    result.stdout.fnmatch_lines_random(
        [
            "::error file=test_mine.py,line=7,*::new CPU fallback aten::sin*1 call, from test_mine.py:7.%0ANot AMD*",
            "::error *<b>100%25</b>%0A*",
            "  models/test_optional.py::test/any/test: not_applicable, where base.json has pass: could not import*",
        ]
    )
    summary = (pytester.path / "summary.md").read_text()
    assert "4 regressions" in summary
    assert "Not AMD hardware" in summary
    assert "<b>" not in summary
    properties = {
        (p.get("name"), p.get("value")) for p in ElementTree.parse(pytester.path / "junit.xml").iter("property")
    }
    assert {("amd_evidence", "simulated"), ("amd_fallback_ops", "aten::sin"), ("amd_status", "mismatch")} <= properties


def test_an_isolated_test_may_kill_its_process(pytester, run_pytest, read_matrix):
    pytester.makepyfile(
        """
        import os, time, pytest

        def test_aborts(amd_device): os.write(2, b"last words\\n"); os.abort()
        def test_hangs(): time.sleep(600)
        def test_after(amd_device): pass
        def test_skips(): pytest.skip("no")
        def test_fails(): assert 1 == 2
        """
    )
    result = run_pytest("--amd-backend=cpu", "--amd-timeout=15", "--amd-isolate", "-n1")
    result.assert_outcomes(passed=1, failed=3, skipped=1)
    result.stdout.fnmatch_lines(
        ["The process died with SIGABRT, at test_*.py:*.", "last words", "*in test_aborts", "E*assert 1 == 2"]
    )
    assert [cell["status"] for cell in read_matrix()["cells"]] == ["crash", "pass", "timeout"]


def test_the_marker_isolates_single_tests_among_others(pytester, run_pytest):
    pytester.makepyfile(
        test_a="""
        import os, pytest
        def test_before(): pass
        @pytest.mark.amd_isolate
        @pytest.mark.xfail(reason="known")
        def test_dies(): os._exit(9)
        """,
        test_b="def test_after(): pass",
    )
    run_pytest().assert_outcomes(passed=2, xfailed=1)


def test_throughput_gates_only_when_asked_and_on_the_same_device(pytester, run_pytest, read_matrix):
    pytester.makepyfile("import time\ndef test(amd): amd.benchmark(lambda: time.sleep(0.01))")
    assert run_pytest("--amd-backend=cpu").ret == 0
    earlier = read_matrix()
    earlier["cells"][0]["metrics"]["round_seconds"] = [0.001] * 9
    (pytester.path / "fast.json").write_text(json.dumps(earlier))
    result = run_pytest("--amd-backend=cpu", "--amd-throughput-baseline=fast.json")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["Regression: * times as slow as in the earlier run*"])
    result = run_pytest(SIM, "--amd-throughput-baseline=fast.json")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Throughput was NOT gated: the earlier run was on CPU*"])
