"""One block, run in one way: its verdict, the smallest part of it that earns the same, and a script of that."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.checks.compiled import MISSING_TOOLS
from pytest_amdgpu.numerics import compare, policies, scripts
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.process.probes import symptom
from pytest_amdgpu.process.steps import Context, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.compiling import comparison, ways
from pytest_amdgpu.suites.compiling.program import Program, Sizes

_MOST_LINES_SHOWN = 10


@dataclass(frozen=True)
class Way:
    """One method of running a block, such as compiled or replayed, with the cause to report if it is wrong."""

    words: str
    cause: Cause
    make: Callable[..., ways.Run]
    arguments: dict[str, Any]
    """What `make` takes after the block and the device."""


EAGER = Way("in eager mode", Cause.WRONG_VALUES, ways.eager, {})


@dataclass(frozen=True)
class Trial:
    """One case of the compile suite: a block, its dtype and sizes, and how to run it."""

    program: Program
    dtype: str
    backward: bool
    calls: tuple[Sizes, ...]
    way: Way

    @property
    def _settings(self) -> dict[str, Any]:
        tolerance = policies.OP_TOLERANCES.get(getattr(torch, self.dtype), 0)
        return {"calls": self.calls, "backward": self.backward, "tolerance": tolerance}

    def judge(self, context: Context) -> Outcome:
        """Eager mode goes first. If that is wrong, its kernels are to blame, whatever the compiler makes of them."""
        for trial in (replace(self, way=EAGER), self):
            outcome = trial._attempt(context)
            if outcome.status != "pass":
                break
        else:
            return outcome
        if outcome.status != "unsupported":
            if not _has_lost_the_device(context, outcome):
                trial, outcome = trial._smallest(context, outcome)
            outcome = structs.replace(outcome, script=trial.script(context.backend))
        if trial.way is EAGER:
            return _adding(
                outcome, f"That is a bug or a missing feature in eager mode, so it was not tried {self.way.words}."
            )
        if outcome.status == "mismatch":
            return _adding(outcome, "In eager mode the device gets it right.")
        return outcome

    def _attempt(self, context: Context) -> Outcome:
        context.alive()
        defined = self.program.define(self.dtype)
        try:
            with without_tf32():
                run = self.way.make(defined["block"], context.backend.device, **self.way.arguments)
                wrong = comparison.first_difference(run, defined["block"], defined["make_inputs"], **self._settings)
        except Exception as error:
            return self._outcome_of(error, context.backend)
        words = f"{self.way.words[0].upper()}{self.way.words[1:]}"
        return failure(self.way.cause, f"{words}, {wrong}.") if wrong else Outcome(status="pass")

    def _outcome_of(self, error: Exception, backend: Backend) -> Outcome:
        """What ran in eager mode has to run in every other way too, unless a tool is missing."""
        outcome = raised(backend, error)
        lacks_a_tool = any(re.search(pattern, outcome.detail) for pattern in MISSING_TOOLS)
        if outcome.status == "unsupported" and self.way is not EAGER and not lacks_a_tool:
            return outcome.failed(Cause.RAISED, outcome.detail, "error", outcome.cause)
        return outcome

    def _smallest(self, context: Context, outcome: Outcome) -> tuple[Trial, Outcome]:
        """Cuts lines off the end, then off the start. It bisects, since each attempt is a compilation."""
        smallest = self
        for from_end in (True, False):
            whole = smallest.program
            length = len(whole.lines)
            passes, fails = 0, length
            while fails - passes > 1:
                kept = (passes + fails) // 2
                part = replace(self, program=whole.cut(0, kept) if from_end else whole.cut(length - kept, length))
                found = part._attempt(context)
                if found.status != "pass" and _has_lost_the_device(context, found):
                    return part, found
                if (found.status, found.cause) == (outcome.status, outcome.cause):
                    smallest, outcome, fails = part, found, kept
                else:
                    passes = kept
        lines = smallest.program.lines
        shown = "\n".join(lines) if len(lines) <= _MOST_LINES_SHOWN else f"{len(lines)} lines, which the script has"
        outcome = _adding(outcome, f"The smallest block that shows it:\n{textwrap.indent(shown, '    ')}")
        return smallest, outcome.with_metrics({"smallest_block": list(lines)})

    def script(self, backend: Backend) -> str:
        imports, device = backend.source()
        make = self.way.make
        module = inspect.getmodule(make)
        assert module
        running = dict.fromkeys(
            [ways.evaluate, ways.moved, ways.on_cpu, ways.eager, make if module is ways else module]
        )
        main = [
            f"device = {device}",
            *(("torch.cuda.set_device(device)", *scripts.WITHOUT_SHORTCUTS) if backend.device.type == "cuda" else ()),
            f"run = {make.__name__}({', '.join(['block', 'device', *_keywords(self.way.arguments)])})",
            f"wrong = first_difference(run, block, make_inputs, {', '.join(_keywords(self._settings))})",
            "assert not wrong, wrong",
            scripts.ALL_WELL,
        ]
        return scripts.standalone(
            f"`block`, {self.way.words}, against the CPU.",
            ["import importlib", "import inspect", "import torch.nn.functional as F", *imports],
            [
                self.program.source(self.dtype),
                *running,
                compare,
                policies.for_block,
                comparison.first_difference,
                # Inductor may start processes that import this file.
                'if __name__ == "__main__":\n' + textwrap.indent("\n".join(main), "    "),
            ],
        )


def _adding(outcome: Outcome, line: str) -> Outcome:
    return structs.replace(outcome, detail=f"{outcome.detail}\n{line}")


def _has_lost_the_device(context: Context, outcome: Outcome) -> bool:
    """Whether shrinking has to stop: on a lost device every block fails, and a hang must not be repeated."""
    return gpu_faults.may_have_lost_the_device(outcome.detail) or bool(symptom(context.backend, {"copy": "pass"}))


def _keywords(arguments: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in arguments.items()]
