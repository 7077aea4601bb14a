"""Each kind of check fails on a device that is broken in that way, and its script shows the fault."""

import subprocess
import sys

import pytest

from benchmarks import in_process
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.suites.ops import tasks
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.ops.families import cases_for

F = "nn.functional."
ATTENTION = f"{F}scaled_dot_product_attention"
# The fault, the cell, the family that has to find it, and the cause that it has to give.
FAULTS = [
    ("scale=1.0005@sigmoid", "sigmoid/float32", "opinfo", "Wrong values"),
    ("scale=1.02@mul", "mul/float16", "opinfo", "Wrong values"),
    ("in_32_bits@exp", "exp/float64", "opinfo", "Wrong values"),
    ("zeros@constant_pad_nd,fill", f"{F}pad.constant/int64", "opinfo", "Wrong values"),
    ("clobber_input@cumsum", "cumsum/float32", "opinfo", "Changes an input"),
    ("skip_update@native_batch_norm", f"{F}batch_norm/float32", "opinfo", "Wrong values"),
    ("spoil_last@_linalg_svd", "linalg.svd/float32", "opinfo", "Wrong values"),
    ("scale=1.01@mm", "linalg.eigh/float32/backward", "opinfo", "Wrong values"),
    ("zeros@sort", "argsort/float32", "opinfo", "Wrong values"),
    ("scale=1.01@native_dropout", f"{F}dropout/float32", "opinfo", "Wrong distribution"),
    ("scale=1.01@native_dropout_backward", "native_dropout/float32/backward", "models", "Wrong distribution"),
    ("scale=1.1@normal", "randn/float32", "shapes", "Wrong distribution"),
    ("fixed_seed@uniform", "uniform/float32", "opinfo", "Wrong seeding"),
    ("unseeded@bernoulli", "bernoulli/float32", "opinfo", "Wrong seeding"),
    ("scale=1.01@_thnn_fused_lstm_cell", "nn.LSTM/float32", "models", "Wrong values"),
    ("skip_update@_fused_adamw", "_fused_adamw_/float32", "models", "Wrong values"),
    ("spoil_last@nms", "torchvision.ops.nms/float32", "models", "Wrong values"),
    ("misread@native_layer_norm if transposed", f"{F}layer_norm/float32", "layout", "Wrong values"),
    ("misread@gather if stepped", "gather/int64", "layout", "Wrong values"),
    ("misread@cat if offset", "cat/bool", "layout", "Wrong values"),
    ("misread@convolution if channels_last", f"{F}conv2d/float32", "layout", "Wrong values"),
    ("spoil@bmm if expanded", "bmm/float32", "layout", "Wrong values"),
    ("overrun@uniform", "uniform/float32", "forms", "Writes outside a view"),
    ("spoil_last@lerp if inplace", "lerp/float32", "forms", "Wrong values"),
    ("spoil@topk if into_view", "topk/float32", "forms", "Wrong values"),
    ("wrong_dtype@mul if mixed", "mul/float32", "types", "Wrong dtype"),
    ("in_32_bits@eq", "eq/int64", "types", "Wrong values"),
    ("swallow_nan@amax", "amax/float32", "values", "Wrong NaN or infinity"),
    ("clamp_inf@flip", "flip/float16", "values", "Wrong NaN or infinity"),
    ("scale=1.01@tanh if tiny", "tanh/float32", "values", "Wrong values"),
    ("spoil@any if all_false", "any/bool", "values", "Wrong values"),
    ("raise@cat if empty", "cat/float32", "shapes", "RuntimeError: The parameter is incorrect."),
    ("raise@add if rank=8", "add/float32", "shapes", "RuntimeError: The parameter is incorrect."),
    ("spoil_last@mm if length=524288", "mm/float32", "shapes", "Wrong values"),
    ("ignore=alpha@add", "add/int64", "arguments", "Wrong values"),
    ("spoil@gelu_backward if expanded", f"{F}gelu/float32/backward", "gradients", "Wrong values"),
    ("spoil_last@bmm if head=384", f"{ATTENTION}/bfloat16", "attention", "Wrong values"),
    ("scale=1.1@native_batch_norm_backward if mixed", f"{F}batch_norm/float16/backward", "training", "Wrong values"),
    ("scale=1.1@nll_loss2d_forward if ignored", f"{F}cross_entropy/float32", "training", "Wrong values"),
    ("spoil_last@upsample_linear1d if planes=65535", f"{F}interpolate.linear/float16", "grids", "Wrong values"),
    ("scale=1.1@_scaled_mm", "_scaled_mm/bfloat16", "models", "Wrong values"),
    ("scale=1.1@_grouped_mm", "_grouped_mm/float32/backward", "models", "Wrong values"),
    ("spoil_last@_int_mm", "_int_mm/int64", "models", "Wrong values"),
    ("scale=1.1@_weight_int8pack_mm", "_weight_int8pack_mm/float16", "models", "Wrong values"),
    ("scale=1.1@_weight_int4pack_mm", "_weight_int4pack_mm/bfloat16", "models", "Wrong values"),
    ("raise@addmm,mm if inference", f"{F}linear/float32", "modes", "RuntimeError: The parameter is incorrect."),
]


@pytest.fixture(autouse=True)
def healthy_again():
    yield
    open_device("")


def parameters(cell, family):
    name, dtype, *backward = cell.split("/")
    return OpCell(name, dtype, bool(backward), (family,))


def explain(cell, failure):
    [step] = tasks.plan_explanation(in_process.CONTEXT, cell, failure.index, True)
    return step.run()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("fault", "cell", "family", "cause"), FAULTS)
def test_a_fault_is_found_and_its_script_shows_it(monkeypatch, fault, cell, family, cause):
    cell = parameters(cell, family)
    assert in_process.first_failure(cell) is None
    open_device(fault)
    failure = in_process.first_failure(cell)
    assert failure
    assert failure.cause == cause
    script = compile(explain(cell, failure).script, "script", "exec")

    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", fault)
    with pytest.raises((AssertionError, RuntimeError), match=r"expected|wrong|parameter|out of bounds|seed|same"):
        exec(script, {})
    monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", "")
    exec(script, {})


def test_a_long_case_shrinks_to_the_smallest_that_fails():
    cell = parameters("sum/float32", "shapes")
    open_device("spoil@sum if length=200000")
    explained = explain(cell, in_process.first_failure(cell))
    assert "200001" in explained.label
    assert len(explained.script) < 3000


def test_a_known_limit_is_not_searched_for_again():
    def shrunk(fault, dtype):
        open_device(fault)
        cell, tries = OpCell("sin", dtype, families=("shapes",)), []
        index = next(o.index for o in in_process.outcomes(cell) if o.status == "mismatch" and o.kind == "long")
        context = Context(in_process.CONTEXT.backend, alive=lambda: tries.append(1))
        [step] = (step.run() for step in tasks.plan_explanation(context, cell, index, on_device=True))
        return step.label, len(tries)

    try:
        first, _ = shrunk("spoil@sin if length=3000", "float32")
        assert shrunk("spoil@sin if length=3000", "float64") == (first.replace("float32", "float64"), 2)
        assert shrunk("spoil@sin if length=5000", "float32")[0] == first.replace("300", "500")
    finally:
        open_device("")


def test_a_script_needs_only_torch_and_the_backend(tmp_path):
    cell = parameters("linalg.svd/float32/backward", "opinfo")
    open_device("scale=1.01@mm,bmm")
    script = explain(cell, in_process.first_failure(cell)).script
    alone = script.replace(
        "from pytest_amdgpu.backends.sim import open_device", "open_device = lambda: torch.device('cpu')"
    )
    assert "pytest_amdgpu" not in alone
    (tmp_path / "script.py").write_text(alone)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


@pytest.mark.filterwarnings("ignore")
def test_cases_do_not_depend_on_what_ran_before():
    def data(name):
        seeds = tasks.seeds_for(OpCell(name, "float32", False))
        return [
            (kind, [x.value.double().nan_to_num().sum().item() for x in case.operands])
            for _, kind, case in cases_for(seeds, FAMILIES)
        ]

    first = data("index_add")
    data("bernoulli")
    assert data("index_add") == first
