"""The example repository and workflows."""

import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def test_the_example_repository_passes_its_gate_and_skips_with_no_gpu(pytester, run_pytest):
    shutil.copytree(CHECKOUT / "examples/model_repository", pytester.path, dirs_exist_ok=True)
    result = run_pytest("--amd-backend=sim")
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(["Baseline amd-baseline.json: 0 regressions, 0 failures tolerated."])
    assert run_pytest("--amd-backend=sim", faults="scale=1.01@addmm").ret == 1
    run_pytest().assert_outcomes(skipped=5)


def test_the_workflows_are_valid(require):
    require(shutil.which("actionlint"), "actionlint")
    workflows = [*CHECKOUT.glob("examples/workflows/*.yml"), *CHECKOUT.glob(".github/workflows/*.yml")]
    subprocess.run(["actionlint", *workflows], check=True)
