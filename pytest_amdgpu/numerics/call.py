"""One call of an op, without its data: what is recorded, replayed, matched against rules and written as a script.

A saved call can be decoded and printed without torch, so each function that needs torch imports it.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from pytest_amdgpu.base.dtypes import short_name
from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    import torch

    from pytest_amdgpu.base.torch_private import OpOverload

# A saved call may come from a stranger, and its names end up in scripts.
Identifier = Annotated[str, Meta(pattern=r"^\w+\Z")]
Count = Annotated[int, Meta(ge=0)]
Setting = Literal[
    "inference_mode", "deterministic", "cudnn_benchmark", "cudnn_disabled", "tunable_op", "blas_lt", "blas_plain"
]


class NotRepeatable(SetupError):
    """The call names an op or an argument that can't be made here."""


class TensorSpec(Struct, frozen=True, omit_defaults=True, tag="tensor"):
    """A tensor's dtype and layout in memory."""

    dtype: Identifier
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]
    offset: Count = 0
    on_host: bool = False
    between: tuple[float, float] | None = None
    """The range of its made-up values, if the call's source chose one. Bools above 1 are viewed from such bytes."""

    @property
    def is_contiguous(self) -> bool:
        steps = (math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        axes = zip(self.shape, self.strides, steps, strict=True)
        return 0 in self.shape or all(size == 1 or stride == step for size, stride, step in axes)

    @property
    def span(self) -> int:
        """The number of elements of memory from its first element to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + 1

    def __str__(self) -> str:
        strides = "" if self.is_contiguous else f" strides {self.strides}"
        offset = f" offset {self.offset}" if self.offset else ""
        values = " from {:g} to {:g}".format(*self.between) if self.between not in (None, (-1, 1)) else ""
        return f"{self.dtype}{list(self.shape)}{strides}{offset}{values}{' on the CPU' if self.on_host else ''}"


class Scalar(Struct, frozen=True, tag="scalar"):
    """A bool, float or complex, as its repr. JSON has no NaN, and True, 1 and 1.0 must not be one call."""

    text: Annotated[str, Meta(pattern=r"^(True|False|\(?([-+.\dej]|inf|nan)+\)?)\Z")]

    @property
    def value(self) -> bool | float | complex:
        if self.text in ("True", "False"):
            return self.text == "True"
        return complex(self.text) if "j" in self.text else float(self.text)

    def __str__(self) -> str:
        return self.text


class Constant(Struct, frozen=True, tag="constant"):
    """A dtype, layout or memory format, by its name in `torch`."""

    name: Identifier

    def __str__(self) -> str:
        return f"torch.{self.name}"


class Device(Struct, frozen=True, omit_defaults=True, tag="device"):
    """The device under test, or the CPU."""

    on_host: bool = False

    def __str__(self) -> str:
        return "cpu" if self.on_host else "device"


class Generator(Struct, frozen=True, tag="generator"):
    """A random number generator. A repeat of the call uses the default one."""

    def __str__(self) -> str:
        return "generator"


class Opaque(Struct, frozen=True, tag="opaque"):
    """An argument that can't be made again, such as a storage or a sparse tensor."""

    kind: Identifier

    def __str__(self) -> str:
        return f"<{self.kind}>"


class Items(Struct, frozen=True, tag="list"):
    """A list of arguments."""

    items: tuple[Argument, ...]

    def __str__(self) -> str:
        return f"[{', '.join(map(_shown, self.items))}]"


Argument = int | str | TensorSpec | Scalar | Constant | Device | Generator | Opaque | Items | None


class Operand(NamedTuple):
    """One of a call's tensors, with the range of values that is safe to make up for it."""

    name: str
    spec: TensorSpec
    low: float
    high: float


UPSTREAM = "the result's gradient"
"""The name of the last operand of a call with a backward pass."""


class Backward(Struct, frozen=True, omit_defaults=True):
    """The backward pass that follows a call. Autograd runs it, so each device uses its own ops and saved results."""

    wanted: tuple[Count, ...]
    """The positions of the operands that get a gradient."""
    upstream: TensorSpec | None = None
    """The gradient of the call's first result. If it is not given, it is contiguous."""


class Call(Struct, frozen=True, omit_defaults=True):
    """An op, its arguments and the settings in force. Calls that differ only in their tensors' values are equal."""

    name: Annotated[str, Meta(pattern=r"^\w+::\w+(\.\w+)?\Z")]
    """Such as `aten::add.Tensor`, or `aten::addmm` for a default overload."""
    args: tuple[Argument, ...] = ()
    kwargs: tuple[tuple[Identifier, Argument], ...] = ()
    settings: tuple[Setting, ...] = ()
    """Those that choose kernels, and are not at torch's defaults."""
    backward: Backward | None = None

    @classmethod
    def of(
        cls,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        cpu_is_device: bool = False,
    ) -> Call:
        """Describes a call as a dispatch mode sees it. `cpu_is_device` records a CPU's run for replay on a GPU."""
        host = "" if cpu_is_device else "cpu"
        described = tuple([_describe(value, host) for value in args])
        named = tuple([(key, _describe(kwargs[key], host)) for key in sorted(kwargs)]) if kwargs else ()
        return cls(op.name(), described, named, _settings_in_force())

    def __str__(self) -> str:
        arguments = [*map(_shown, self.args), *(f"{key}={_shown(value)}" for key, value in self.kwargs)]
        settings = f" with {', '.join(self.settings)}" if self.settings else ""
        return f"{self.name}({', '.join(arguments)}){settings}{' and its backward pass' if self.backward else ''}"

    @property
    def path(self) -> tuple[str, str, str]:
        """The op's namespace, name and overload, as attributes of `torch.ops`."""
        namespace, _, rest = self.name.partition("::")
        name, _, overload = rest.partition(".")
        return namespace, name, overload or "default"

    @property
    def op(self) -> OpOverload:
        import torch

        namespace, name, overload = self.path
        try:
            found: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        except AttributeError:
            raise NotRepeatable(
                f"torch {torch.__version__} has no op {self.name}. "
                "Import the package that defines it, or use the torch that the call was recorded with."
            ) from None
        return found

    @property
    def named(self) -> dict[str, Argument]:
        """The arguments that were given, by their names in the op's schema."""
        names = (argument.name for argument in self.op._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    @property
    def operands(self) -> list[Operand]:
        """Its tensors in order: those of `args`, those of `kwargs` sorted by name, and any upstream gradient."""
        named = self.named
        operands = [
            Operand(name, spec, *(spec.between or _safe_range(self, named, name, spec)))
            for name, argument in named.items()
            for spec in _specs_in(argument)
        ]
        upstream = self.backward.upstream if self.backward else None
        return [*operands, Operand(UPSTREAM, upstream, -1, 1)] if upstream else operands

    @property
    def specs(self) -> list[TensorSpec]:
        """Those of the tensors among its arguments. Unlike `operands`, this needs no torch."""
        return _specs_in(Items((*self.args, *(value for _, value in self.kwargs))))

    def memory(self, seed: int = 0, values: Sequence[torch.Tensor | None] = ()) -> list[torch.Tensor]:
        """The memory under each operand, on the CPU: with the given values, or else with seeded ones."""
        if self.path[1] == "repeat_interleave" and self.named.get("output_size") is not None and not values:
            raise NotRepeatable(f"{self} can't be repeated without its data, which must add up to `output_size`.")
        memory = []
        for number, (_, spec, low, high) in enumerate(self.operands):
            if number < len(values) and (value := values[number]) is not None:
                memory.append(memory_under(spec, value))
            else:
                memory.append(random_memory(spec.span, _constant(spec.dtype), low, high, seed * 1000 + number))
        return memory

    def arguments(self, device: torch.device | str, seed: int = 0) -> tuple[list[Any], dict[str, Any]]:
        """Fresh args and kwargs. One seed gives the same values on every device."""
        import torch

        tensors = [
            lay_out(memory, spec.shape, spec.strides, spec.offset, "cpu" if spec.on_host else device)
            for (_, spec, _, _), memory in zip(self.operands, self.memory(seed), strict=True)
        ]
        return self.filled(tensors, torch.device(device), torch.device("cpu"))

    def filled(self, tensors: Sequence[Any], device: Any, host: Any) -> tuple[list[Any], dict[str, Any]]:
        """Its args and kwargs, with the given values for its operands and for the two kinds of device."""
        remaining = iter(tensors)

        def value(argument: Argument) -> Any:
            match argument:
                case TensorSpec():
                    return next(remaining)
                case Items(items):
                    return [value(item) for item in items]
                case Scalar():
                    return argument.value
                case Constant(name):
                    return _constant(name)
                case Device(on_host):
                    return host if on_host else device
                case Generator():
                    return None
                case Opaque():
                    raise NotRepeatable(f"{self} can't be repeated, since its {argument} was not recorded.")
            return argument

        return [value(argument) for argument in self.args], {key: value(argument) for key, argument in self.kwargs}


def _shown(argument: Argument) -> str:
    return repr(argument) if isinstance(argument, str) else str(argument)


def _describe(value: Any, host: str) -> Argument:
    kind = type(value)
    if value is None or kind is int or kind is str:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is float or kind is complex:
        return Scalar(repr(value))
    if isinstance(value, list | tuple):
        return Items(tuple([_describe(item, host) for item in value]))

    import torch

    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            return Opaque(f"{'nested' if value.is_nested else short_name(value.layout)}_{short_name(value.dtype)}")
        on_host = bool(host) and value.is_cpu
        return TensorSpec(
            short_name(value.dtype), tuple(value.shape), value.stride(), int(value.storage_offset()), on_host
        )
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Constant(short_name(value))
    if isinstance(value, torch.device):
        return Device(value.type == host)
    return Generator() if isinstance(value, torch.Generator) else Opaque(kind.__name__)


def _constant(name: str) -> Any:
    import torch

    found = getattr(torch, name, None)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise NotRepeatable(f"torch {torch.__version__} has no dtype or layout {name}. Use a newer torch.")
    return found


def _specs_in(argument: Argument) -> list[TensorSpec]:
    if isinstance(argument, Items):
        return [spec for item in argument.items for spec in _specs_in(item)]
    return [argument] if isinstance(argument, TensorSpec) else []


# Settings


def _settings_in_force() -> tuple[Setting, ...]:
    import torch

    states: dict[Setting, bool] = {
        "inference_mode": torch.is_inference_mode_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_disabled": not torch.backends.cudnn.enabled,
    }
    return tuple([name for name, is_on in states.items() if is_on])


@contextlib.contextmanager
def in_force(settings: Sequence[str]) -> Iterator[None]:
    """Puts a call's settings in force, and the earlier ones back afterwards."""
    import torch

    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.enabled
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    switches = deterministic != ("deterministic" in settings) or warn_only  # switching imports Inductor, which is slow
    try:
        cudnn.benchmark, cudnn.enabled = "cudnn_benchmark" in settings, "cudnn_disabled" not in settings
        if switches:
            torch.use_deterministic_algorithms("deterministic" in settings)
        mode = torch.inference_mode() if "inference_mode" in settings else contextlib.nullcontext()
        with mode, blas_in_force(settings):
            yield
    finally:
        cudnn.benchmark, cudnn.enabled = before
        if switches:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


@contextlib.contextmanager
def blas_in_force(settings: Sequence[str]) -> Iterator[None]:
    """Chooses the library for products, or turns TunableOp on. Without these settings the user's own choice stays."""
    import os

    import torch

    with contextlib.ExitStack() as undo:
        for setting, library in {"blas_lt": "cublaslt", "blas_plain": "cublas"}.items():
            if setting in settings and torch.cuda.is_available():
                prefer = torch.backends.cuda.preferred_blas_library
                undo.callback(prefer, prefer())
                prefer(library)
        if "tunable_op" in settings and torch.cuda.is_available() and not torch.cuda.tunable.is_enabled():
            torch.cuda.tunable.set_filename(os.devnull)  # or it would overwrite the user's own results
            torch.cuda.tunable.set_max_tuning_iterations(1)  # every kernel is still tried
            undo.callback(torch.cuda.tunable.enable, False)
            torch.cuda.tunable.enable(True)
        yield


# Made-up values. A GPU answers an invalid index or probability with an assertion or a memory fault.

_TAKES_PROBABILITIES = re.compile(r"binary_cross_entropy|bernoulli|multinomial|poisson|normal|binomial|gamma|dirichlet")
_POSITIVE_ARGUMENT = re.compile(r"(^|_)(var|rstd|std|invstd|total_weight|scale|sqs|steps)($|_)")
_DATA_ARGUMENTS = ("self", "input", "other", "mat2", "src", "source", "values", "tensors", "exponent", "out")
_DATA_ARE_INDICES = re.compile(r"one_hot|_convert_indices|_assert")
_READS_BY_INDEX = ("embedding", "index_select", "gather", "index", "take", "nll_loss_forward", "nll_loss2d_forward")
_WRITES_BY_INDEX = re.compile(r"(scatter(_add|_reduce)?|index_(add|copy|fill|put))_?")


def _safe_range(call: Call, named: Mapping[str, Argument], name: str, spec: TensorSpec) -> tuple[float, float]:
    """An integer tensor is all zeros, the one index that is always valid, unless more is known to be safe."""
    namespace, op, _ = call.path
    if name == "is_target":  # a mask, though its dtype is a float
        return 0, 0
    if name in ("params", "w_ih", "w_hh") and spec.shape and spec.shape[-1]:  # larger weights saturate an RNN's gates
        return -(spec.shape[-1] ** -0.5), spec.shape[-1] ** -0.5
    if "float" in spec.dtype or "complex" in spec.dtype:
        return (0.1, 0.9) if _TAKES_PROBABILITIES.search(op) or _POSITIVE_ARGUMENT.search(name) else (-1, 1)
    if "pivots" in name or op.startswith("_assert"):  # pivots count from one
        return 1, 1
    if namespace != "aten" or _DATA_ARE_INDICES.search(op):
        return 0, 0
    if spec.dtype == "bool":  # some masks must not select more elements than another tensor has
        return (0, 0) if "masked_scatter" in op or "index_put" in op else (0, 1)
    if name in _DATA_ARGUMENTS:
        return 1, 7
    table = named.get("self", named.get("weight"))
    if isinstance(rows := named.get("num_weights"), int) and name == "indices":
        return 0, max(rows - 1, 0)
    is_indexed = op in _READS_BY_INDEX or _WRITES_BY_INDEX.fullmatch(op)
    if is_indexed and isinstance(table, TensorSpec) and spec.dtype in ("int32", "int64"):
        return 0, max(min(table.shape, default=1) - 1, 0)
    return 0, 0


def random_memory(count: int, dtype: torch.dtype, low: float, high: float, seed: int) -> torch.Tensor:
    """Seeded values from `low` to `high`, on the CPU."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool and high > 1:
        return random_memory(count, torch.uint8, low, high, seed).view(dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(int(low), int(high) + 1, (count,), generator=generator, device="cpu").to(dtype)
    working = dtype if dtype.itemsize >= 8 else torch.float32
    return torch.empty(count, dtype=working, device="cpu").uniform_(low, high, generator=generator).to(dtype)


def memory_under(spec: TensorSpec, value: torch.Tensor) -> torch.Tensor:
    """Memory on the CPU that `lay_out` turns into a tensor with these values."""
    import torch

    memory = torch.zeros(spec.span, dtype=_constant(spec.dtype), device="cpu")
    once = tuple(slice(None) if stride else slice(1) for stride in spec.strides)  # an expanded axis can't be written
    memory.as_strided(spec.shape, spec.strides)[once] = value.detach().to(memory.dtype)[once]
    return memory


def gradients_of(result: Any, inputs: list[torch.Tensor], upstream: torch.Tensor | None) -> list[torch.Tensor | None]:
    """The inputs' gradients, from that of a call's first result."""
    import torch

    first = result[0] if isinstance(result, tuple | list) else result
    upstream = torch.ones_like(first) if upstream is None else upstream
    return list(torch.autograd.grad(first, inputs, upstream, allow_unused=True))


def lay_out(
    memory: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, device: torch.device | str
) -> torch.Tensor:
    """A tensor on the device, over a copy of `memory` that starts `offset` elements into its storage."""
    import torch

    if memory.dtype == torch.bool and (memory.view(torch.uint8) > 1).any():  # a copy of bools makes them 0 or 1
        return lay_out(memory.view(torch.uint8), shape, strides, offset, device).view(torch.bool)
    if offset:
        memory = torch.cat([memory.new_zeros(offset), memory])
    elif memory.numel() == math.prod(shape) and memory.view(shape).stride() == tuple(strides):
        return memory.view(shape).to(device, copy=True)  # so that a backend without as_strided can take it
    return memory.to(device, copy=True).as_strided(shape, strides, offset)
