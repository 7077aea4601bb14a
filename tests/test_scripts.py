"""Every saved script stands alone, and repeats its run."""

import ast
import copy
import sys

import pytest
import torch

from benchmarks import in_process
from pytest_amdgpu.backends.sim import FAULTS_VARIABLE, PATHS_VARIABLE, Simulated, open_device
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.scripts import assert_close, script_for
from pytest_amdgpu.prediction.imitation import Imitation
from pytest_amdgpu.suites.kernels import script as kernels
from pytest_amdgpu.suites.kernels.shapes import Batched
from pytest_amdgpu.suites.kernels.sizing import Work
from pytest_amdgpu.suites.multi_gpu import script as multi_gpu
from pytest_amdgpu.suites.multi_gpu import transfers
from pytest_amdgpu.suites.ops import script as ops
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.tasks import seeds_for

DOCUMENTED = {"pytest_amdgpu.backends.sim.open_device", "pytest_amdgpu.open_amd"}
NEG = Call.of(torch.ops.aten.neg.default, (torch.ones(5),), cpu_is_device=True)


def of_an_op(backend):
    seeds = seeds_for(OpCell("nn.GRU", "float32", backward=True))
    return ops.write(seeds.entry, seeds.samples[0], None, backend)


WRITERS = {
    "call": lambda backend: script_for(NEG, backend),
    "ops": of_an_op,
    "kernels": lambda backend: kernels.for_incident(backend, Work(Batched(2, 17, 64, 96), "float32", True)),
    "copies": lambda backend: multi_gpu.for_one_process("copy", transfers.copy, [backend] * 2, torch.float32, 0),
    "ranks": lambda backend: multi_gpu.for_ranks("reduce", "float32", [backend] * 2, "gloo", "lo", 60),
}


@pytest.fixture
def sim():
    yield copy.copy(in_process.CONTEXT.backend)
    open_device("", paths="")


def imported_by(script):
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names)


@pytest.mark.parametrize("kind", [Simulated, Imitation])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_script_imports_only_torch_the_standard_library_and_documented_names(writer, kind, sim):
    backend = kind()
    backend.device = sim.device
    names = set(imported_by(WRITERS[writer](backend)))
    others = {name for name in names if name.partition(".")[0] not in {"torch", *sys.stdlib_module_names}}
    assert len(others) == 1
    assert others <= DOCUMENTED


def test_a_script_from_sim_carries_its_faults_and_paths_unless_the_variables_are_set(sim, monkeypatch):
    monkeypatch.setenv(FAULTS_VARIABLE, "scale=1.5@neg")
    monkeypatch.setenv(PATHS_VARIABLE, "rocm")
    script = script_for(NEG, sim)
    assert "'rocm'" in script
    monkeypatch.delenv(FAULTS_VARIABLE)
    monkeypatch.delenv(PATHS_VARIABLE)
    with pytest.raises(AssertionError, match=r"50\.00% off"):
        exec(script, {})
    monkeypatch.setenv(FAULTS_VARIABLE, "")
    exec(script, {})


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [("raise@neg", RuntimeError, None), ("clobber_input@neg", AssertionError, "after the call")],
)
def test_the_script_of_a_call_fails_on_an_exception_or_a_changed_input(sim, monkeypatch, fault, error, words):
    monkeypatch.setenv(FAULTS_VARIABLE, fault)
    with pytest.raises(error, match=words):
        exec(script_for(NEG, sim), {})


@pytest.mark.parametrize(("right", "wrong"), [("-inf", "nan"), ("-inf", "inf"), ("nan", "1"), ("1", "1.5")])
def test_a_scripts_check_sees_one_wrong_element(right, wrong):
    expected, actual = torch.ones(2, 100_000)
    expected[7], actual[7] = float(right), float(wrong)
    assert_close("output", expected, expected, 0.01, 0.03)
    with pytest.raises(AssertionError, match="element"):
        assert_close("output", actual, expected, 0.01, 0.03)
