"""Notes the distinct calls that running code makes, in a form that any device can replay. It reads no values."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from msgspec.structs import replace

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload
from pytest_amdgpu.base.trees import tensors_in
from pytest_amdgpu.checks.fake_values import call_with_fake_values
from pytest_amdgpu.numerics.call import Backward, Call, NotRepeatable
from pytest_amdgpu.numerics.portable import portable
from pytest_amdgpu.numerics.tracing import PlainDispatchMode

_RECORDED_WHOLE = (
    *("scaled_dot_product_attention", "batch_norm", "rms_norm", "dropout", "grid_sampler"),
    *("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input", "lstm_cell", "gru_cell"),
    *("embedding_bag", "embedding_bag.padding_idx", "ctc_loss.IntList", "ctc_loss.Tensor"),
)
"""Each chooses its kernels by device, or has a backward op that can't be repeated by itself."""
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")
_COMPOSITE = "CompositeImplicitAutograd"
_COMPUTES_NOTHING = re.compile(
    r"(prim|profiler|_?c10d\w*)::.*|aten::((new_)?empty\w*|_unsafe_view|unsafe_split\w*|_local_scalar_dense|is_\w+|equal"
    r"|sym_\w+|set_|resize_|record_stream|_?pin_memory|_assert\w+|scalar_tensor|promote_types)(\.\w+)?"
)
_PART_OF_A_WHOLE = "pytest_amdgpu.recorded"

Filter = Callable[[OpOverload, Any, dict[str, Any]], bool]


class Recorder:
    """Hands each new call to `found`, before it is made. It sees the calls of threads that run under a `RecordingMode`.

    With `fakes_values`, large calls are not computed. `is_wanted` can rule a call out before it is described.
    """

    def __init__(
        self,
        found: Callable[[Call], object],
        *,
        cpu_is_device: bool = True,
        fakes_values: bool = False,
        is_wanted: Filter = lambda op, args, kwargs: True,
    ) -> None:
        self._found, self._cpu_is_device, self._is_wanted = found, cpu_is_device, is_wanted
        self._fakes_values = fakes_values
        self._seen: set[Call] = set()
        self._thread = threading.local()

    @contextmanager
    def watching_whole_ops(self) -> Iterator[None]:
        """Catches attention and its like in every thread, above autograd, where they are not yet taken apart."""
        with torch_private.scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a kernel that is overridden
                for name in _RECORDED_WHOLE:
                    for key in _AUTOGRAD_KEYS:
                        library.impl(name, partial(self.run_composite, Call(f"aten::{name}").op), key)
            yield

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records and makes the call of an op that has a kernel of its own."""
        if _computes(op) and not self._is_within_a_whole() and self._is_wanted(op, args, kwargs):
            self._note(self._described(op, args, kwargs))
        return call_with_fake_values(op, args, kwargs) if self._fakes_values else op(*args, **kwargs)

    def run_composite(self, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """Makes the call of an op that consists of others, and records it if it is one of those recorded whole."""
        run_parts = partial(op._op_dk, torch_private.parse_key(_COMPOSITE), *args, **kwargs)
        name = op.name().removeprefix("aten::")
        drops_nothing = name == "dropout" and not (args[1] and args[2])
        if name not in _RECORDED_WHOLE or drops_nothing or getattr(self._thread, "is_within_a_whole", False):
            return run_parts()
        call = self._described(op, args, kwargs)
        if self._is_wanted(op, args, kwargs):
            self._note(call)
        first_node = torch_private.next_node_number()
        self._thread.is_within_a_whole = True
        try:
            result = run_parts()
        finally:
            self._thread.is_within_a_whole = False
        output = tensors_in(result)[0]
        if call and output.grad_fn is not None:
            _mark_nodes(output.grad_fn, first_node)
            inputs = tensors_in([args, [kwargs[key] for key in sorted(kwargs)]])
            wanted = tuple(number for number, tensor in enumerate(inputs) if tensor.requires_grad)
            output.grad_fn.register_prehook(partial(self._note_backward, call, wanted, output.output_nr))
        return result

    def _is_within_a_whole(self) -> bool:
        if getattr(self._thread, "is_within_a_whole", False):
            return True
        node = torch_private.current_autograd_node()
        # With gradients on, a backward pass is running a forward one again, as checkpointing does.
        return node is not None and not torch.is_grad_enabled() and _PART_OF_A_WHOLE in node.metadata

    def _described(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """None for work that a GPU program does on the host, and for a tracer's symbolic sizes."""
        places = {tensor.device.type for tensor in tensors_in([args, kwargs])}
        if (target := kwargs.get("device")) is not None:
            places.add(torch.device(target).type)
        if not self._cpu_is_device and places <= {"cpu", "meta"}:
            return None
        call = Call.of(op, args, kwargs, cpu_is_device=places <= {"cpu"})
        return call if all(type(size) is int for spec in call.specs for size in spec.shape) else None

    def _note_backward(self, call: Call, wanted: tuple[int, ...], number: int, gradients: Any) -> None:
        if gradients[number] is not None and call in self._seen:
            (upstream,) = Call.of(call.op, [gradients[number]], cpu_is_device=True).specs
            self._note(replace(call, backward=Backward(wanted, upstream)))

    def _note(self, call: Call | None) -> None:
        if call is None or call in self._seen:
            return
        restated = call
        with suppress(NotRepeatable):  # it is kept as it is, and its replay says why it was not run
            restated = portable(call)
        if restated not in self._seen:
            self._found(restated)
        self._seen |= {call, restated}


class RecordingMode(PlainDispatchMode):
    """Passes one thread's calls to a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):  # a whole graph
            return func(*args, **kwargs)
        if any(map(_wraps_other_tensors, types)):
            return NotImplemented  # the subclass goes first, and we see the ops that it turns this one into
        if not _is_composite(func):
            return self._recorder.run(func, args, kwargs)
        # Such an op arrives here only in inference mode, which skips autograd.
        torch_private.push_dispatch_mode(self)
        try:
            return self._recorder.run_composite(func, *args, **kwargs)
        finally:
            torch_private.pop_dispatch_mode()


@cache
def _computes(op: OpOverload) -> bool:
    return not (op.is_view or torch.Tag.inplace_view in op.tags or _COMPUTES_NOTHING.fullmatch(op.name()))


@cache
def _is_composite(op: OpOverload) -> bool:
    if op.namespace != "aten" or op.name().startswith(("aten::sym_", "aten::is_")):  # a subclass may answer these
        return False
    has_kernel = partial(torch_private.has_kernel, op.name())
    return bool(torch_private.has_any_kernel(op.name()) and has_kernel(_COMPOSITE) and not has_kernel("CPU"))


def _wraps_other_tensors(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and kind.__name__ != "FakeTensor"


def _mark_nodes(last: Any, first_number: int) -> None:
    """Marks the autograd nodes that were made since `first_number`, so that their ops are not recorded as well."""
    waiting = [last]
    while waiting:
        node = waiting.pop()
        is_new = node is not None and node.next_functions and node._sequence_nr() >= first_number
        if is_new and _PART_OF_A_WHOLE not in node.metadata:
            node.metadata[_PART_OF_A_WHOLE] = True
            waiting.extend(earlier for earlier, _ in node.next_functions)
