"""The simulated device's kernels: the CPU's own, run on the device's memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from pytest_amdgpu.backends.sim import gpu_only, int4, recurrent
from pytest_amdgpu.backends.sim.memory import CPU_KEYS, point_at, to_device, to_host
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload

Run = Callable[[Sequence[Any], dict[str, Any]], Any]
Hook = Callable[[OpOverload, Sequence[Any], dict[str, Any], Run], Any]

hooks: list[Hook] = []
"""Wrappers round every kernel, outermost first. They see CPU tensors that share the device's memory."""
replacements: dict[OpOverload, Callable[..., Any]] = {}
"""What runs in place of the CPU's kernels while the device takes a GPU's paths."""

aten = torch.ops.aten
_CPU = torch.device("cpu")
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_SET_STORAGE = (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor)
# Their generic forms only call a kernel that each backend must supply, refuse unknown devices, or stand for a GPU's.
_GENERIC = (aten.convolution_backward.default, aten.mode.values, aten._grouped_mm.default)
# As on a real GPU, only these take CPU tensors, other than scalars, beside device tensors.
_TAKE_CPU_TENSORS = ("index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward")


def table() -> dict[OpOverload, Callable[..., Any]]:
    """A kernel for every aten op, so that none looks like a CPU fallback."""
    kernels: dict[OpOverload, Callable[..., Any]] = {op: Kernel(op) for op in (*_ops_with_cpu_kernels(), *_GENERIC)}
    # torch.jit.trace records a convolution only on its way to this.
    kernels[aten.convolution_overrideable.default] = Kernel(aten.convolution.default)
    kernels[aten._copy_from.default] = partial(_unrecorded, _copy)
    kernels[aten._copy_from_and_resize.default] = _resize_and_copy
    for view in (*(getattr(aten, name).default for name in _VIEWS), *_SET_STORAGE):
        kernels[view] = partial(view.redispatch, CPU_KEYS)
    own = recurrent.KERNELS | int4.KERNELS | gpu_only.KERNELS
    return kernels | {op: Kernel(op, function) for op, function in own.items()}


def overload(qualified: str) -> OpOverload:
    """Looks an op up by its full name, such as `aten::add.Tensor`."""
    space, _, rest = qualified.partition("::")
    name, _, variant = rest.partition(".")
    found: OpOverload = getattr(getattr(getattr(torch.ops, space), name), variant or "default")
    return found


def _ops_with_cpu_kernels() -> Iterator[OpOverload]:
    has_kernel = torch_private.has_kernel
    for name in torch_private.all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd"):
            yield overload(name)


def kernel_for_extension_op(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the ops of libraries such as torchvision, which may be imported at any time."""
    return Kernel(op)(*args, **kwargs)


class Kernel:
    """Runs one op on host views of its device tensors."""

    def __init__(self, op: OpOverload, function: Callable[..., Any] | None = None) -> None:
        self.op = op
        self.function = function or op
        self.mutates = op._schema.is_mutable
        takes_numbers = torch_private.takes_numbers_as_tensors(op._opname)
        self.tensor_positions = [
            position
            for position, argument in enumerate(op._schema.arguments)
            if not takes_numbers and not argument.kwarg_only and str(argument.type) == "Tensor"
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _unrecorded(self._on_host, args, kwargs)

    def run_hooked(self, host_args: Sequence[Any], host_kwargs: dict[str, Any]) -> Any:
        return _hooked(self.op, host_args, host_kwargs, self._run)

    def _on_host(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        host_args = [self._lower(value, pairs) for value in args]
        host_kwargs = {name: self._lower(value, pairs) for name, value in kwargs.items()}
        if not self.mutates:
            return _lift(self.run_hooked(host_args, host_kwargs), pairs)
        before = [_geometry(host) for _, host in pairs]
        result = self.run_hooked(host_args, host_kwargs)
        for (tensor, host), geometry in zip(pairs, before, strict=True):
            if _geometry(host) != geometry:
                point_at(tensor, host)
        return _lift(result, pairs)

    def _lower(self, value: Any, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                pairs.append((value, to_host(value)))
                return pairs[-1][1]
            if value.dim() and self.op._opname not in _TAKE_CPU_TENSORS:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"the simulated one and cpu! (in {self.op.name()})"
                )
        elif isinstance(value, list | tuple):
            return [self._lower(item, pairs) for item in value]
        elif isinstance(value, torch.device):
            return _CPU
        return value

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = list(args)
        # Python kernels receive wrapped numbers as plain ones, which most overloads then refuse.
        for position in self.tensor_positions:
            if position < len(args) and isinstance(number := args[position], int | float):
                # Beside integers a float gives the default dtype, and beside floats it keeps all its digits.
                beside_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in args)
                dtype = torch.float64 if isinstance(number, float) and beside_floats else None
                args[position] = torch.tensor(number, dtype=dtype, device="cpu")
        return replacements.get(self.op, self.function)(*args, **kwargs)


def _unrecorded(work: Callable[..., Any], *args: Any) -> Any:
    """Neither torch.jit.trace nor a profiler sees the insides of a real kernel."""
    if tracing := torch_private.get_tracing_state():
        torch_private.set_tracing_state(None)
    torch_private.record_functions(False)
    try:
        return work(*args)
    finally:
        torch_private.record_functions(True)
        if tracing:
            torch_private.set_tracing_state(tracing)


def leave_mark_of_fallback() -> None:
    """Shows the profiler a `_to_cpu` call, the only trace that torch's generic fallback leaves."""
    argument = to_device(torch.ones(1))
    torch_private.record_functions(True)
    aten._to_cpu([argument])
    torch_private.record_functions(False)


def _geometry(host: torch.Tensor) -> tuple[object, ...]:
    if host.is_sparse:
        return host.shape, host.is_coalesced(), _geometry(host._indices()), _geometry(host._values())
    return host.data_ptr(), host.shape, host.stride()


def _lift(result: Any, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    if isinstance(result, torch.Tensor):
        for tensor, host in pairs:
            if host is result:
                return tensor
        return to_device(result)
    if isinstance(result, list):
        return [_lift(item, pairs) for item in result]
    if isinstance(result, tuple):
        return tuple(_lift(item, pairs) for item in result)
    return result


def _hooked(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], run: Run) -> Any:
    for hook in reversed(hooks):
        run = partial(_call_hook, hook, op, run)
    return run(args, kwargs)


def _call_hook(hook: Hook, op: OpOverload, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return hook(op, args, kwargs, run)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.is_cpu:
        WorkQueue.finish()
    hosts = [tensor if tensor.is_cpu else to_host(tensor) for tensor in (target, source)]
    _hooked(aten.copy_.default, hosts, {}, lambda args, _: args[0].copy_(args[1]))
    return target


def _resize_and_copy(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return _copy(source, target.resize_(source.shape))
