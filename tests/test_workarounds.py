"""Rules, routes and the search for them, on faults planted in `sim`."""

import json
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open
from pytest_amdgpu.workarounds import directml
from pytest_amdgpu.workarounds.collecting import Failure
from pytest_amdgpu.workarounds.guards import applied
from pytest_amdgpu.workarounds.matching import matches
from pytest_amdgpu.workarounds.rules import Rule, When, read_workarounds, write_workarounds
from pytest_amdgpu.workarounds.search import Search

aten = torch.ops.aten
SAMPLE = Path(__file__).parent / "samples/workarounds-v1.json"


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def sim():
    yield open_device
    open_device("")


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize(
    ("fault", "rule", "work"),
    [
        ("misread@mm if transposed", Rule(("aten::mm",), "contiguous"), lambda x: x[0, 0].T @ x[0, 1]),
        ("spoil@mul if inplace", Rule(("aten::mul_.Tensor",), "out_of_place"), lambda x: (x + 1).mul_(2)),
        ("spoil@mul if mixed", Rule(("aten::mul.Tensor",), "common_dtype"), lambda x: x * (x > 0)),
        ("spoil@tanh if dtype=float16", Rule(("aten::tanh",), "float32"), lambda x: x.half().tanh()),
        ("spoil@tanh if dtype=float32", Rule(("aten::tanh",), "float64"), torch.tanh),
        ("spoil@lerp", directml.LERP, lambda x: (x + 1).lerp_(x * x, 0.1).lerp(x, 0.9)),
        ("spoil@softplus", Rule(("aten::softplus",), "decomposition"), F.softplus),
        ("spoil@sub", Rule(("aten::sub.Tensor", "aten::rsub.Scalar"), "cpu"), lambda x: 1 - x - 2),
        ("spoil@arange", Rule(("aten::arange",), "cpu"), lambda x: x * torch.arange(6, device=x.device)),
        (
            "spoil@native_layer_norm,native_layer_norm_backward",
            Rule(("aten::native_layer_norm", "aten::native_layer_norm_backward"), "cpu"),
            lambda x: F.layer_norm(x, [6], eps=0.1) * x,
        ),
        ("", Rule(("aten::scaled_dot_product_attention",), "cpu"), attention),
        (
            "spoil@mm if length=4",
            Rule(("aten::mm",), "pieces", piece={"input": (4, 4), "mat2": (4, 4)}),
            lambda x: x[0, 0] @ x[0, 1],
        ),
        (
            "spoil@sum if length=4",
            Rule(("aten::sum.dim_IntList",), "pieces", piece={"input": (4, 4, 4, 4)}),
            lambda x: x.sum(2),
        ),
    ],
)
def test_a_route_gives_the_cpus_results_and_gradients(sim, fault, rule, work):
    def run(device):
        x = values(2, 3, 6, 6).to(device).requires_grad_()
        result = work(x)
        result.backward(torch.ones(result.shape, dtype=result.dtype).to(device))
        return result.detach().cpu(), x.grad.cpu()

    device, expected = sim(fault), run("cpu")
    with applied([rule], "sim", on_trial=True):
        torch.testing.assert_close(run(device), expected)
        torch.testing.assert_close(run("cpu"), expected, rtol=0, atol=0)
    if fault:  # and the rule has gone again
        assert not torch.allclose(run(device)[0], expected[0])


def test_directmls_built_in_rules_keep_bfloat16_off_the_device(sim):
    device, x = sim(""), values(3).bfloat16()
    with applied(directml.RULES, "sim", on_trial=True):
        made = x.to(device), x.float().to(device).bfloat16(), torch.zeros(2, dtype=torch.bfloat16, device=device)
        assert {tensor.dtype for tensor in made} == {torch.float32}
        assert torch.equal(made[0].to("cpu", torch.bfloat16), x)


def test_math_attention_avoids_the_fused_kernel():
    device, x = open_device("spoil@_scaled_dot_product_*attention", paths="rocm"), values(2, 2, 8, 8).half()
    try:
        assert not torch.allclose(attention(x.to(device)).cpu(), attention(x), atol=0.01)
        with applied([Rule(("aten::scaled_dot_product_attention",), "math_attention")], "sim", on_trial=True):
            assert torch.allclose(attention(x.to(device)).cpu(), attention(x), atol=0.01)
    finally:
        open_device("", paths="")


def test_the_cpu_route_keeps_writes_in_any_thread(sim):
    device, x, norms = sim("spoil@native_batch_norm"), values(4, 3), [torch.nn.BatchNorm1d(3) for _ in range(2)]
    norms[0](x)
    with applied([Rule(("aten::native_batch_norm",), "cpu")], "sim"):
        thread = threading.Thread(target=norms[1].to(device), args=[x.to(device)])
        thread.start()
        thread.join()
    torch.testing.assert_close(norms[1].running_var.cpu(), norms[0].running_var)


def test_only_the_named_error_is_caught_and_the_programs_own_is_raised(sim):
    x, rule = values(3, 4).to(sim("raise@mm")), Rule(("aten::mm",), "cpu", When(raises="The parameter is incorrect."))
    with applied([rule], "sim"):
        torch.testing.assert_close((x @ x.T).cpu(), values(3, 4) @ values(3, 4).T)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
    with applied([replace(rule, when=When(raises="Another."))], "sim"), pytest.raises(RuntimeError, match="parameter"):
        x @ x.T


def test_a_call_that_its_route_cannot_take_runs_on_the_cpu_and_says_so(sim, capsys):
    x = values(3).to(sim("spoil@tanh"))
    with applied([Rule(("aten::tanh",), "formula")], "sim"):
        torch.testing.assert_close(x.tanh().cpu(), values(3).tanh())
    assert "could not take a call of aten::tanh" in capsys.readouterr().err


# The search

FAULTS = (
    "misread@mm if transposed; spoil@bmm if length=40; spoil@tanh if dtype=float16; spoil@mul if mixed; "
    "abort@cumsum if empty; spoil@neg if rank=4; spoil@add if inplace; "
    "abort@silu; abort@exp,sigmoid; spoil@copy if size=77; spoil@sin if size=77; spoil@max_pool2d_with_indices*"
)
ONES = torch.ones


@pytest.fixture(scope="module")
def device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_AMDGPU_SIM_FAULTS", FAULTS)
        found = Device.detect(Open("sim", None, False), 60, ["pytest_amdgpu.workarounds.trials"])
        yield found
        found.close()


def search_for(device, op, *args, symptom="wrong"):
    search = Search(device)
    search.fix(Failure(Call.of(op, args, cpu_is_device=True), symptom, "It fails."), Path())
    return search


@pytest.mark.parametrize(
    ("op", "failing", "also_routed", "left_alone"),
    [
        (aten.mm.default, (ONES(3, 5).T, ONES(3, 4)), (ONES(9, 2), ONES(7, 2).T), (ONES(5, 3), ONES(3, 4))),
        (
            aten.bmm.default,
            (ONES(2, 4, 99), ONES(2, 99, 4)),
            (ONES(1, 41, 3), ONES(1, 3, 3)),
            (ONES(8, 30, 30), ONES(8, 30, 30)),
        ),
        (aten.tanh.default, (ONES(8).half(),), (ONES(3, 3).half(),), (ONES(8),)),
        (aten.mul.Tensor, (ONES(8), ONES(8).bool()), (ONES(3).bool(), ONES(3)), (ONES(8), ONES(8))),
        (aten.cumsum.default, (ONES(0, 3), 0), (ONES(5, 0), 1), (ONES(2, 3), 0)),
        (aten.neg.default, (ONES(2, 2, 2, 2, 2, 2),), (ONES(1, 1, 1, 1, 9),), (ONES(2, 2, 2, 2),)),
    ],
)
def test_a_rule_is_as_narrow_as_the_trigger_and_no_narrower(device, op, failing, also_routed, left_alone):
    (rule,) = search_for(device, op, *failing).rules
    assert [matches(rule.when, op, args, {}) for args in (failing, also_routed, left_alone)] == [True, True, False]


def test_a_form_that_works_stays_on_its_kernel(device):
    assert search_for(device, aten.add_.Tensor, ONES(4), ONES(4)).rules[0].ops == ("aten::add_.Tensor",)


def test_a_route_that_kills_is_passed_over(device):
    (rule,) = search_for(device, aten.silu.default, ONES(2), symptom="dies").rules
    assert (rule.route, set(rule.ops)) == ("cpu", {"aten::silu", "aten::silu_", "aten::silu.out"})


def test_a_backward_op_follows_its_forward_where_it_has_to(device):
    rules = search_for(device, aten.max_pool2d_with_indices.default, ONES(1, 1, 3, 3), [2, 2]).rules
    assert [rule.ops for rule in rules] == [
        ("aten::max_pool2d_with_indices",),
        ("aten::max_pool2d_with_indices_backward",),
    ]


def test_no_rule_is_made_if_no_route_is_right(device):
    search = search_for(device, aten.sin.default, ONES(77))
    assert not search.rules
    assert "No workaround gives the right result" in search.unfixed[0].why


def test_a_rule_that_is_no_longer_needed_is_dropped(device):
    (needed,) = search_for(device, aten.tanh.default, ONES(8).half()).rules
    mended = replace(
        needed, finding=replace(needed.finding, call=Call.of(aten.cos.default, [ONES(2)], cpu_is_device=True))
    )
    search = Search(device)
    assert search.keep_needed([needed, mended], is_same_setup=False) == [mended]
    assert search.rules == [needed]


# The file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_is_read_however_it_was_saved_and_written_back_the_same(tmp_path, encoding):
    (file := tmp_path / "saved.json").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    write_workarounds(file, read_workarounds(file))
    assert file.read_text() == SAMPLE.read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"kind": "baseline"}, "is a baseline, not a workarounds file"),
        ({"backend": ""}, "names no backend"),
        ({"rules": [{"ops": ["aten::mm"], "route": "faster"}]}, "faster"),
        ({"rules": [{"ops": ["mm"], "route": "cpu"}]}, "ops"),
        ({"rules": [{"ops": ["aten::mm"], "route": "cpu", "when": {"dtype": "half"}}]}, "unknown field `dtype`"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, change, cause):
    (file := tmp_path / "bad.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(SetupError, match=f"bad.json.*{cause}"):
        read_workarounds(file)
