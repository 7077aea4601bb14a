"""Judging one saved call by itself."""

import msgspec
import pytest
import torch

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.checks.one_call import check_call
from pytest_amdgpu.numerics.call import Call

aten = torch.ops.aten
X = torch.ones(4, 6)


@pytest.fixture
def judge():
    def run(op, *args, faults="", values=()):
        backend = registry.create("sim")
        backend.device = open_device(faults)
        saved = msgspec.json.encode(Call.of(op, args, cpu_is_device=True))
        return check_call(msgspec.json.decode(saved, type=Call), backend, values=values)

    yield run
    open_device("")


@pytest.mark.parametrize(("faults", "status"), [("", "pass"), ("scale=1.01@mm", "mismatch"), ("raise@mm", "error")])
def test_a_call_gets_the_devices_verdict(judge, faults, status):
    outcome = judge(aten.mm.default, X, X.T, faults=faults)
    assert (outcome.status, bool(outcome.script)) == (status, status != "pass")


def test_a_call_that_the_cpu_refuses_is_not_the_devices_failure(judge):
    assert judge(aten.mm.default, X, X, faults="raise@mm").status == "not_applicable"


@pytest.mark.parametrize(("faults", "status"), [("", "pass"), ("scale=1.1@_thnn_fused_*_backward*", "mismatch")])
def test_a_recurrent_cells_backward_op_is_judged_with_its_forward(judge, faults, status):
    lstm = judge(
        aten._thnn_fused_lstm_cell_backward_impl.default, X, None, X, X, torch.ones(4, 24), True, faults=faults
    )
    gru = judge(aten._thnn_fused_gru_cell_backward.default, X, torch.ones(4, 30), False, faults=faults)
    assert (lstm.status, gru.status) == (status, status)


def test_given_values_are_used(judge):
    assert judge(aten.tanh.default, X, faults="spoil@tanh if far").status == "pass"
    assert judge(aten.tanh.default, X, faults="spoil@tanh if far", values=[X * 100]).status == "mismatch"


@pytest.mark.parametrize(("faults", "status"), [("", "pass"), ("scale=1.1@native_layer_norm_backward", "mismatch")])
def test_a_backward_op_is_judged_with_its_forward(judge, faults, status):
    saved, weight = torch.ones(4, 1), torch.ones(6)
    arguments = X, X, [6], saved, saved, weight, weight, [True] * 3
    assert judge(aten.native_layer_norm_backward.default, *arguments, faults=faults).status == status
