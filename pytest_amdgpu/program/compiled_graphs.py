"""Compares what `torch.compile` makes of each of a program's graphs with the same graph in eager mode.

Compiled code runs with our dispatch mode paused, since torch would not compile under one.
"""

import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.import_hooks import after_import
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.callers import user_place
from pytest_amdgpu.checks.generators import keeping_generators
from pytest_amdgpu.checks.streams import is_capturing
from pytest_amdgpu.numerics import policies
from pytest_amdgpu.numerics.compare import Policy, compare, compare_form, norm
from pytest_amdgpu.numerics.host_call import Unchecked
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.program.interception import ThreadMode, paused, resumed
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure

Function = Callable[..., Any]
Values = dict[str, Tensor]

_MOST_SHAPES = 8
"""For one graph. A dynamic one takes any number."""
_DRAWS, _MARGIN = 3, 6
"""How often the inputs are rounded differently, and how many times that movement a compiler may add."""
_HAS_EFFECTS = re.compile(r"c10d|distributed|all_reduce|all_gather|reduce_scatter|print|stream|event")
_HALVES = (torch.float16, torch.bfloat16)


class CompiledGraphs:
    """The findings of one process."""

    def __init__(self, on_news: Callable[[], None]) -> None:
        self.on_news = on_news
        self.calls = self.compared = 0
        self.unchecked: Counter[str] = Counter()
        self.wrong: dict[str, Outcome] = {}

    def check(self, graph: Any, compiled: Function, inputs: Sequence[Any], mode: ThreadMode) -> None:
        try:
            words = _first_difference(graph, compiled, inputs, mode)
        except Unchecked as reason:
            self.unchecked[str(reason)] += 1
        except Exception as error:  # the program's own call comes next, and shows whether it matters
            self.unchecked[f"the comparison failed: {error!r:.120}"] += 1
        else:
            self.compared += 1
            if words and (place := user_place()) not in self.wrong:
                advice = "Leave torch.compile out there."
                wrong = failure(Cause.WRONG_WHEN_COMPILED, f"At {place}, compared with eager mode, {words}. {advice}")
                self.wrong[place] = replace(wrong, kind="torch.compile")
        self.on_news()


class _Paused(threading.local):
    mode: ThreadMode | None = None


def follow_compiler(findings: Callable[[], CompiledGraphs], compares: bool) -> None:
    """Hooks into `torch.compile` for the rest of the process, so that its graphs can be checked."""
    thread = _Paused()

    def pausing(function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            with paused() as mode:
                findings().calls += 1
                outer, thread.mode = thread.mode, mode or thread.mode
                try:
                    return function(*args, **kwargs)
                finally:
                    thread.mode = outer

        return call

    def pause_compiled_calls(eval_frame: ModuleType) -> None:
        decorate = eval_frame.OptimizeContext.__call__

        def decorate_and_pause(context: Any, target: Any) -> Any:
            result = decorate(context, target)  # for a module, this comes back here with its `__call__`
            return pausing(result) if inspect.isfunction(result) else result

        eval_frame.OptimizeContext.__call__ = decorate_and_pause

    def comparing(compile_graph: Function) -> Function:
        def compile_and_compare(compiler: Any, graph: Any, examples: Any, **options: Any) -> Any:
            # A compiler may rewrite the graph that it is given.
            eager = torch.fx.GraphModule(graph, graph.graph.__deepcopy__())
            compiled = compile_graph(compiler, graph, examples, **options)
            shapes: set[tuple[object, ...]] = set()

            @wraps(compiled, assigned=())
            def run(*inputs: Any) -> Any:
                if thread.mode and len(shapes) < _MOST_SHAPES and not torch_private.count_dispatch_modes():
                    shape = tuple([x.shape for x in inputs if isinstance(x, Tensor)])
                    if shape not in shapes:
                        shapes.add(shape)
                        findings().check(eager, compiled, inputs, thread.mode)
                return compiled(*inputs)

            return run if callable(compiled) else compiled

        return compile_and_compare

    after_import("torch._dynamo.eval_frame", pause_compiled_calls)
    for compiler in (torch_private.InductorCompiler, torch_private.OtherCompiler) if compares else ():
        compiler.__call__ = comparing(compiler.__call__)


def _first_difference(graph: Any, compiled: Function, inputs: Sequence[Any], mode: ThreadMode) -> str:
    """All runs are on copies, and leave the generators as they were, so the program's own call is not affected."""
    tensors = tensors_in(list(inputs))
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    if any(_HAS_EFFECTS.search(str(node.target)) for node in graph.graph.nodes if node.op.startswith("call")):
        raise Unchecked("running it again would repeat its effects")
    if graph.state_dict() or any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors):
        raise Unchecked("its tensors can't be copied")
    if is_capturing(device):
        raise Unchecked("it was captured in a graph")
    with keeping_generators(device), without_tf32():
        before = _generator_state(device)
        eager = _run(graph.forward, inputs, lambda: resumed(mode))
        if not torch.equal(before, _generator_state(device)):
            raise Unchecked("it draws random numbers, so its ops were checked only in eager mode")
        found = _run(compiled, inputs)
        dtypes = {x.dtype for x in (*tensors, *eager.values())} | _autocast_dtypes(graph, device)
        precision = next((half for half in reversed(_HALVES) if half in dtypes), torch.float32)
        movements: dict[str, float] = {}
        for draw in range(_DRAWS + 1):
            words = (_difference(name, found.get(name), x, precision, movements) for name, x in eager.items())
            if not (first := next(filter(None, words), "")) or draw == _DRAWS:
                break
            # A deep model amplifies rounding, and a near tie may fall either way.
            for name, moved in _run(graph.forward, _rounded_differently(inputs, precision, draw)).items():
                if moved.shape == eager[name].shape:
                    movement = norm((moved.double() - eager[name].double()).nan_to_num(0, 0, 0))
                    movements[name] = max(movements.get(name, 0.0), movement)
    return first


def _run(function: Function, inputs: Sequence[Any], around: Callable[[], Any] = nullcontext) -> Values:
    """The outputs, the inputs that were written, and the gradients, on the CPU."""
    copies = [_copy(x) if isinstance(x, Tensor) else x for x in inputs]
    versions = {n: x._version for n, x in enumerate(copies) if isinstance(x, Tensor) and not x.is_inference()}
    with torch.set_grad_enabled(torch.is_grad_enabled()), around():  # a graph may switch it
        outputs = tensors_in(function(*copies))
    values = {f"output {n + 1}": x for n, x in enumerate(outputs)}
    values |= {f"input {n + 1} afterwards": copies[n] for n, old in versions.items() if copies[n]._version != old}
    ends = [x for x in outputs if x.grad_fn]
    starts = {n: x for n, x in enumerate(copies) if isinstance(x, Tensor) and x.requires_grad}
    if ends and starts:
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(x.shape, generator=generator, device="cpu").to(x.device, x.dtype) for x in ends]
        with around():
            gradients = torch.autograd.grad(ends, list(starts.values()), upstream, allow_unused=True)
        # As one vector, since some are rightly zero but for rounding.
        whole = (torch.zeros_like(x) if g is None else g for x, g in zip(starts.values(), gradients, strict=True))
        values["the gradient"] = torch.cat([g.detach().cpu().to_dense().float().flatten() for g in whole])
    return {name: x.detach().to("cpu", copy=True) for name, x in values.items()}


def _copy(x: Tensor) -> Tensor:
    """With the same strides, which compiled code relies on."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    copy = x.detach().as_strided([span], [1]).clone().as_strided(x.shape, x.stride()).detach()
    return copy.requires_grad_(x.requires_grad) if x.is_leaf else copy.requires_grad_().clone()


def _rounded_differently(inputs: Sequence[Any], precision: torch.dtype, seed: int) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)

    def moved(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, device="cpu") * torch.finfo(precision).eps
        return (x.detach().cpu().double() * (1 + noise)).to(x.dtype).to(x.device).requires_grad_(x.requires_grad)

    return [moved(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]


def _difference(
    name: str, found: Tensor | None, eager: Tensor, precision: torch.dtype, movements: dict[str, float]
) -> str:
    if found is None:  # a compiled graph need not count a write
        return "" if name.endswith("afterwards") else f"{name} is missing"
    slack = _MARGIN * movements.get(name, 0.0)
    if eager.is_floating_point() or eager.is_complex():
        tolerances = policies.GRADIENT_TOLERANCES if name == "the gradient" else policies.OUTPUT_TOLERANCES
        difference = compare(found, eager, policies.whole_model(tolerances[precision], slack=slack))
    elif slack:
        difference = compare_form(found, eager.dtype, eager.shape)
    else:
        difference = compare(found, eager, Policy(flips=policies.FLIPS_IN_HALF if precision in _HALVES else 0.0))
    return f"{name} {difference.words}" if difference.is_wrong else ""


def _autocast_dtypes(graph: Any, device: torch.device) -> set[torch.dtype]:
    named = {x for node in graph.graph.nodes for x in (*node.args, *node.kwargs.values()) if isinstance(x, torch.dtype)}
    is_on = torch.is_autocast_enabled(device.type) or any("autocast" in str(node.target) for node in graph.graph.nodes)
    return named | ({torch.get_autocast_dtype(device.type)} if is_on else set())


def _generator_state(device: torch.device) -> Tensor:
    of_device = getattr(getattr(torch, device.type, None), "get_rng_state", None)
    return torch.cat([torch.get_rng_state(), *([of_device(device)] if of_device else [])])
