"""`pytest-amdgpu lookup`."""

import subprocess
import sys

import pytest

from pytest_amdgpu.cli import main
from pytest_amdgpu.results.lookup import find, read_query
from tests.browser.pages import cell, matrix_of, saved

WARNING = "UserWarning: The operator 'aten::lerp.Scalar_out' is not currently supported on the DML backend"
MATRIX = matrix_of(
    cell("ops/T/float32/forward"),
    cell("ops/t/float32/forward"),
    cell("ops/add/float32/forward", aten_ops=["aten::add.Tensor"]),
    cell("ops/add/bfloat16/forward", "crash", detail="It aborted.\nStack", hint="Use float16."),
    cell("ops/addmm/float32/forward"),
    cell("ops/div.floor_rounding/float32/forward"),
    cell("ops/lerp/float32/forward", placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]),
    cell("ops/nn.functional.relu/float32/forward", aten_ops=["aten::clamp_min"]),
    cell("ops/nn.functional.avg_pool2d/float16/backward", "mismatch"),
    cell("ops/nn.functional.batch_norm/float32/forward"),
    cell("ops/half/float32/forward"),
    cell("fallback/optim.Adam/float32/optimizer", placement="fallback", fallback_ops=["aten::lerp.Scalar_out"]),
    backend="directml",
    evidence="software",
)


@pytest.fixture
def lookup(tmp_path, capsys):
    def run(query, *matrices):
        status = main(["lookup", query, *saved(tmp_path, *matrices)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("T", ["T"]),
        (" torch.add ", ["add", "add"]),
        ("aten::add.Tensor", ["add"]),
        ("aten::add.out", ["add", "add"]),
        ("torch.Tensor.div", ["div.floor_rounding"]),
        ("F.relu(x)", ["nn.functional.relu"]),
        ("ReLU", ["nn.functional.relu"]),
        ("torch.ops.aten.clamp_min.default", ["nn.functional.relu"]),
        ("torch.optim.Adam", ["optim.Adam"]),
        ("lerp.Scalar_out", ["lerp", "optim.Adam"]),
        (WARNING, ["lerp", "optim.Adam"]),
        ("AvgPool2d", ["nn.functional.avg_pool2d"]),
        ("torch.nn.BatchNorm2d(64, eps=0.1)", ["nn.functional.batch_norm"]),
        ("avg pool 2d fp16", ["nn.functional.avg_pool2d"]),
        ("addmm, nn.ReLU", ["addmm", "nn.functional.relu"]),
        ("half", ["half"]),
        ("ad", []),
    ],
)
def test_it_takes_any_name_of_an_op(query, names):
    assert [found.name for name in read_query(query).names for found in find(name, MATRIX.cells)] == names


def test_each_matrix_answers_with_its_evidence(lookup):
    status, output = lookup(WARNING, MATRIX, matrix_of(cell("ops/add/float32/forward"), backend="rocm"))
    assert status == 0
    assert "aten::lerp.Scalar_out: CPU fallback on DirectML, in float32 [software, not AMD hardware]" in output
    assert "aten::lerp.Scalar_out: not tested on ROCm [simulated, not AMD hardware]" in output


def test_a_failure_comes_with_its_dtype_cause_and_fix(lookup):
    assert "crash: forward in bfloat16\n        Why: It aborted.\n        Fix: Use float16." in lookup("add", MATRIX)[1]


def test_dtypes_and_phases_narrow_the_answer_with_or_without_quotes(lookup, tmp_path, capsys):
    assert "add bfloat16 forward: fails on DirectML" in lookup("add BF16 fwd", MATRIX)[1]
    assert "add float16: not tested" in lookup("add torch.half", MATRIX)[1]
    assert "lerp.Scalar_out: CPU fallback" in lookup(f"{WARNING} for Half in backward", MATRIX)[1]
    assert main(["lookup", "add", "float32", *saved(tmp_path, MATRIX)]) == 0
    assert "add float32: works on DirectML" in capsys.readouterr().out


def test_another_overloads_result_is_not_given_as_this_ones(lookup):
    assert "aten::lerp.Tensor: this overload was not seen on DirectML" in lookup("aten::lerp.Tensor", MATRIX)[1]


def test_a_prediction_is_not_a_pass(lookup):
    output = lookup("add", matrix_of(cell("ops/add/float32/forward"), evidence="predicted"))[1]
    assert "no known blocker" in output
    assert "pass" not in output


@pytest.mark.parametrize("matrices", [(), (MATRIX,)])
@pytest.mark.parametrize(("query", "nearest"), [("adddmm", "addmm"), ("nn.AvgPol2d", "avg_pool2d")])
def test_an_unknown_name_gets_the_nearest(lookup, matrices, query, nearest):
    status, output = lookup(query, *matrices)
    assert status == 4
    assert f"Did you mean '{nearest}'" in output


def test_a_misspelt_dtype_is_not_an_untested_op(lookup):
    assert "Did you mean 'float16'" in lookup("add flaot16", MATRIX)[1]


@pytest.mark.parametrize(
    ("query", "start"),
    [
        (WARNING, "aten::lerp.Scalar_out: CPU fallback"),
        ("lerp.Scalar_out", "aten::lerp.Scalar_out: CPU fallback"),
        ("torch.linalg.norm", "aten::linalg_norm"),
        ("F.gelu(x)", "aten::gelu"),
        ("div.floor_rounding", "aten::div"),
        ("nn.AvgPool2d", "aten::avg_pool2d"),
    ],
)
def test_the_shipped_profile_takes_any_name_too(lookup, query, start):
    assert lookup(query)[1].startswith(start)


def test_the_shipped_profile_answers_where_torch_cannot_be_imported():
    program = "import sys; sys.modules['torch'] = None; from pytest_amdgpu.cli import main; sys.exit(main())"
    output = subprocess.check_output([sys.executable, "-c", program, "lookup", "aten::lerp.Scalar_out"], text=True)
    assert "CPU fallback on DirectML" in output
