"""The search suite: its generators, its shrinking, and a run of it on a device with planted bugs."""

import importlib
import json
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch

from benchmarks import in_process
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.checks.one_call import check_call
from pytest_amdgpu.numerics.call import Call, TensorSpec, in_force
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.suites.compiling.program import Program
from pytest_amdgpu.suites.search import kept, samples
from pytest_amdgpu.suites.search.building import Target
from pytest_amdgpu.suites.search.chains import chain
from pytest_amdgpu.suites.search.choices import Case, Draw, draw_case
from pytest_amdgpu.suites.search.shrinking import Shrinker
from pytest_amdgpu.suites.search.sources import GENERATORS, Source

CONV = "nn.functional.conv2d"
SAMPLE = Path(__file__).parent / "samples" / "kept-failures-v1.json"
pytestmark = pytest.mark.filterwarnings("ignore")


def drawn(name, count, target=None, most=2**25, seed=0):
    generator, chance = Source(name, target or Target("float32")).generator(None), random.Random(seed)
    return [draw_case(generator, chance, most) for _ in range(count)]


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_makes_only_valid_calls(name):
    for case in drawn(name, 8, Target("float32", "float32" in catalogue()[name].backward), 2**11):
        call = msgspec.json.decode(msgspec.json.encode(case.built), type=Call)
        args, kwargs = call.arguments("cpu")
        result = call.op(*args, **kwargs)
        assert case.changed({}).built == case.built
        if call.backward and call.backward.upstream:
            assert (result[0] if isinstance(result, tuple) else result).shape == call.backward.upstream.shape


def test_a_seed_gives_its_own_calls_every_time():
    first, again, other = ([case.built for case in drawn(CONV, 50, seed=seed)] for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 100


def test_calls_are_odd_in_several_ways_at_once_and_stay_affordable():
    convolutions = [case.built.args for case in drawn(CONV, 400)]
    assert any(weight.shape[2:] == (1, 1) and not image.is_contiguous for image, weight, *_ in convolutions)
    products = drawn("mm", 1500)
    assert any(case.built.args[0].shape[0] > 2**20 for case in products)
    assert max(case.cost for case in products) <= 2**25


def test_library_settings_are_drawn_only_where_there_are_libraries():
    def settings(name, has_libraries):
        return {
            each for case in drawn(name, 200, Target("float16", False, has_libraries)) for each in case.built.settings
        }

    assert settings("mm", False) == {"deterministic", "inference_mode"}
    assert settings("mm", True) >= {"tunable_op", "blas_lt", "blas_plain"}
    assert settings(CONV, True) >= {"cudnn_benchmark", "cudnn_disabled"}


def test_tunable_op_and_the_blas_library_are_put_back_and_no_file_is_written():
    """With mocks, since no rig has these libraries."""
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.tunable", autospec=True) as tunable,
        mock.patch("torch.backends.cuda.preferred_blas_library", return_value="before") as prefer,
    ):
        tunable.is_enabled.return_value = False
        with in_force(["tunable_op", "blas_lt"]):
            assert (tunable.enable.call_args.args, prefer.call_args.args) == ((True,), ("cublaslt",))
        assert (tunable.enable.call_args.args, prefer.call_args.args) == ((False,), ("before",))
        tunable.set_filename.assert_called_once_with(os.devnull)


def test_bools_reach_the_device_as_bytes_other_than_0_and_1():
    call = Call("aten::any", (TensorSpec("bool", (64,), (1,), offset=1, between=(0, 3)),))
    (on_device,), _ = call.arguments(in_process.CONTEXT.backend.device)
    assert set(on_device.view(torch.uint8).cpu().tolist()) == {0, 1, 2, 3}


def test_other_ops_are_searched_around_opinfos_samples():
    known = [msgspec.json.decode(text, type=Call) for text in samples._described("atan2", "float32").notes]
    source, chance = Source("atan2", Target("float32"), known), random.Random(0)
    calls = [source.draw(chance, 2**13)[0].built for _ in range(40)]
    assert {check_call(call, in_process.CONTEXT.backend).status for call in calls} == {"pass"}
    open_device("spoil@atan2 if stepped and length=30")
    try:
        assert "mismatch" in {check_call(call, in_process.CONTEXT.backend).status for call in calls}
    finally:
        open_device("")


def test_the_cost_of_a_variation_counts_what_broadcasting_makes():
    known = Call("aten::mul.Tensor", (TensorSpec("float32", (5, 1), (1, 1)), TensorSpec("float32", (1, 5), (5, 1))))
    generator = Source("mul", Target("float32"), [known]).generator(known)
    assert Case.of(generator, Draw({"the length of axis 0 of tensor 1": 2**15})).cost > 2**30


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_chains_are_valid_blocks(dtype):
    chance = random.Random(0)
    for _ in range(40):
        built = draw_case(lambda draw: chain(Target(dtype), draw), chance, 2**12).built
        defined = Program(built.lines).define(dtype)
        (result,) = defined["block"](*defined["make_inputs"](*built.sizes)).values()
        assert (result.dtype, result.shape) == (getattr(torch, dtype), built.sizes)


def test_a_chain_of_integer_ops_finds_a_miscompiled_division(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "rigs" / "compilers")
    backend = importlib.import_module("miscompiler").Miscompiling()
    backend.device = backend.open(0)
    task = chain(Target("int64"), Draw({"link 0": "h % divisors", "link 1": "~h"}))
    for fault, status in (("", "pass"), ("spoil_last@remainder", "mismatch")):
        monkeypatch.setenv("MISCOMPILED", fault)
        assert [step.run().status for step in task.plan(Context(backend))] == [status]


@pytest.mark.parametrize(
    ("name", "is_bug", "trigger"),
    [
        (
            CONV,
            lambda x, w, *_: w.shape[2:] == (1, 1) and not x.is_contiguous,
            "the filter is 1 x 1 and the input is not contiguous",
        ),
        (CONV, lambda *args: args[5].items == (2, 1), "the dilation's height is 2"),
        ("mm", lambda a, b: a.shape[0] > 65535, "the number of rows is at least 65,536"),
        (
            "mm",
            lambda a, b: a.shape[1] % 4 and a.offset,
            "the inner size is not a multiple of 4 and the left operand is at an odd offset",
        ),
        ("softmax", lambda x, dim: x.between == (-100, 100), "the data is large"),
        ("mm", lambda a, b: True, ""),
    ],
)
def test_a_failure_is_shrunk_and_its_trigger_is_put_in_words(name, is_bug, trigger):
    case = next(case for case in drawn(name, 600) if is_bug(*case.built.args))
    shrinker = Shrinker(case, lambda other: "fails" if is_bug(*other.built.args) else "passes")
    found = shrinker.shrink()
    assert str(found) == trigger
    assert is_bug(*shrinker.case.built.args)
    assert found.explains(shrinker.case)


def test_no_trigger_is_claimed_without_a_call_that_passes():
    (case,) = drawn(CONV, 1)
    assert str(Shrinker(case, lambda other: "unknown").shrink()) == ""


def test_kept_failures_are_read_as_people_save_them_and_a_damaged_file_is_left_alone(tmp_path):
    path = tmp_path / "kept.json"
    path.write_text(SAMPLE.read_text(encoding="utf-8"), encoding="utf-16", newline="\r\n")
    (failure,) = kept.load(path)
    call = Case.of(Source("mm", Target("float32")).generator(None), Draw(failure.choices)).built
    assert str(call) == "aten::mm(float32[4321, 4], float32[4, 4] strides (1, 4))"
    path.write_text("{")
    with pytest.raises(SetupError, match=r"kept\.json"):
        kept.add(path, failure)
    assert path.read_text() == "{"


SEARCH = ("--amd-backend=sim", "--amd-suite=search", "--amd-dtypes=fp32", "--amd-depth=quick", "-k", "forward")


@pytest.mark.end_to_end
def test_a_run_finds_shrinks_and_keeps_a_bug_and_tries_kept_ones_first(run_pytest, read_matrix, pytester):
    folder = pytester.path / "amd-report" / kept.FOLDER
    folder.mkdir(parents=True)
    shutil.copy(SAMPLE, folder / "mm.float32.forward.json")
    faults = "raise@mm if size=4321; spoil@_softmax if length=6"
    result = run_pytest(*SEARCH, "--amd-ops=mm,softmax,erf", "--amd-seed=7", faults=faults)
    cells = {cell["name"]: cell for cell in read_matrix()["cells"]}
    assert {name: cell["status"] for name, cell in cells.items()} == {
        "mm": "error",
        "softmax": "mismatch",
        "erf": "pass",
    }
    assert cells["mm"]["problems"][0]["trigger"] == "the number of rows is 4321"
    assert cells["softmax"]["metrics"]["trigger"].endswith("is at least 7")
    result.stdout.fnmatch_lines(["To repeat it: *--amd-seed=7*"])
    assert json.loads((folder / "softmax.float32.forward.json").read_text())["failures"][0]["seed"] == 7
    script = pytester.run(sys.executable, "amd-report/repro/search-softmax-float32-forward.py")
    script.stderr.fnmatch_lines(["AssertionError: *off*"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--amd-suite=search", "--amd-seed=x"], "*--amd-seed: 'x' is not a seed*"),
        (["--amd-suite=all", "--amd-seed=1"], "*--amd-seed would do nothing*Add --amd-suite=search*"),
    ],
)
def test_a_seed_that_cannot_be_used_is_refused(run_pytest, options, message):
    result = run_pytest("--amd-backend=sim", *options)
    assert result.ret == 4
    result.stderr.fnmatch_lines([message])
