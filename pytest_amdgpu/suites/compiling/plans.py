"""The steps of the compile suite's cells."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.process.steps import Context, Step
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.compiling import toolchain, ways
from pytest_amdgpu.suites.compiling.blocks import GRAPHS, TRITON
from pytest_amdgpu.suites.compiling.program import Program, Sizes
from pytest_amdgpu.suites.compiling.trial import Trial, Way

Need = Callable[[Backend], str]
"""Says what is lacking, if anything is."""

# Inductor reduces rows of up to 1024 in one go, and loops over longer ones. No size fills its last tile.
STATIC: tuple[Sizes, ...] = ((2, 33, 1544),)
DYNAMIC: tuple[Sizes, ...] = ((3, 37, 136), (2, 131, 1099), (5, 7, 41))
DECODING: tuple[Sizes, ...] = ((4, 1, 4096),)
REPLAYS: tuple[Sizes, ...] = ((2, 33, 264),) * 8


def plan_compiled(context: Context, programs: list[Program], dtype: str, backward: bool, depth: str) -> Iterator[Step]:
    """Yields the steps that run blocks through `torch.compile`, with more kinds of shape at greater depth."""
    shapes = {"static shapes": STATIC}
    # Shapes change a kernel's indexing, which is the same in every dtype.
    if depth == "full" or (depth == "standard" and dtype in ("float32", "int64")):
        shapes["dynamic shapes"] = DYNAMIC
    if depth == "full" and not backward:
        shapes["one token"] = DECODING
    for program in programs:
        for kind, calls in shapes.items():
            yield compiled_step(context, program, dtype, backward, calls, kind)


def compiled_step(
    context: Context, program: Program, dtype: str, backward: bool, calls: tuple[Sizes, ...], kind: str
) -> Step:
    """Compiles a block and calls it at each of the sizes. With several, its shapes are dynamic."""
    compiler = context.backend.compiler()
    arguments = {"compiler": compiler, "dynamic": len(calls) > 1}
    way = Way(f"compiled by {compiler} with {kind}", Cause.WRONG_WHEN_COMPILED, ways.compiled, arguments)
    return _step(context, Trial(program, dtype, backward, calls, way), [toolchain.why_no_compiler], "compiled", kind)


def plan_triton(context: Context, name: str, dtype: str) -> Iterator[Step]:
    """Yields the step that checks one hand-written Triton kernel, or says why it can't run."""
    if lacking := toolchain.why_no_triton(context.backend):
        yield Step(partial(_unsupported, lacking))
        return
    from pytest_amdgpu.suites.compiling.triton_kernels import launched

    way = Way("as a Triton kernel", Cause.WRONG_WHEN_COMPILED, launched, {"kernel": name})
    trial = Trial(TRITON[name], dtype, False, (*STATIC, *DYNAMIC, *DECODING), way)
    yield _step(context, trial, [toolchain.why_no_compiler], "triton")  # Triton needs the tools that Inductor does


def plan_graph(context: Context, name: str, dtype: str, backward: bool) -> Iterator[Step]:
    """Yields the step that captures a block as a graph and checks its replays."""
    backend = context.backend
    way = Way("replayed from a graph", Cause.WRONG_ON_REPLAY, ways.replayed, {"module": backend.graph_module})
    needs: list[Need] = [toolchain.why_no_graphs]
    if name == "reduce_overhead":
        needs.append(toolchain.why_no_compiler)
        arguments = {"compiler": backend.compiler(), "dynamic": False, "graphs": True}
        way = Way("compiled into a graph", Cause.WRONG_WHEN_COMPILED, ways.compiled, arguments)
    yield _step(context, Trial(GRAPHS[name], dtype, backward, REPLAYS, way), needs, "graph")


def _unsupported(why: str) -> Outcome:
    return failure(Cause.UNSUPPORTED, why, "unsupported", why)


def _step(context: Context, trial: Trial, needs: list[Need], family: str, kind: str = "") -> Step:
    def run() -> Outcome:
        for why_not in needs:
            if lacking := why_not(context.backend):
                return _unsupported(lacking)
        outcome = trial.judge(context)
        if compiler := trial.way.arguments.get("compiler"):
            outcome = outcome.with_metrics({"compiler": compiler})
            if compiler != "inductor":
                note = f"The compiler was {compiler}: Inductor generated no code."
                outcome = replace(outcome, notes=[*outcome.notes, note])
        return outcome

    return Step(run, family, kind, lambda: trial.way.words, script=partial(trial.script, context.backend))
