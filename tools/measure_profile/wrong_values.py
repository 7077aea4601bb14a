"""Wrong values that the ops suite found with the real DirectML.dll. The null adapter can't show them.

Each has an example: code that gives `result`, on `device`. CI runs them under Wine, and fails if one comes out right.
"""

from typing import NamedTuple

from pytest_amdgpu.prediction.profile import HAS_NAN, Rule


class WrongValue(NamedTuple):
    rule: Rule
    code: str


WRONG_VALUES = (
    WrongValue(
        Rule("aten::amax.out", (HAS_NAN,), "mismatch", "the NaN is dropped"),
        "result = torch.tensor([1.0, float('nan'), 2.0]).to(device).amax(0)",
    ),
    WrongValue(
        Rule("aten::sum.IntList_out", ("self is empty", "out is not empty"), "mismatch", "the result is uninitialised"),
        "[torch.full((5,), 7.0).to(device) for _ in range(9)]; result = torch.ones(0, 5).to(device).sum(0)",
    ),
    WrongValue(
        Rule("aten::_cdist_forward", (), "mismatch", "an input is overwritten"),
        "result = torch.rand(5, 3).to(device); torch.cdist(result, torch.rand(5, 3).to(device))",
    ),
)
