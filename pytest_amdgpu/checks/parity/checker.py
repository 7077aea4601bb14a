"""The dispatch mode that sees each op, and keeps what was wrong and what could not be checked."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload, call_op
from pytest_amdgpu.base.trees import leaves, tensors_in
from pytest_amdgpu.checks.blame.matcher import known_issue_in
from pytest_amdgpu.checks.compiled import eagerly
from pytest_amdgpu.checks.fallback import unwatched
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity.dropout_mask import kept_weights, rewinder
from pytest_amdgpu.checks.parity.findings import INDICES, OpFindings, RaisingOp, WrongOp
from pytest_amdgpu.checks.parity.judging import Judgement, precision_of
from pytest_amdgpu.checks.parity.pooling import UnseenIndices, pools_with_indices, replace_foreign_indices
from pytest_amdgpu.checks.parity.randomness import check_random
from pytest_amdgpu.checks.parity.reference_thread import in_reference_thread
from pytest_amdgpu.checks.parity.results import (
    RETURN_A_NUMBER,
    Results,
    as_list,
    by_place,
    changed_inputs,
    corrected,
    host_copy,
    put_back,
    run_instead,
    written_by,
)
from pytest_amdgpu.checks.parity.saved import ForwardInputs
from pytest_amdgpu.checks.parity.tensor_lists import LargeInputs, in_groups
from pytest_amdgpu.checks.streams import is_capturing, wait_for
from pytest_amdgpu.numerics.compare import Difference
from pytest_amdgpu.numerics.custom_kernels import GIVEN_CPU_TENSORS, NO_CPU_KERNEL, has_cpu_kernel
from pytest_amdgpu.numerics.host_call import HostCall, Unchecked, Violation
from pytest_amdgpu.numerics.references import reference_for
from pytest_amdgpu.numerics.references.attention import BACKWARD_OF
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.numerics.wrapped_numbers import rewrapped

_COMPUTES_NOTHING = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|_?resize(_as|_output)?_|set_|_unsafe_view|_efficientzerotensor"
    r"|_cudnn_init_dropout_state|_cudnn_rnn_flatten_weight|record_stream|_?pin_memory"
)
_COPIES = ("_to_copy", "copy_", "copy", "_copy_from", "_foreach_copy_", "_foreach_copy")
_CHOOSE_A_KERNEL = ("scaled_dot_product_attention", "batch_norm", "lstm", "gru", "rnn_tanh", "rnn_relu")


class OpChecker(PlainDispatchMode):
    """Checks each op that runs under it, in any number of threads.

    PyTorch's known issues are marked when the outermost `with` block ends.
    """

    def __init__(
        self,
        tracker: ModuleTracker,
        alive: Callable[[], None] = lambda: None,
        corrects: bool = False,
        locate: Callable[[], str] = str,
    ) -> None:
        """With `corrects`, a wrong result or a changed input is put right, or it would hide the bugs behind it."""
        super().__init__()
        self.tracker, self._alive, self._corrects, self._locate = tracker, alive, corrects, locate
        self.stands_in = False
        """Whether the CPU runs an op that raises on the device."""
        self.has_raised = False
        """Whether an op has, as against our work around it."""
        self.raising_ops: dict[tuple[str, str], RaisingOp] = {}
        self.wrong_ops: list[WrongOp] = []
        """In order, one for each op, module and phase."""
        self.checked = self.wrong_calls = 0
        self.unchecked: Counter[tuple[str, str]] = Counter()
        """The calls, by op and reason."""
        self._races: set[str] = set()
        self._forward_inputs = ForwardInputs()
        self._unblamed: list[tuple[WrongOp, OpOverload, Any, Any]] = []
        self._unseen: UnseenIndices[WrongOp] = UnseenIndices()
        self._depth = 0

    @property
    def wrong(self) -> WrongOp | None:
        return next(iter(self.wrong_ops), None)

    def findings(self, stopped_by: Exception | None = None) -> OpFindings:
        raising_ops, races = tuple(self.raising_ops.values()), tuple(sorted(self._races))
        return OpFindings(tuple(self.wrong_ops), self.checked, self.unchecked.copy(), stopped_by, raising_ops, races)

    def __enter__(self) -> Any:
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._depth -= 1
        if not self._depth:
            self.settle()

    def settle(self) -> None:
        """Marks PyTorch's known issues, and frees what was kept for backward ops.

        Not for use inside an op: a signature may need autograd on the device.
        """
        self._forward_inputs.clear()
        calls, self._unblamed = self._unblamed, []
        for wrong, op, args, kwargs in calls:
            devices = [x.device for x in tensors_in([args, kwargs])]
            if devices and not is_capturing(devices[0]) and (fault := known_issue_in(op, args, kwargs, devices[0])):
                self.wrong_ops[self.wrong_ops.index(wrong)] = replace(wrong, known_fault=fault)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = rewrapped(func, args), kwargs or {}
        tensors = tensors_in([args, kwargs])
        if key := _composite_key(func, tensors):
            return self._split(func, key, args, kwargs)
        if _computes_nothing(func, tensors):
            return self._pass_on(func, args, kwargs, tensors)
        self.wrong_ops += filter(self._is_new, self._unseen.read_by(func, tensors)[:1])
        devices = _devices_in(args, kwargs)
        if obstacle := _reason_not_to_repeat(func, devices) or _obstacle(func, tensors):
            self.unchecked[func.name(), obstacle] += 1
            return self._pass_on(func, args, kwargs, [])
        names = (argument.name for argument in func._schema.arguments)
        real = HostCall(func, dict(zip(names, args, strict=False)) | kwargs)
        # A copy is ordered with the device's other work, but our reading of the host's memory is not.
        waits = devices if func._opname in _COPIES else set()
        with torch_private.without_autocast():
            for device in waits if any(x.is_cpu for x in tensors) else ():
                wait_for(device)
            large = LargeInputs(real)
            call = HostCall(func, {name: x if name in large else host_copy(x) for name, x in real.arguments.items()})
            drops = func._opname in BACKWARD_OF and real["dropout_p"]
            rewind = rewinder(tensors[0].device) if drops else None
        try:
            result = call_op(func, args, kwargs)
        except Exception as error:
            return self._stand_in(real, error)
        self._alive()
        with torch_private.without_autocast():
            for device in waits if real.first("non_blocking") else ():
                wait_for(device)
            if rewind and (kept := kept_weights(real, result[0], rewind)) is not None:
                call.remembered["kept"] = kept
            wrong = _changed_large_input(call, large) or self._check(real, call, as_list(result, func))
            if wrong and self._corrects and not wrong.part:
                with suppress(Exception):  # the CPU may lack the op
                    result = corrected(result, call)
            wrong_input = self._check_inputs(real, call)
        if wrong and wrong.is_in_indices:
            self._unseen.keep(result[1], self._located(wrong))
            wrong = None
        self.wrong_calls += bool(wrong := wrong or wrong_input)
        if wrong and self._is_new(wrong := self._located(wrong)):
            self.wrong_ops.append(wrong)
            self._unblamed.append((wrong, func, args, kwargs))
        return result

    def _pass_on(self, op: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        try:
            result = call_op(op, args, kwargs)
        except Exception:
            self.has_raised = True
            raise
        for wrong in self._unseen.of(tensors) if op.is_view else ():
            for view in tensors_in(result):
                self._unseen.keep(view, wrong)
        return result

    def _located(self, wrong: WrongOp) -> WrongOp:
        return replace(wrong, module=self.tracker.current, phase=_phase(), line=self._locate())

    def _is_new(self, wrong: WrongOp) -> bool:
        """A run without hooks knows no modules."""
        modules = [known.module for known in self.wrong_ops if (known.op, known.phase) == (wrong.op, wrong.phase)]
        return wrong.module not in modules if wrong.module else not modules

    def _stand_in(self, real: HostCall, error: Exception) -> Any:
        self.has_raised = True
        if self.stands_in:
            with suppress(Exception), torch_private.without_autocast():
                result = run_instead(real)
                raising = RaisingOp(real.op.name(), self.tracker.current, _phase(), error)
                self.raising_ops.setdefault((raising.op, raising.phase), raising)
                self.unchecked[real.op.name(), "it raised, so the CPU ran it"] += 1
                return result
        raise error

    def _split(self, op: OpOverload, key: str, args: Any, kwargs: Any) -> Any:
        seen = self.checked + self.unchecked.total()
        PlainDispatchMode.__enter__(self)  # not as a `with` block, whose end would settle
        try:
            result = op._op_dk(torch_private.parse_key(key), *args, **kwargs)
        except Exception:
            self.has_raised = True
            raise
        finally:
            PlainDispatchMode.__exit__(self, None, None, None)
        if op._opname in _CHOOSE_A_KERNEL and seen == self.checked + self.unchecked.total():
            self.unchecked[op.name(), "the backend runs it without any op that can be seen"] += 1
        return result

    def _check(self, real: HostCall, call: HostCall, returned: list[Any]) -> WrongOp | None:
        op = call.op
        results = tensors_in([returned, [real.arguments.get(name) for name in written_by(op)]])
        if any(x.is_meta for x in results) or not results:
            return None
        if obstacle := _obstacle(op, results):
            self.unchecked[op.name(), obstacle] += 1
            return None
        wrong, gaps, was_checked = None, list[str](), False
        dtypes = {x.dtype for x in results}
        for on_device, on_host, given_back in in_groups(real, call, returned):
            judgement = None
            with _noting_failure(gaps):  # before the results are read, so that a GPU works meanwhile
                judgement = in_reference_thread(partial(self._prepare, on_host, dtypes))
            effects = _effects_on_host(on_device, on_host, given_back)
            if judgement:
                with _noting_failure(gaps):
                    wrong = in_reference_thread(partial(self._judge, judgement, *effects))
                    was_checked = True
                    gaps += filter(None, [judgement.gap])
            if wrong:
                break
        self.checked += was_checked
        if gaps:
            self.unchecked[op.name(), gaps[0]] += 1
        return wrong

    def _check_inputs(self, real: HostCall, before: HostCall) -> WrongOp | None:
        try:
            changed = changed_inputs(real, before)
        except Exception as error:  # the model must run on
            self.unchecked[real.op.name(), f"its inputs could not be compared afterwards: {error!r:.120}"] += 1
            return None
        if not changed:
            return None
        if self._corrects:
            put_back(real, before, changed)
        (name, _), difference = next(iter(changed.items()))
        return WrongOp(real.op.name(), "", "", precision_of(before.arguments), difference, str(name))

    def _prepare(self, call: HostCall, result_dtypes: set[torch.dtype]) -> Judgement:
        call.remembered["precision"] = precision_of(call.arguments)
        self._forward_inputs.recall(call)
        replace_foreign_indices(call)
        judgement = Judgement(call, result_dtypes)
        if not _is_judged_by_chance(call.op):
            judgement.anticipate()
        return judgement

    def _judge(self, judgement: Judgement, returned: list[Any], written: Results, updated: Results) -> WrongOp | None:
        call = judgement.call
        self._forward_inputs.keep(call, returned)
        wrong = self._judge_results(judgement, returned, written, updated)
        if wrong and pools_with_indices(call.op):
            call.remembered["values_only"] = True
            of_values = Judgement(call, {returned[0].dtype})
            return self._judge_results(of_values, returned, written, updated) or replace(wrong, part=INDICES)
        return wrong

    def _judge_results(
        self, judgement: Judgement, returned: list[Any], written: Results, updated: Results
    ) -> WrongOp | None:
        op = judgement.call.op
        try:
            if _is_judged_by_chance(op):
                check_random(judgement.call, returned)
                return None
            mismatch = judgement.mismatch(returned, written, updated)
        except Violation as violation:
            difference = Difference("wrong_values", math.inf, words=str(violation))
            return WrongOp(op.name(), "", "", returned[0].dtype, difference)
        if judgement.chose_freely:
            self._races.add(op.name())
        if mismatch is None:
            return None
        where = mismatch.place[0]
        part = where if isinstance(where, str) else f"result {where + 1}" if where else ""
        return WrongOp(op.name(), "", "", mismatch.dtype, mismatch.difference, part)


def _changed_large_input(call: HostCall, large: LargeInputs) -> WrongOp | None:
    if not (change := large.first_change()):
        return None
    name, number = change
    difference = Difference("changes_input", math.inf, words=f"has other values in its tensor {number}")
    return WrongOp(call.op.name(), "", "", precision_of(call.arguments), difference, name)


def _is_judged_by_chance(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and not reference_for(op)


@contextmanager
def _noting_failure(gaps: list[str]) -> Iterator[None]:
    try:
        yield
    except Unchecked as reason:
        gaps.append(str(reason))
    except Exception as error:  # ours, or the CPU's: the model must run on
        gaps.append(f"the comparison failed: {error!r:.120}")


def _effects_on_host(real: HostCall, call: HostCall, returned: list[Any]) -> tuple[list[Any], Results, Results]:
    """Copies of the results and of the other written arguments, and the earlier values of those changed in place."""
    op = call.op
    written = by_place((name, real.arguments.get(name)) for name in written_by(op))
    # A written argument that is also returned is judged once, as a result.
    places = {id(x): place for place, x in (*written.items(), *by_place(enumerate(returned)).items())}
    before = by_place((a.name, call.arguments.get(a.name)) for a in op._schema.arguments if not a.is_out)
    updated = {places[id(x)]: before[place] for place, x in written.items() if place in before}
    written = {place: host_copy(x) for place, x in written.items() if places[id(x)] == place}
    return host_copy(returned), written, updated


def _phase() -> str:
    return "backward" if torch_private.current_autograd_node() else "forward"


def _composite_key(op: OpOverload, tensors: list[Tensor]) -> str:
    """In inference mode an op that is made of others arrives whole. This is the key of the kernel that splits it."""
    name, composite = op.name(), "CompositeImplicitAutograd"
    if (
        not torch_private.has_any_kernel(name)
        or not torch_private.has_kernel(name, composite)
        or _obstacle(op, tensors)
    ):
        return ""
    device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
    key = str(torch_private.key_for_device(device))
    if not torch_private.has_kernel(name, key):
        return composite
    return key if op._opname in _CHOOSE_A_KERNEL and torch_private.has_kernel(name, f"Autograd{key}") else ""


def _computes_nothing(op: OpOverload, tensors: list[Tensor]) -> bool:
    """Views, uninitialised memory and bookkeeping."""
    if op.namespace in ("prim", "profiler") or op.is_view or torch.Tag.inplace_view in op.tags:
        return True
    if not written_by(op) and not any("Tensor" in str(result.type) for result in op._schema.returns):
        return op._opname not in RETURN_A_NUMBER
    return bool(_COMPUTES_NOTHING.fullmatch(op._opname)) or any(x.is_meta for x in tensors)


def _devices_in(*arguments: Any) -> set[torch.device]:
    """Other than the CPU."""
    places = (x.device if isinstance(x, Tensor) else x for x in leaves(arguments))
    return {place for place in places if isinstance(place, torch.device) and place.type != "cpu"}


def _reason_not_to_repeat(op: OpOverload, devices: set[torch.device]) -> str:
    if not has_cpu_kernel(op):
        return NO_CPU_KERNEL if devices else GIVEN_CPU_TENSORS
    return "it was captured in a graph" if any(map(is_capturing, devices)) else ""


def _obstacle(op: OpOverload, tensors: list[Tensor]) -> str:
    if "c10d" in op.namespace:
        return "it involves other processes"
    if op._opname.startswith("as_strided"):
        return "it depends on strides, which a copy does not keep"
    if any(x.layout != torch.strided or x.is_nested or x.is_quantized for x in tensors):
        return "it has sparse, nested or quantised tensors"
    if any(type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in tensors):
        return "it has tensors of a subclass"
    return ""


EachOp = Callable[[nn.Module, Callable[[], object]], OpFindings]
"""`check_each_op`, with whatever its caller needs around it."""


def check_each_op(model: nn.Module, work: Callable[[], object], alive: Callable[[], None] = lambda: None) -> OpFindings:
    """What is wrong in `work`, which runs the model, and what could not be checked."""
    tracker = ModuleTracker(model)
    checker = OpChecker(tracker, alive, corrects=True)
    found = _run(model, work, tracker, checker)
    if found.stopped_by and checker.has_raised:
        # Not from the start, or a model that catches an op's exception would never take its other path.
        checker = OpChecker(tracker, alive, corrects=True)
        checker.stands_in = True
        again = _run(model, work, tracker, checker)
        return again if again.raising_ops else found
    return found


def _run(model: nn.Module, work: Callable[[], object], tracker: ModuleTracker, checker: OpChecker) -> OpFindings:
    with unwatched(), eagerly():
        try:
            with tracker.attached(), checker:
                work()
            if any(map(_fuses_without_hooks, model.modules())):
                with checker:
                    work()
        except Exception as error:
            return checker.findings(stopped_by=error)
    return checker.findings()


def _fuses_without_hooks(module: nn.Module) -> bool:
    """The hooks that name the modules keep such a layer from its fused kernel."""
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
