"""The other ways to get a call's result. Each takes the op and its live arguments, and raises if it can't serve."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pytest_amdgpu.backends.sim.recurrent import KERNELS as PLAIN_CELLS
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.torch_private import OpOverload, call_op
from pytest_amdgpu.base.trees import map_leaves
from pytest_amdgpu.checks.parity.pooling import replace_foreign_indices
from pytest_amdgpu.checks.parity.results import written_by
from pytest_amdgpu.checks.parity.saved import run_on_cpu
from pytest_amdgpu.numerics.call import Call
from pytest_amdgpu.numerics.host_call import HostCall
from pytest_amdgpu.workarounds.matching import Named, by_name, forms_of, operands_of
from pytest_amdgpu.workarounds.pieces import in_pieces
from pytest_amdgpu.workarounds.rules import RouteName, Rule

Run = Callable[[OpOverload, Any, Named], Any]
Change = Callable[[Tensor], Tensor]

_HALVES = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_HAS_A_LAYOUT = re.compile(r"conv|norm|pool|upsample")
_USES_MIOPEN = re.compile(r"conv|batch_norm|grid_sampler")
_LACK_THEIR_EPSILON = ("native_layer_norm_backward", "native_group_norm_backward")
"""So what their forward op saved can't be made again."""
_USES_BLAS = re.compile(r"mm$|linear")


@dataclass(frozen=True)
class Route:
    """One workaround for a failing kernel."""

    run: Run
    suits: Callable[[Call, str], bool]
    """Whether it is worth a try for this call, on this type of device. A try may cost a process."""


def take(rule: Rule, op: OpOverload, args: Any, kwargs: Named) -> Any:
    """Makes a call by the rule's route."""
    if rule.route == "pieces":
        return _out_of_place(partial(in_pieces, largest=rule.piece), op, args, kwargs)
    return ROUTES[rule.route].run(op, args, kwargs)


# Other tensors


def _converted(op: OpOverload, args: Any, kwargs: Named, there: Change, back: Change, run: Run = call_op) -> Any:
    """Runs the op on converted tensors, and copies what it writes into the real ones."""
    copies = {id(x): there(x) for x in operands_of((*args, *kwargs.values()))}
    result = run(op, *map_leaves(lambda x: copies[id(x)] if isinstance(x, Tensor) else x, (tuple(args), kwargs)))
    named, originals = by_name(op, args, kwargs), {}
    for target in operands_of(named.get(name) for name in written_by(op)):
        copy = copies[id(target)]
        originals[id(copy)] = target if copy is target else _write(target, copy)

    def restored(x: Any) -> Any:
        return originals[id(x)] if id(x) in originals else back(x) if isinstance(x, Tensor) else x

    return map_leaves(restored, result)


def _write(target: Tensor, values: Tensor) -> Tensor:
    if target.shape != values.shape:
        target.resize_(values.shape)
    call_op(torch.ops.aten.copy_.default, (target, values), {})
    return target


def _same(x: Tensor) -> Tensor:
    return x


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _channels_last(op: OpOverload, args: Any, kwargs: Named) -> Any:
    def there(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if x.dim() in _CHANNELS_LAST else x

    return _converted(op, args, kwargs, there, Tensor.contiguous)  # the caller may `view` the result


def _widened(narrow: tuple[torch.dtype, ...], wide: torch.dtype, op: OpOverload, args: Any, kwargs: Named) -> Any:
    tensors = operands_of((*args, *kwargs.values()))
    if not (dtype := next((x.dtype for x in tensors if x.dtype in narrow), None)):
        return call_op(op, args, kwargs)
    named = by_name(op, args, kwargs)
    floats = [x for x in tensors if x.is_floating_point()]
    # In torch's promotion, a tensor with no axes counts only if all are so.
    if {x.dtype for x in [x for x in floats if x.dim()] or floats} != {dtype}:
        raise NotImplementedError("its operands differ in dtype, so that of its result is not known")
    if named.get("half_to_float") or named.get("dtype") not in (None, dtype):
        raise NotImplementedError("it asks for another dtype itself")
    return _converted(
        op,
        [wide if value is dtype else value for value in args],
        {name: wide if value is dtype else value for name, value in kwargs.items()},
        lambda x: x.to(wide) if x.dtype == dtype else x,
        lambda x: x.to(dtype) if x.dtype == wide else x,
    )


def _no_bfloat16(op: OpOverload, args: Any, kwargs: Named) -> Any:
    """For the ops that make a tensor. Only on the CPU does it stay in bfloat16."""
    args = [x.float() if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x for x in args]
    dtype = kwargs.get("dtype") or torch.bfloat16
    result = op(*args, **kwargs | {"dtype": torch.float32 if dtype == torch.bfloat16 else dtype})
    return result.to(dtype) if result.is_cpu else result


def _common_dtype(op: OpOverload, args: Any, kwargs: Named) -> Any:
    dtype = torch.result_type(*args[:2])
    operands = [x.to(dtype) if isinstance(x, Tensor) else x if dtype == torch.bool else x + 0 for x in args[:2]]
    return op(*operands, *args[2:], **kwargs)


def on_cpu(op: OpOverload, args: Any, kwargs: Named) -> Any:
    """The route of last resort. Indices and saved results that are the device's own are made again."""
    tensors = operands_of((*args, *kwargs.values()))
    device = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), "cpu")

    def run(op: OpOverload, args: Any, kwargs: Named) -> Any:
        if op in PLAIN_CELLS:  # the CPU has no kernel for them
            return PLAIN_CELLS[op](*args, **kwargs)
        call = HostCall(op, by_name(op, args, kwargs) | ({"device": "cpu"} if kwargs.get("device") else {}))
        if op._opname in _LACK_THEIR_EPSILON:
            return call.run()
        replace_foreign_indices(call)
        return run_on_cpu(call)

    return _converted(op, args, kwargs, Tensor.cpu, lambda x: x.to(device), run)


# Other ops


def _out_of_place(run: Run, op: OpOverload, args: Any, kwargs: Named) -> Any:
    """Gives `run` the functional form of an op that writes, and copies the result."""
    functional = forms_of(op).get("functional", op)
    if functional is op:
        return run(op, args, kwargs)
    target = kwargs.get("out", args[0])
    result = run(functional, args, {name: value for name, value in kwargs.items() if name != "out"})
    if not torch.can_cast(result.dtype, target.dtype) or ("out" not in kwargs and result.shape != target.shape):
        raise RuntimeError(f"the result of {op.name()} does not fit the tensor that it is written to")
    return _write(target, result)


def _plain_arguments(op: OpOverload, args: Any, kwargs: Named) -> Any:
    """Counts axes from the front, and spells a default out."""
    rank = max(operands_of(args)[0].dim(), 1)

    def plain(name: str, value: Any) -> Any:
        if name in ("dim", "dims"):
            return map_leaves(lambda axis: axis + rank if axis is not None and -rank <= axis < 0 else axis, value)
        return value

    named = {name: plain(name, value) for name, value in by_name(op, args, kwargs).items()}
    if op._overloadname == "correction" and named.get("correction") is None:
        named["correction"] = 1
    return call_op(op, [named.pop(name) for name in list(named)[: len(args)]], named)


def _lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    # As torch does, from the nearer end, so that a weight of 1 gives `end` exactly.
    if isinstance(weight, Tensor):
        return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
    return start.add(end - start, alpha=weight) if abs(weight) < 0.5 else end.sub(end - start, alpha=1 - weight)


_FORMULAS: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten.lerp.Scalar: _lerp,
    torch.ops.aten.lerp.Tensor: _lerp,
    **PLAIN_CELLS,
}


class _PrimsAsAten(TorchFunctionMode):
    """A `prims` op first asks for its inputs' storage, which DirectML's tensors lack."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return getattr(func, "impl_aten", func)(*args, **kwargs or {})


def _decomposed(op: OpOverload, args: Any, kwargs: Named) -> Any:
    with _PrimsAsAten():
        result = torch_private.decompositions[op](*args, **kwargs)
    if op._schema.is_mutable:
        return result
    return map_leaves(lambda x: _fresh(x) if isinstance(x, Tensor) else x, result)  # it may be a view of an input


def _functional(call: Call) -> OpOverload:
    return forms_of(call.op).get("functional", call.op)


# Other libraries


@contextmanager
def _without_miopen() -> Iterator[None]:
    # Assignment is refused once torch's test helpers have been imported, and `cudnn.flags` resets the other flags.
    set_enabled, before = vars(type(cudnn))["enabled"].setter, cudnn.enabled
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(before)


@contextmanager
def _other_blas() -> Iterator[None]:
    before = cuda.preferred_blas_library()
    cuda.preferred_blas_library("cublas" if "cublaslt" in str(before).lower() else "cublaslt")
    try:
        yield
    finally:
        cuda.preferred_blas_library(before)


def _switched(switch: Callable[[], AbstractContextManager[Any]], op: OpOverload, args: Any, kwargs: Named) -> Any:
    with switch():
        return call_op(op, args, kwargs)


def _dtypes(call: Call) -> set[str]:
    return {spec.dtype for spec in call.specs}


ROUTES: dict[RouteName, Route] = {
    "contiguous": Route(
        lambda op, args, kwargs: _converted(op, args, kwargs, _fresh, _same),
        lambda call, device: any(spec.offset or not spec.is_contiguous for spec in call.specs) or bool(call.backward),
    ),
    "channels_last": Route(
        _channels_last,
        lambda call, device: (
            bool(_HAS_A_LAYOUT.search(call.name))
            and any(len(spec.shape) in _CHANNELS_LAST and spec.is_contiguous for spec in call.specs[:1])
        ),
    ),
    "out_of_place": Route(partial(_out_of_place, call_op), lambda call, device: _functional(call) is not call.op),
    "plain_arguments": Route(
        _plain_arguments,
        lambda call, device: any("-" in str(call.named.get(name)) for name in ("dim", "dims")),
    ),
    "common_dtype": Route(
        partial(_out_of_place, _common_dtype),
        lambda call, device: len(_dtypes(call)) > 1 and list(call.named)[:2] == ["self", "other"],
    ),
    "float32": Route(
        partial(_widened, _HALVES, torch.float32),
        lambda call, device: bool(_dtypes(call) & {"float16", "bfloat16"}),
    ),
    "float64": Route(
        partial(_widened, (torch.float32,), torch.float64), lambda call, device: "float32" in _dtypes(call)
    ),
    "no_bfloat16": Route(_no_bfloat16, lambda call, device: False),  # the judge would refuse its dtype
    "formula": Route(
        partial(_out_of_place, lambda op, args, kwargs: _FORMULAS[op](*args, **kwargs)),
        lambda call, device: _functional(call) in _FORMULAS,
    ),
    "decomposition": Route(
        partial(_out_of_place, _decomposed),
        lambda call, device: _functional(call) in torch_private.decompositions and _functional(call) not in _FORMULAS,
    ),
    "math_attention": Route(
        partial(_switched, lambda: sdpa_kernel(SDPBackend.MATH)),
        lambda call, device: call.path[1] == "scaled_dot_product_attention",
    ),
    "without_miopen": Route(
        partial(_switched, _without_miopen),
        lambda call, device: device == "cuda" and bool(_USES_MIOPEN.search(call.path[1])),
    ),
    "other_blas": Route(
        partial(_switched, _other_blas),
        lambda call, device: device == "cuda" and bool(_USES_BLAS.search(call.path[1])),
    ),
    "cpu": Route(on_cpu, lambda call, device: True),
}
"""All but `pieces`, which needs a measured size."""
