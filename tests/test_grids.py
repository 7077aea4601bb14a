"""The grids family asks of a GPU only what its libraries can do in good time."""

import pytest
from msgspec import structs

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import failure
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.families import grids
from pytest_amdgpu.suites.ops.suite import _is_beyond_a_launch_limit
from pytest_amdgpu.suites.ops.tasks import seeds_for

ATTENTION = "nn.functional.scaled_dot_product_attention.flash"


@pytest.mark.parametrize(
    ("op", "most"), [("nn.functional.conv2d", 2**16 + 1), ("linalg.eigvalsh", 0), ("bmm", 2**20 + 3)]
)
def test_ops_that_loop_on_the_host_get_no_huge_batch_even_at_full_depth(op, most):
    cases = grids.cases(seeds_for(OpCell(op, "float32", depth="full")))
    assert max((max(case.operands[0].value.shape) for _, case in cases), default=0) == most


@pytest.mark.parametrize(
    ("op", "family", "text", "is_by_design"),
    [
        (ATTENTION, "grids", "HIP error: invalid configuration argument", True),
        ("nn.functional.pad.reflect", "grids", "the batch size should be smaller than 65536", True),
        (ATTENTION, "opinfo", "HIP error: invalid configuration argument", False),
        ("nn.functional.layer_norm", "grids", "HIP error: invalid configuration argument", False),
        ("bmm", "grids", "failed for the shape [65536, 1, 2]", False),
    ],
)
def test_only_a_launch_limit_of_pytorchs_own_is_a_refusal(op, family, text, is_by_design):
    case = structs.replace(failure(Cause.RAISED, f"RuntimeError: {text}", "error"), family=family)
    assert _is_beyond_a_launch_limit(op, case) is is_by_design
