"""Makes one call on the device with made-up values, and judges it with the per-op check.

Whatever has a saved call to judge ends here, as `fix` does.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.backends.sim.recurrent import KERNELS as PLAIN_CELLS
from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.blame.matcher import KnownIssue, known_issue_raised
from pytest_amdgpu.checks.fallback import watch_fallbacks
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.op_problems import distinct
from pytest_amdgpu.checks.parity import OpChecker
from pytest_amdgpu.checks.placement import Fallbacks
from pytest_amdgpu.numerics.call import Call, NotRepeatable, TensorSpec, gradients_of, in_force, lay_out
from pytest_amdgpu.numerics.portable import common_name, portable
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.numerics.scripts import script_for
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import BY_CODE, Cause
from pytest_amdgpu.results.document import FAILING
from pytest_amdgpu.results.outcomes import Outcome, failure

Values = Sequence[Tensor | None]
"""CPU tensors for a call's `operands`, in their shapes. One that is None or missing is made up."""

_HALVES = {torch.float16, torch.bfloat16}
_SLOW_IN_HALF = re.compile(r"conv|mm$|mv$|matmul|linear|attention|lstm|gru|rnn")
"""On most CPUs these take many times as long as in float32."""
_LACKS_THE_DTYPE = re.compile(r"not implemented for '|Unsupported dtype|does not support (b?float16|half)", re.I)
_LACKS_THE_OP = re.compile(r"from the 'CPU' backend")


def check_call(call: Call, backend: Backend, seed: int = 0, values: Values = ()) -> Outcome:
    """Runs a call on the device and judges it. A failure's outcome has a script that repeats it.

    The status is `not_applicable` for a call that the CPU refuses, which the device never gets, and `not_run` for one
    that can't be repeated or judged. To judge a backward pass, give its forward call a `backward`.
    """
    replay = Replay(call, Context(backend), seed, values)
    replay.prepare()
    return replay.run()


def steps_for(context: Context, calls: Sequence[Call], seed: int, family: str) -> Iterator[Step]:
    """A step for each call."""
    for call in calls:
        replay = Replay(call, context, seed)
        yield Step(replay.run, family, prepare=replay.prepare, script=replay.script)


class Replay:
    """One call, in two stages. A death in `prepare` is the host's, and one in `run` is the device's."""

    def __init__(self, call: Call, context: Context, seed: int = 0, values: Values = ()) -> None:
        self.call, self._context, self._seed, self._values = call, context, seed, values
        self._memory: list[Tensor] = []
        self._refusal: Outcome | None = None

    def prepare(self) -> str:
        """Makes the values and tries them on the CPU. Returns the call's label."""
        label = str(self.call)
        try:
            self._restate()
            self._memory = self.call.memory(self._seed, self._values)
            self._note_upstream(self._try_on_the_host())
        except NotRepeatable as error:
            self._refusal = _not_judged(str(error))
        except Exception as error:
            self._refusal = _refused(error)
        return label

    def run(self) -> Outcome:
        """The verdict on a prepared call."""
        label = str(self.call)
        if self._refusal:
            return replace(self._refusal, label=label)
        fallbacks = Fallbacks()
        try:
            outcome = _verdict(self._run_checked(fallbacks))
        except Exception as error:
            outcome = self._raised(error)
        shapes = [operand.spec.shape for operand in self.call.operands]
        outcome = replace(
            fallbacks.added_to(replace(outcome, placement="device")),
            label=label,
            aten_ops=sorted({*outcome.aten_ops, self.call.name}),
            size=sum(map(len, self._memory)),
            length=max((size for shape in shapes for size in shape), default=0),
            script=self.script() if outcome.status in (*FAILING, "unsupported") else "",
        )
        return outcome

    def script(self) -> str:
        """A program that repeats the prepared call, or "" if it can't be repeated."""
        if self._refusal:
            return ""
        return script_for(self.call, self._context.backend, self._values, seed=self._seed)

    def on_device(self) -> Callable[[], object]:
        """A function that makes the prepared call on the device with no check, for timing."""
        device = self._context.backend.device
        return partial(self._call_with, self._tensors_on(device), device)

    def _restate(self) -> None:
        if (restated := portable(self.call)) is not self.call:
            given = {common_name(x.name): value for x, value in zip(self.call.operands, self._values, strict=False)}
            self.call, self._values = restated, [given.get(common_name(x.name)) for x in restated.operands]

    def _try_on_the_host(self) -> tuple[Any, torch.dtype | None]:
        """The result, and the dtype that float32 stood in for. Raises if the call is not valid."""
        floats = {x.dtype for x in self._memory if x.is_floating_point()}
        half = next(iter(floats)) if len(floats) == 1 and floats <= _HALVES else None
        if not (half and _SLOW_IN_HALF.search(self.call.path[1])):
            try:
                return self._call_on("cpu"), None
            except RuntimeError as error:
                if _LACKS_THE_OP.search(str(error)):
                    return self._call_on("meta"), None
                if not (half and _LACKS_THE_DTYPE.search(str(error))):
                    raise
        try:
            return self._call_on("cpu", widened=True), half
        except RuntimeError:
            return self._call_on("cpu"), None  # an argument such as `out_dtype` may need the half inputs

    def _note_upstream(self, tried: tuple[Any, torch.dtype | None]) -> None:
        """Only now is the shape of the result's gradient known, unless the call gives it."""
        result, half = tried
        if (backward := self.call.backward) and not backward.upstream:
            first = torch.empty_like(tensors_in(result)[0], device="meta", memory_format=torch.contiguous_format)
            upstream = TensorSpec(short_name(half or first.dtype), tuple(first.shape), first.stride())
            self.call = replace(self.call, backward=replace(backward, upstream=upstream))
            self._memory = self.call.memory(self._seed, self._values)

    def _tensors_on(self, device: torch.device | str, widened: bool = False) -> list[Tensor]:
        tensors = []
        for (_, spec, _, _), memory in zip(self.call.operands, self._memory, strict=True):
            values = memory.float() if widened and memory.dtype in _HALVES else memory
            tensors.append(lay_out(values, spec.shape, spec.strides, spec.offset, "cpu" if spec.on_host else device))
        for number in self.call.backward.wanted if self.call.backward else ():
            tensors[number] = tensors[number].detach().requires_grad_()
        return tensors

    def _call_on(self, device: str, widened: bool = False) -> Any:
        with in_force([setting for setting in self.call.settings if setting == "inference_mode"]):
            return self._call_with(self._tensors_on(device, widened), torch.device(device))

    def _call_with(self, tensors: list[Tensor], device: torch.device) -> Any:
        args, kwargs = self.call.filled(tensors, device, torch.device("cpu"))
        backward = self.call.backward
        op = PLAIN_CELLS.get(self.call.op, self.call.op) if device.type == "cpu" else self.call.op  # it lacks them
        with torch.set_grad_enabled(backward is not None):
            result = op(*args, **kwargs)
            if backward:
                gradients_of(result, [tensors[n] for n in backward.wanted], tensors[-1] if backward.upstream else None)
        return result

    def _run_checked(self, fallbacks: Fallbacks) -> "_NamingChecker":
        backend = self._context.backend
        checker = _NamingChecker(ModuleTracker(nn.Module()), self._context.alive)
        tensors = self._tensors_on(backend.device)
        with without_tf32(), watch_fallbacks(backend, fallbacks), in_force(self.call.settings), checker:
            self._call_with(tensors, backend.device)
        backend.synchronize()
        return checker

    def _raised(self, error: Exception) -> Outcome:
        backend = self._context.backend
        outcome = raised(backend, error)
        if "deterministic" in self.call.settings and "does not have a deterministic implementation" in str(error):
            return Outcome(status="not_applicable", detail="PyTorch has no deterministic kernel for it on GPUs.")
        if outcome.code not in (Cause.RAISED.code, Cause.UNSUPPORTED.code):
            return outcome
        try:
            self._call_on("cpu")  # until now float32 may have stood in for its dtype
        except Exception as refusal:
            if not _LACKS_THE_OP.search(str(refusal)):
                return _refused(refusal)
        with suppress(Exception):
            return _blamed(outcome, known_issue_raised(error, backend.device))
        return outcome


class _NamingChecker(OpChecker):
    """The per-op check, which also notes the ops that a call is made of."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.ops: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(func.name())
        return super().__torch_dispatch__(func, types, args, kwargs)


def _verdict(checker: _NamingChecker) -> Outcome:
    gaps = [f"{op} was not fully checked: {reason}." for op, reason in checker.unchecked]
    if wrong := next(iter(distinct(checker.wrong_ops)), None):
        outcome = failure(BY_CODE.get(wrong.difference.kind or "", Cause.WRONG_VALUES), f"{wrong}.")
        outcome = outcome.with_metrics({"max_rel_error": wrong.error, "first_wrong_op": wrong.op})
        outcome = _blamed(outcome, wrong.known_fault)
    elif checker.checked:
        outcome = Outcome(status="pass", notes=gaps)
    else:
        outcome = _not_judged(" ".join(gaps) or "It computes nothing that could be compared.")
    return replace(outcome, aten_ops=sorted(checker.ops))


def _blamed(outcome: Outcome, issue: KnownIssue | None) -> Outcome:
    return replace(outcome, origin="pytorch", known_fault=issue.id) if issue else outcome


def _not_judged(reason: str) -> Outcome:
    return Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=reason)


def _refused(error: Exception) -> Outcome:
    first_line = str(error).strip().partition("\n")[0]
    return Outcome(status="not_applicable", detail=f"The CPU refuses this call: {first_line:.200}")
