"""Faults that only compiled code or a replayed graph has, drawn at random. Does the compile suite find them?"""

import importlib
import os
import random
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.numerics.tracing import OpRecorder
from pytest_amdgpu.process.steps import Context
from pytest_amdgpu.results.findings.kernels import kernels_of
from pytest_amdgpu.suites.compiling import blocks, chains, ways
from pytest_amdgpu.suites.protocol import Choices, recipes_of

# Those of PyTorch's Core ATen set, not those that the suite has: one that no block reaches counts as missed.
POINTWISE = """abs acos acosh add asin asinh atan atan2 atanh ceil clamp cos cosh div elu erf exp expm1 floor fmod gelu
hardtanh leaky_relu log log10 log1p log2 maximum minimum mul neg pow reciprocal relu remainder round rsqrt sigmoid sign
sin sinh sqrt sub tan tanh trunc where""".split()  # noqa: SIM905
REDUCTIONS = "amax amin cumsum mean sum var _softmax _log_softmax native_layer_norm native_group_norm".split()  # noqa: SIM905
INTEGER = "add sub mul div floor_divide remainder fmod abs clamp bitwise_and bitwise_or cumsum sum eq ge gt lt".split()  # noqa: SIM905
_PROGRAMS = {
    **{f"block.{name}": program for name, program in blocks.BLOCKS.items()},
    **{f"chain.{number}": chains.chain(number, 0) for number in range(chains.CHAINS)},
}
_TASKS = {key: recipe.task for key, recipe in recipes_of("compile", Choices()).items()}


def _rig(name: str) -> Any:
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "tests/rigs/compilers"), *sys.path]):
        return importlib.import_module(name)


@cache
def _reached(name: str, backward: bool) -> frozenset[str]:
    defined = _PROGRAMS[name].define("float32")
    inputs = dict(zip(_PROGRAMS[name].parameters, defined["make_inputs"](2, 5, 24), strict=True))
    with OpRecorder() as recorder:
        results = ways.evaluate(defined["block"], inputs, {})
        if backward:
            ways.evaluate(defined["block"], inputs, {n: x for n, x in results.items() if x.is_floating_point()})
    return kernels_of(recorder.ops)


def _is_found(backend: Backend, names: list[str], dtype: str, phase: str, variables: dict[str, str]) -> bool:
    """Runs some cells of the default depth. Finding the smallest block would only cost time."""
    tasks = [task for key, task in _TASKS.items() if key.name in names and (key.dtype, key.phase) == (dtype, phase)]
    whole = mock.patch(
        "pytest_amdgpu.suites.compiling.trial.Trial._smallest", lambda trial, _, outcome: (trial, outcome)
    )
    with mock.patch.dict(os.environ, variables), whole:
        codes = (step.run().code for task in tasks for step in task.plan(Context(backend)))
        return any(code in ("wrong_when_compiled", "wrong_on_replay") for code in codes)


def _miscompilations(generator: random.Random) -> Iterator[tuple[str, str, str, str, str]]:
    """A kind, an effect, an op with its conditions, a dtype, and the graphs that have the fault."""
    half, length = generator.choice(["float16", "bfloat16"]), generator.choice([32, 64, 128, 256, 512, 1024])
    yield "compiled pointwise op", "scale=1.01", generator.choice(POINTWISE), "float32", ""
    yield "compiled reduction", "scale=1.01", generator.choice(REDUCTIONS), "float32", ""
    yield "compiled integer op", "spoil_last", generator.choice(INTEGER), "int64", ""
    yield "compiled in half", "spoil", f"{generator.choice(POINTWISE)} if dtype={half}", half, ""
    yield "compiled tail", "spoil_last", f"{generator.choice(POINTWISE)} if length={length}", "float32", ""
    yield "dynamic shapes", "scale=1.01", generator.choice(POINTWISE + REDUCTIONS), "float32", "dynamic"
    in_formulas = ["mul", "div", "add", "neg", "sum", "where", "exp", "cos", "sin", "pow", "rsqrt", "reciprocal"]
    yield "compiled backward", "scale=1.01", generator.choice(in_formulas), "float32", "backward"


def trials(generator: random.Random, per_kind: int) -> Iterator[tuple[str, str, bool]]:
    """Each is a kind, a fault, and whether it was found."""
    miscompiling, with_graphs = _rig("miscompiler").Miscompiling(), _rig("graph_double").WithGraphs()
    for _ in range(per_kind):
        for kind, effect, where, dtype, graphs in _miscompilations(generator):
            backward, fault = graphs == "backward", f"{effect}@{where}"
            names = [name for name in _PROGRAMS if where.split()[0] in _reached(name, backward)]
            variables = {"MISCOMPILED": fault, "MISCOMPILED_IN": graphs}
            yield kind, fault, _is_found(miscompiling, names, dtype, "backward" if backward else "forward", variables)
        effect = generator.choice(["stale", "late", "skip=zero", "skip=copy"])
        triggers = ["", f"after={generator.randint(1, 6)}"]
        if not effect.startswith("skip"):
            triggers += [f"nodes={generator.randint(20, 300)}", "dtype=int64"]
        fault = f"{effect} {generator.choice(triggers)}".strip()
        names = [f"graph.{name}" for name in ("fills_and_copies", "decode", "long")]
        yield "graph replay", fault, _is_found(with_graphs, names, "float32", "forward", {"GRAPH_FAULT": fault})
