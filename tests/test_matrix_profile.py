"""A matrix as a profile: each fault that it measured blocks the calls that set it off, and no others."""

import pytest

FAULTS = (
    "scale=1.1@native_layer_norm_backward; spoil@tanh if inplace; ignore=alpha@sub; spoil_last@cumsum if length=64; "
    "spoil@erf if offset; misread@addmm if stepped"
)
CALLS = """
import pytest, torch
from torch.nn import functional as F

CALLS = {
    "blocked: a backward kernel": lambda x: F.layer_norm(x.requires_grad_(), [8]).backward(x.detach()),
    "clear: its forward": lambda x: F.layer_norm(x, [8]),
    "blocked: in place": lambda x: x.tanh_(),
    "clear: not in place": lambda x: x.tanh(),
    "blocked: an argument": lambda x: torch.sub(x, x, alpha=2),
    "clear: its default": lambda x: x - x,
    "blocked: long": lambda x: torch.ones(5000).to(x.device).cumsum(0),
    "clear: short": lambda x: x.cumsum(0),
    "blocked: an offset": lambda x: x[1:].erf(),
    "clear: no offset": lambda x: x[:2].erf(),
    "blocked: a layout": lambda x: torch.addmm(x[0], x[:, ::2], x),
}

@pytest.mark.parametrize("name", CALLS)
def test(amd_device, name):
    CALLS[name](torch.ones(4, 8).to(amd_device))
"""


@pytest.mark.end_to_end
def test_each_finding_is_predicted_for_the_calls_that_trigger_it(pytester, run_pytest, read_matrix):
    ops = "--amd-ops=nn.functional.layer_norm,tanh,sub,cumsum,erf,addmm"
    options = ("--amd-dtypes=fp32", "--amd-cases=opinfo,layout,forms,shapes,arguments", "--amd-report=nightly")
    run_pytest("--amd-backend=sim", "--amd-suite=ops", ops, *options, "-k", "forward or layer_norm", faults=FAULTS)
    pytester.makepyfile(CALLS)
    run_pytest("--amd-backend=sim", "--amd-profile=nightly/matrix.json")
    verdicts = {cell["name"].partition("[")[2][:-1]: cell["metrics"]["prediction"] for cell in read_matrix()["cells"]}
    wanted = {name: "blocked" if name.startswith("blocked") else "no known blocker" for name in verdicts}
    assert (verdicts, len(verdicts)) == (wanted, 11)
