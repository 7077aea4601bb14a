"""The compile suite finds what a compiler or a replay gets wrong, and names the smallest block and the culprit."""

import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.backends.sim import Simulated, open_device
from pytest_amdgpu.numerics.compare import compare
from pytest_amdgpu.numerics.policies import for_block
from pytest_amdgpu.prediction.imitation import Imitation
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.jobs import run_job
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import CellKey, Environment, Matrix
from pytest_amdgpu.results.findings.finding import findings
from pytest_amdgpu.results.outcomes import to_cell
from pytest_amdgpu.suites.compiling import blocks, chains, plans, toolchain, trial, ways
from pytest_amdgpu.suites.compiling.program import Program
from pytest_amdgpu.suites.protocol import Choices, recipes_of

RIGS = Path(__file__).parent / "rigs/compilers"


@pytest.fixture(autouse=True)
def small_and_alone(monkeypatch, one_thread):
    monkeypatch.syspath_prepend(RIGS)
    monkeypatch.setattr(plans, "STATIC", ((2, 9, 40),))
    monkeypatch.setattr(plans, "DYNAMIC", ((3, 7, 24), (2, 11, 41)))
    yield
    open_device("")


@pytest.fixture(scope="module")
def miscompiling():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(RIGS)
        return importlib.import_module("miscompiler").Miscompiling()


def opened(backend):
    backend.device = backend.open(0)
    return backend


def measure(backend, cell, depth="quick", events=None):
    key, events = CellKey.parse(f"compile/{cell}"), [] if events is None else events
    run_job(backend, m.Job.of(recipes_of("compile", Choices(depth))[key].task, {}), events.append)
    return to_cell(key, [event.outcome for event in events if isinstance(event, m.Finished)])


def title_of(cell):
    environment = Environment(backend="sim", device_name="", torch="")
    (finding,) = findings(Matrix(complete=True, evidence="simulated", environment=environment, cells=[cell]))
    return finding.title


def run_script(script, folder):
    """Returns what it fails with, or ""."""
    assert "pytest_amdgpu.suites.compiling" not in script
    (folder / "script.py").write_text(script, encoding="utf-8")
    try:
        runpy.run_path(str(folder / "script.py"), run_name="__main__")
    except AssertionError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("cell", "fault", "only_in", "title", "smallest"),
    [
        ("block.integer_division/int64/forward", "spoil_last@fmod", "", "", ["fmod = torch.fmod(offsets, divisors)"]),
        (
            "block.group_norm/float32/backward",
            "spoil_last@sigmoid,silu_backward",
            "backward",
            " in backward",
            ["active = F.silu(normed)"],
        ),
        (
            "block.layer_norm/float32/forward",
            "spoil_last@mul",
            "dynamic",
            " with dynamic shapes",
            ["modulated = normed * (1 + y[:, :1]) + y[:, -1:]"],
        ),
        ("block.gated_mlp/bfloat16/forward", "scale=1.1@mul", "silu", "", ["swiglu = F.silu(gates) * values"]),
    ],
)
def test_a_compilers_fault_is_traced_to_its_line(
    miscompiling, monkeypatch, tmp_path, cell, fault, only_in, title, smallest
):
    monkeypatch.setenv("MISCOMPILED", fault)
    monkeypatch.setenv("MISCOMPILED_IN", only_in)
    found = measure(miscompiling, cell, "standard" if only_in == "dynamic" else "quick")
    assert (found.status, title_of(found)) == ("mismatch", f"{found.name}: wrong when compiled{title}")
    assert found.metrics["smallest_block"] == smallest
    assert (wrong := run_script(found.script, tmp_path))
    assert wrong in found.detail
    if only_in == "backward":
        monkeypatch.setenv("MISCOMPILED", "")
        assert not run_script(found.script, tmp_path)


def test_eager_is_blamed_when_it_is_wrong_too():
    backend = opened(Simulated())
    open_device("scale=1.01@rsqrt")
    found = measure(backend, "block.rms_norm/float32/forward")
    assert title_of(found) == "block.rms_norm: wrong values"
    assert found.detail.startswith("In eager mode")
    assert found.metrics["smallest_block"] == ["normed = residual.float() * torch.rsqrt(variance + 1e-6)"]


def test_sim_says_which_compiler_ran_and_a_death_would_leave_a_script(tmp_path):
    events = []
    found = measure(opened(Simulated()), "chain.0/bfloat16/backward", events=events)
    assert (found.status, found.metrics["compiler"]) == ("pass", "aot_eager_decomp_partition")
    assert "Inductor generated no code" in found.notes[0]
    (announced,) = (event for event in events if isinstance(event, m.Running))
    assert "compiler='aot_eager_decomp_partition'" in announced.script


def test_inductor_runs_for_real_and_a_wrong_lowering_shows(monkeypatch):
    from torch._inductor import config
    from torch._inductor.lowering import lowerings

    # Probing for vector instructions, and precompiling their headers, would take most of a minute.
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    monkeypatch.setattr(config, "cpp_cache_precompile_headers", False)
    backend = opened(Cpu())
    way = trial.Way("compiled", Cause.WRONG_WHEN_COMPILED, ways.compiled, {"compiler": "inductor", "dynamic": False})
    wrapping = trial.Trial(Program.of("out = offsets % 12"), "int64", False, plans.STATIC, way)
    assert wrapping.judge(Context(backend)).status == "pass"
    aten = torch.ops.aten
    monkeypatch.setitem(lowerings, aten.remainder.Scalar, lowerings[aten.fmod.Scalar])  # C's sign, not Python's
    assert wrapping.judge(Context(backend)).code == "wrong_when_compiled"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("InvalidCxxCompiler: No working C++ compiler found", "Install g++"),
        ("Cannot find a working triton", "Triton is missing"),
    ],
)
def test_a_missing_tool_is_unsupported_with_its_fix(error, fix):
    def refuse(graph, inputs):
        raise RuntimeError(error)

    backend = opened(Cpu())
    backend.compiler = lambda: refuse
    found = measure(backend, "block.masks/int64/forward")
    assert found.status == "unsupported"
    assert fix in found.detail


def failing_way(fail):
    """A way of running a block that calls `fail` instead, with the list of its calls."""
    calls = []

    def make(block, device):
        calls.append(block)
        fail(device)

    way = trial.Way("compiled", Cause.WRONG_WHEN_COMPILED, make, {})
    return trial.Trial(blocks.BLOCKS["rms_norm"], "float32", False, plans.STATIC, way), calls


def test_a_compiler_that_refuses_what_eager_mode_runs_fails():
    def refuse(device):
        raise RuntimeError("InductorError: this layout is not supported")

    assert failing_way(refuse)[0].judge(Context(opened(Simulated()))).status == "error"


@pytest.mark.parametrize("text", ["HIP error: unspecified launch failure", "an error that names no fault"])
def test_a_failure_is_not_shrunk_on_the_device_that_it_has_killed(text):
    def kill(device):
        open_device("" if "launch" in text else "raise@*")
        raise RuntimeError(text)

    killing, calls = failing_way(kill)
    outcome = killing.judge(Context(opened(Simulated())))
    assert (outcome.status, len(calls), "smallest_block" in outcome.metrics) == ("error", 1, False)
    assert outcome.script


def test_a_compiler_that_is_turned_off_is_no_pass():
    torch.compiler.reset()  # what an earlier test compiled would still run
    with torch._dynamo.config.patch(disable=True):
        assert "turned off" in toolchain.why_no_compiler(opened(Simulated()))


def test_a_backend_with_none_of_this_is_unsupported():
    backend = Imitation()
    backend.device = torch.device("meta")
    cells = ["block.rotary/float32/forward", "triton.matmul/float16/forward", "graph.long/float32/forward"]
    assert [measure(backend, cell).status for cell in cells] == ["unsupported"] * 3


def test_one_wrong_element_or_a_small_drift_is_a_difference():
    exact = torch.linspace(-3, 3, 100_000, dtype=torch.float64)
    usual = exact.float()
    spoilt = usual.clone()
    spoilt[-1] += 0.01
    policy = for_block(usual, exact, 1e-4)
    assert not compare(usual * (1 + 1e-6), exact, policy).is_wrong
    assert "1 of 100,000 elements: at [99999]" in compare(spoilt, exact, policy).words
    assert compare(usual * (1 + 1.3e-4), exact, policy).words == "is 0.013% off"
    assert "should be torch.float32" in compare(exact, exact, policy).words


def test_every_line_of_every_block_is_a_block_too():
    for program in [*blocks.BLOCKS.values(), *(chains.chain(number, 0) for number in range(chains.CHAINS))]:
        for start in range(len(program.lines)):
            defined = program.cut(start, start + 1).define("float32")
            (result,) = defined["block"](*defined["make_inputs"](2, 5, 24)).values()
            assert not result.isnan().any(), program.lines[start]


@pytest.fixture
def with_graphs():
    return importlib.import_module("graph_double").WithGraphs()


@pytest.mark.parametrize(
    ("cell", "fault"),
    [
        ("graph.decode/float16/forward", "stale dtype=int64"),
        ("graph.fills_and_copies/float32/forward", "skip=zero"),
        ("graph.mlp/float32/backward", "late after=5"),
        ("graph.long/float32/forward", "stale nodes=200"),
    ],
)
def test_a_bad_replay_is_found(with_graphs, monkeypatch, tmp_path, cell, fault):
    monkeypatch.setattr(plans, "REPLAYS", ((2, 9, 24),) * len(plans.REPLAYS))
    assert measure(with_graphs, cell).status == "pass"
    monkeypatch.setenv("GRAPH_FAULT", fault)
    found = measure(with_graphs, cell)
    assert title_of(found).startswith(f"{found.name}: wrong when a captured graph is replayed")
    assert (wrong := run_script(found.script, tmp_path))
    assert wrong in found.detail


INTERPRETED = """
import runpy, torch
from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.suites.compiling import plans, toolchain
from pytest_amdgpu.process.steps import Context

backend = Cpu()
backend.device, backend.runs_triton = torch.device("cpu"), True
toolchain.why_no_compiler = lambda backend: ""
plans.STATIC, plans.DYNAMIC, plans.DECODING = ((2, 33, 41),), ((1, 3, 1099),), ()
for name in ("pointwise", "softmax", "matmul"):
    for dtype in ("float32", "float16"):
        (step,) = plans.plan_triton(Context(backend), name, dtype)
        print(name, step.run().status)
with open("broken.py", "w") as file:
    file.write(step.script().replace("range(0, depth, 32)", "range(0, depth - 31, 32)"))
runpy.run_path("broken.py", run_name="__main__")
"""


@pytest.fixture
def triton(require):
    require(importlib.util.find_spec("triton"), "Triton")
    return importlib.import_module("triton")


def test_tritons_interpreter_passes_the_kernels_and_fails_one_that_drops_a_tile(triton, tmp_path):
    variables = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", INTERPRETED]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
    assert done.stdout.split()[1::2] == ["pass"] * 6, done.stderr
    assert re.search(r"AssertionError: out is [\d.]+% off", done.stderr)


@pytest.mark.parametrize(("target", "dtype"), [("gfx1100", "fp16"), ("gfx1201", "bf16"), ("gfx942", "fp32")])
def test_the_kernels_compile_for_amd_targets_within_their_shared_memory(triton, target, dtype):
    from triton.backends.compiler import GPUTarget

    from pytest_amdgpu.suites.compiling import triton_kernels as kernels

    types = {"offsets": "*i64", "BLOCK": "constexpr", **dict.fromkeys(("size", "height", "width", "depth"), "i32")}
    for kernel, block in (
        (kernels.pointwise_kernel, 1024),
        (kernels.softmax_kernel, 4096),
        (kernels.matmul_kernel, 64),
    ):
        signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature) - 1)}
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": block}, aligned)
        built = triton.compile(source, target=GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32))
        assert built.asm["hsaco"]
        assert built.metadata.shared <= 64 * 1024
