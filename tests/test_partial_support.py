"""An op that lacks only some edge cases passes, and says what it lacks."""

import pytest

from pytest_amdgpu.report import wording
from pytest_amdgpu.results.baseline import Baseline, Entry, Origin, updated
from pytest_amdgpu.results.diff import compare
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.gate import Gate
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.support import as_working

KEY = CellKey("ops", "narrow_copy", "float32", "forward")
NO_INTEGER_PRODUCTS = """
import torch
from pytest_amdgpu.backends.sim import kernels, open_device

def hook(op, args, kwargs, run):
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    is_product = op._opname in ("mm", "bmm", "addmm", "dot", "mv", "addmv")
    # As on a GPU, an empty product needs no kernel.
    if is_product and tensors[-1].dtype == torch.int64 and all(x.numel() for x in tensors):
        raise NotImplementedError("addmm_cuda not implemented for 'Long'")
    if op._opname == "avg_pool2d" and len(args) > 6:
        raise RuntimeError("Divisor override isn't supported.")
    return run(args, kwargs)

open_device()
kernels.hooks.append(hook)
"""


def lacking(*kinds):
    refused = [Outcome(status="unsupported", family="forms", kind=kind, detail="No.") for kind in kinds]
    cell = to_cell(KEY, [Outcome(status="pass", family="opinfo"), *refused])
    return as_working(cell) if kinds else cell


def test_reports_say_what_it_lacks():
    assert wording.exceptions(lacking("out="), "simulated") == "works, except: forms: out="


@pytest.mark.parametrize(
    ("before", "now", "regresses"),
    [((), ("out=",), True), (("out=",), ("out=",), False), (("out=",), ("in-place",), True), (("out=",), (), False)],
)
def test_losing_a_form_is_a_regression(before, now, regresses):
    gate = Gate("base.json", updated(Baseline(), Origin(), [lacking(*before)]).cells)
    assert bool(gate.regression(lacking(*now))) == regresses
    assert bool(compare([lacking(*before)], [lacking(*now)]).regressions) == regresses


def test_a_baseline_that_has_it_as_unsupported_sees_an_improvement():
    assert Gate("base.json", {KEY.id: Entry("unsupported")}).improvement(lacking("out=")) == "pass, was unsupported"
    assert not Gate("base.json").regression(lacking("out="))


@pytest.mark.end_to_end
@pytest.mark.parametrize("families", ["opinfo,forms,shapes", "forms,shapes"])
def test_a_missing_form_is_told_from_a_missing_kernel(families, run_pytest, read_matrix, pytester):
    pytester.makepyfile(gaps=NO_INTEGER_PRODUCTS)
    ops = "neg,abs,mm,einsum,inner,nn.functional.linear,nn.functional.avg_pool2d"
    options = f"--amd-ops={ops}", "--amd-dtypes=int64", f"--amd-cases={families}"
    faults = "unsupported@neg if rank=8; unsupported@abs"
    result = run_pytest("--amd-backend=gaps:sim", "--amd-suite=ops", *options, faults=faults)
    assert result.ret == 0
    cells = {cell["name"]: cell for cell in read_matrix()["cells"]}
    # All the derived cases of avg_pool2d come from samples that set the refused option.
    working = {"neg", "nn.functional.avg_pool2d"} if "opinfo" in families else {"neg"}
    assert {name for name, cell in cells.items() if cell["status"] != "unsupported"} == working
    assert cells["neg"]["notes"] == ["Works, except for: shapes: rank above 8."]
    assert [problem["status"] for problem in cells["neg"]["problems"]] == ["unsupported"]
    assert cells["einsum"]["cases"]["pass"] > 10
