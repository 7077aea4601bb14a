"""What a planted fault does."""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import random
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pytest_amdgpu.backends.sim import kernels
from pytest_amdgpu.backends.sim.call import Call, tensors_in
from pytest_amdgpu.backends.sim.kernels import leave_mark_of_fallback
from pytest_amdgpu.backends.sim.memory import leftover, to_device
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.base.torch_private import tree_map_only

_compiled: set[str] = set()
_leaked: list[object] = []
_races = itertools.count()


def _abort(call: Call) -> NoReturn:
    os.write(2, f"fatal: planted abort in {call.op.name()}\n".encode())
    os.abort()


def _hang(call: Call) -> NoReturn:
    while True:
        sum(range(1 << 62))  # holds the GIL, as a stuck driver call does


def _raise(error: type[Exception], message: str) -> Callable[..., NoReturn]:
    def effect(*_: object) -> NoReturn:
        raise error(message)

    return effect


def _lose_device(call: Call, when: str = "now") -> Any:
    """Every later kernel fails. With `afterwards`, this one still succeeds."""
    lost = _raise(RuntimeError, "The device was lost.")
    result = call.run()
    kernels.hooks.append(lost)
    return result if when == "afterwards" else lost()


def _flood(call: Call, megabytes: str = "8") -> Any:
    for descriptor in (1, 2) * int(megabytes):
        os.write(descriptor, b"native \xff noise\n" * (1 << 15))
    return call.run()


def _compile(call: Call, seconds: str) -> Any:
    if call.op._opname not in _compiled:
        _compiled.add(call.op._opname)
        time.sleep(float(seconds))
    return call.run()


def _fall_back(call: Call, signal: str = "warning") -> Any:
    message = f"The operator '{call.op.name()}' is not supported on sim and will fall back to run on the CPU."
    if signal == "warning":
        warnings.warn(message, stacklevel=1)
    elif signal == "stderr":
        os.write(2, f"{message}\n".encode())
    else:
        leave_mark_of_fallback()
    return call.run()


def _on_floats(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: change(tensor) if tensor.is_floating_point() else tensor


def _spoil(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return ~tensor
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return (tensor * 1.25 + 0.5).nan_to_num(0, 0, 0) if inexact else tensor ^ 1


def _spoil_last(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    flat[-1:] = _spoil(flat[-1:])
    return flat.view(tensor.shape)


def _misread(tensor: torch.Tensor) -> torch.Tensor:
    """What a kernel sees if it ignores strides and offset."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return storage[torch.arange(tensor.numel()) % max(len(storage), 1)].view(tensor.shape)


def _clobber_input(call: Call) -> Any:
    result = call.run()
    with contextlib.suppress(RuntimeError):  # an expanded input can't be written
        call.inputs[0].copy_(_spoil_last(call.inputs[0].clone()))
    return result


def _overrun(call: Call) -> Any:
    """Writes one element past the end of what it should."""
    result = call.run()
    for tensor in call.written:
        end = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        if tensor.numel() and (end + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes():
            past = tensor.as_strided((1,), (1,), end)
            past.copy_(_spoil(past))
    return result


def _skip_update(call: Call) -> Any:
    """Leaves the arguments that are not results, such as running statistics, as they were."""
    before = [tensor.clone() for tensor in call.inputs]
    result = call.run()
    results = {id(tensor) for tensor in tensors_in(result)}
    for tensor, saved in zip(call.inputs, before, strict=True):
        if id(tensor) not in results and not torch.equal(tensor, saved):
            tensor.copy_(saved)
    return result


def _ignore_argument(call: Call, name: str) -> Any:
    for position, argument in enumerate(call.op._schema.arguments):
        if argument.name == name and argument.has_default_value():
            call.kwargs.pop(name, None)
            if position < len(call.args):
                call.args[position] = argument.default_value
    return call.run()


def _map_results(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Call], Any]:
    return lambda call: call.run() if call.written else tree_map_only(torch.Tensor, change, call.run())


def _in_32_bits(tensor: torch.Tensor) -> torch.Tensor:
    narrow = {torch.int64: torch.int32, torch.float64: torch.float32}.get(tensor.dtype, tensor.dtype)
    return tensor.to(narrow).to(tensor.dtype)


def _fixed_seed(call: Call) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return call.run()


def _unseeded(call: Call) -> Any:
    torch.default_generator.seed()
    return call.run()


def _segfault(call: Call) -> None:
    if os.name == "nt":  # there, ctypes turns a bad read into an exception
        faulthandler._read_null()  # type: ignore[attr-defined]
    ctypes.string_at(0)


def _half_accumulator(call: Call) -> Any:
    """For sums and matrix products. Rounds the total after each term."""
    result = call.run()
    if result.dtype not in (torch.float16, torch.bfloat16) or not result.numel():
        return result
    if call.op._opname.endswith("mm"):
        left, right = (operand.double() for operand in call.args[-2:])
        terms = (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).reshape(result.numel(), -1)
    else:
        dims = [dim % call.args[0].dim() for dim in call.named.get("dim") or range(call.args[0].dim())]
        terms = call.args[0].double().movedim(dims, list(range(-len(dims), 0))).reshape(result.numel(), -1)
    total = torch.zeros(len(terms), dtype=result.dtype)
    for term in terms.unbind(1):
        total += term.to(result.dtype)
    return result.add_((total - terms.sum(1)).reshape(result.shape).to(result.dtype))


def _leak(make: Callable[[int], object]) -> Callable[..., Any]:
    def effect(call: Call, size: str) -> Any:
        """`SIZE/COUNT` stops after COUNT blocks, as a cache does."""
        size, _, most = size.partition("/")
        if not most or len(_leaked) < int(most):
            _leaked.append(make(int(size)))
        return call.run()

    return effect


def _slow(call: Call, factor: str) -> Any:
    start = time.perf_counter()
    result = call.run()
    end = start + float(factor) * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return result


def _naive(call: Call, factor: str) -> Any:
    """A slow kernel of MIOpen's or cuDNN's, which turning that library off avoids."""
    return _slow(call, factor) if torch.backends.cudnn.enabled else call.run()


def _stall(call: Call, seconds: str) -> Any:
    time.sleep(float(seconds))
    return call.run()


def _on_tile(call: Call, length: str, change: Callable[[torch.Tensor, torch.Tensor], object]) -> Any:
    """Changes some neighbouring elements of each result, at a place that only its size decides."""
    result = call.run()
    for tensor in tensors_in(result):
        if tensor.is_floating_point() and tensor.numel():
            count = min(int(length), tensor.numel())
            start = tensor.storage_offset() + random.Random(tensor.numel()).randint(0, tensor.numel() - count)
            change(tensor.as_strided((count,), (1,), start), tensor)
    return result


def _spoil_tile(call: Call, length: str = "16") -> Any:
    return _on_tile(call, length, lambda tile, _: tile.copy_(_spoil(tile)))


def _unwritten(call: Call, length: str = "16") -> Any:
    return _on_tile(call, length, lambda tile, whole: tile.fill_(leftover(whole)))


def _uncleared(call: Call, length: str = "16") -> Any:
    """Adds to what the memory held, as a split-K kernel does that takes it for zero."""
    return _on_tile(call, length, lambda tile, whole: tile.add_(leftover(whole)))


def _race(call: Call, length: str = "16") -> Any:
    return _spoil_tile(call, length) if next(_races) % 2 else call.run()


def _queue(call: Call, seconds: str, synchronize_waits: bool = True) -> Any:
    WorkQueue.seconds += float(seconds)
    WorkQueue.synchronize_waits = synchronize_waits
    return call.run()


def _limit_memory(call: Call, elements: str) -> Any:
    if sum(tensor.numel() for tensor in call.inputs) > int(elements):
        raise torch.OutOfMemoryError("The simulated device is out of memory.")
    return call.run()


EFFECTS: dict[str, Callable[..., Any]] = {
    "abort": _abort,
    "segfault": _segfault,
    "hang": _hang,
    "lose_device": _lose_device,
    "flood": _flood,
    "compile": _compile,
    "fall_back": _fall_back,
    "raise": _raise(RuntimeError, "The parameter is incorrect."),
    "unsupported": _raise(NotImplementedError, "This operator is not implemented on the simulated device."),
    "scale": lambda call, factor: call.run_then(_on_floats(lambda t: t * float(factor))),
    "zeros": lambda call: call.run_then(torch.zeros_like),
    "spoil": lambda call: call.run_then(_spoil),
    "spoil_last": lambda call: call.run_then(_spoil_last),
    "swallow_nan": lambda call: call.run_then(_on_floats(lambda t: t.masked_fill(t.isnan(), 0))),
    "clamp_inf": lambda call: call.run_then(_on_floats(lambda t: t.nan_to_num(torch.nan))),
    "misread": lambda call: call.run_on(_misread),
    "in_32_bits": lambda call: call.run_on(_in_32_bits),
    "in_16_bits": lambda call: call.run_on(_on_floats(lambda t: t.half().to(t.dtype))),
    "wrong_dtype": _map_results(lambda t: t.to(torch.float64 if t.dtype == torch.float32 else torch.float32)),
    "wrong_shape": _map_results(lambda t: t.unsqueeze(0)),
    "clobber_input": _clobber_input,
    "overrun": _overrun,
    "skip_update": _skip_update,
    "ignore": _ignore_argument,
    "fixed_seed": _fixed_seed,
    "unseeded": _unseeded,
    "half_accumulator": _half_accumulator,
    "leak_tensor": _leak(lambda size: to_device(torch.ones(size, dtype=torch.uint8))),
    "leak_host": _leak(lambda size: bytearray(b"x") * size),
    "slow": _slow,
    "naive": _naive,
    "stall": _stall,
    "spoil_tile": _spoil_tile,
    "unwritten": _unwritten,
    "uncleared": _uncleared,
    "race": _race,
    "queue": _queue,
    "queue_unfinished": lambda call, seconds: _queue(call, seconds, synchronize_waits=False),
    "out_of_memory": _limit_memory,
}
