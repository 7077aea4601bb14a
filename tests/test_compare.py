"""What the one judge refuses under every policy, however loose."""

import pytest
import torch

from pytest_amdgpu.numerics import policies
from pytest_amdgpu.numerics.compare import EXACT, compare, compare_input
from pytest_amdgpu.suites.ops import tolerance

RIGHT = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).half()
POLICIES = {
    "exact": EXACT,
    "moving": tolerance.exact_policy(torch.float16),
    "near the CPU": tolerance.near_cpu_policy(torch.float16, 1e-4),
    "one op": policies.one_op(RIGHT),
    "layer": policies.for_layer(4e-3, 1.0, 512.0),
    "block": policies.for_block(RIGHT, RIGHT.double(), 4e-3),
    "model": policies.whole_model(1e-2),
    "against float32": policies.against_float32(torch.float16, torch.float16),
    "plausible": policies.plausible(torch.float16),
    "update": policies.twin_update(RIGHT / 100),
}


def with_one(value):
    changed = RIGHT.clone()
    changed[3, 5] = value
    return changed


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_every_policy_checks_the_form_each_non_finite_value_and_single_elements(policy):
    assert not compare(RIGHT.clone(), RIGHT, policy).is_wrong
    assert compare(RIGHT.float(), RIGHT, policy).kind == "wrong_dtype"
    assert compare(RIGHT[None], RIGHT, policy).kind == "wrong_shape"
    assert compare(RIGHT * 1.2, RIGHT, policy).kind == "wrong_values"
    one = compare(with_one(RIGHT[3, 5] + 5), RIGHT, policy)  # 1% of the norm
    assert one.kind == "wrong_values"
    values = 0.0, torch.nan, torch.inf, -torch.inf
    for found in values:
        kinds = [compare(with_one(found), with_one(wanted), policy).kind for wanted in values]
        assert kinds == [None if wanted is found else "wrong_non_finite" for wanted in values]


def test_an_input_may_not_change_by_one_bit():
    assert not compare_input(with_one(torch.nan), with_one(torch.nan)).is_wrong
    difference = compare_input(with_one(1 + 2**-10), with_one(1))
    assert (difference.kind, difference.index, difference.wrong) == ("changes_input", (3, 5), 1)


def test_a_masked_logit_does_not_drown_the_other_values():
    masked = with_one(torch.finfo(torch.float16).min)
    spoiled = torch.where(masked < -1e4, masked, masked * 1.03)
    assert compare(spoiled, masked, policies.one_op(masked)).kind == "wrong_values"
