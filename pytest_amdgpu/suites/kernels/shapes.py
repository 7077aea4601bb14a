"""The kinds of layer: their operands, their cost, and which of their sizes may give way. It imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec

Sizes = tuple[int, ...]
QUERY_PERIOD = 31
"""Attention's queries repeat after so many rows, which makes its reference cheap. No tile is a multiple of it."""
_HEADS_INSIDE = (0, 2, 1, 3)


@dataclass(frozen=True)
class Operand:
    """Describes one input of a layer: its shape, its layout and how its values are drawn."""

    name: str
    shape: Sizes
    deviation: float = 1.0
    mean: float = 0.0
    order: Sizes = ()
    """Its dims as they lie in memory, outermost first, if it is not contiguous."""
    period: int = 0
    """Its rows repeat after so many."""
    below: int = 0
    """It holds indices below this."""


class Shape(msgspec.Struct, frozen=True, tag_field="kind", forbid_unknown_fields=True):
    """The base of the kinds of layer, each of which knows its operands, its output and its cost."""

    FREE: ClassVar[Mapping[str, int]] = {}
    """The sizes that shrink first, each with its least value."""
    CHOOSING: ClassVar[Mapping[str, int]] = {}
    """Those by which libraries choose a kernel. They shrink last."""

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    def operands(self) -> list[Operand]:
        raise NotImplementedError

    def output(self) -> Sizes:
        return self.operands()[0].shape

    def options(self) -> dict[str, Any]:
        """The call's other arguments."""
        return {}

    def flops(self) -> int:
        """Of its forward pass's products."""
        return 0

    def scratch(self) -> int:
        """The elements that a plain, honest kernel would write besides."""
        return 0

    def upstream(self) -> Operand:
        # Small, so that its sums over millions of positions stay within float16.
        return Operand("upstream", self.output(), 0.125)

    def elements(self) -> int:
        return math.prod(self.output()) + sum(math.prod(operand.shape) for operand in self.operands())

    def parameters(self) -> int:
        return sum(math.prod(operand.shape) for operand in self.operands() if operand.name == "weight")

    def __str__(self) -> str:
        operands = [f"{operand.name} {'x'.join(map(str, operand.shape))}" for operand in self.operands()]
        return f"{self.op}({', '.join([*operands, *(f'{name}={value}' for name, value in self.options().items())])})"


def _weights(shape: Sizes, terms: int, biases: int) -> list[Operand]:
    weight = Operand("weight", shape, round(terms**-0.5, 5))
    return [weight, Operand("bias", (biases,), 0.5)] if biases else [weight]


def channels_last_order(rank: int) -> Sizes:
    return (0, *range(2, rank), 1)


class Linear(Shape, frozen=True, tag="linear"):
    """The sizes of a fully connected layer."""

    FREE: ClassVar[Mapping[str, int]] = {"rows": 17}
    CHOOSING: ClassVar[Mapping[str, int]] = {"inputs": 32, "outputs": 32}
    rows: int
    inputs: int
    outputs: int
    bias: bool = False

    def operands(self) -> list[Operand]:
        weights = _weights((self.outputs, self.inputs), self.inputs, self.outputs if self.bias else 0)
        return [Operand("x", (self.rows, self.inputs)), *weights]

    def output(self) -> Sizes:
        return self.rows, self.outputs

    def flops(self) -> int:
        return 2 * self.rows * self.inputs * self.outputs


class Batched(Shape, frozen=True, tag="bmm"):
    """The sizes of a batched matrix product."""

    FREE: ClassVar[Mapping[str, int]] = {"batch": 2, "rows": 17}
    CHOOSING: ClassVar[Mapping[str, int]] = {"inputs": 32, "outputs": 32}
    batch: int
    rows: int
    inputs: int
    outputs: int

    def operands(self) -> list[Operand]:
        weights = _weights((self.batch, self.inputs, self.outputs), self.inputs, 0)
        return [Operand("x", (self.batch, self.rows, self.inputs)), *weights]

    def output(self) -> Sizes:
        return self.batch, self.rows, self.outputs

    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.inputs * self.outputs

    def parameters(self) -> int:
        return self.inputs * self.outputs  # the rest shrink with the batch


class Attention(Shape, frozen=True, tag="attention"):
    """The sizes of a scaled dot-product attention call."""

    FREE: ClassVar[Mapping[str, int]] = {"batch": 1, "key_heads": 1, "queries": 256, "keys": 256}
    CHOOSING: ClassVar[Mapping[str, int]] = {"queries": 33, "keys": 33}
    batch: int
    key_heads: int
    queries: int
    head: int
    keys: int = 0
    """0 for as many as there are queries."""
    group: int = 1
    """The heads of queries to each head of keys."""
    causal: bool = False

    @property
    def op(self) -> str:
        return "scaled_dot_product_attention"

    def operands(self) -> list[Operand]:
        keys = self.batch, self.key_heads, self.keys or self.queries, self.head
        order = () if self.queries == 1 else _HEADS_INSIDE  # a cache is contiguous, and a projection's result is not
        query = Operand("query", self.output(), order=_HEADS_INSIDE, period=QUERY_PERIOD)
        return [query, Operand("key", keys, order=order), Operand("value", keys, order=order)]

    def output(self) -> Sizes:
        return self.batch, self.key_heads * self.group, self.queries, self.head

    def options(self) -> dict[str, Any]:
        return {"is_causal": self.causal}

    def upstream(self) -> Operand:
        # Not small: its products with the probabilities would be subnormal in float16.
        return Operand("upstream", self.output(), 4.0, order=_HEADS_INSIDE, period=QUERY_PERIOD)

    def flops(self) -> int:
        return (2 if self.causal else 4) * self._scores() * self.head

    def scratch(self) -> int:
        return 4 * self._scores()  # unfused, it keeps the scores and the probabilities in float32

    def _scores(self) -> int:
        return math.prod(self.output()[:3]) * (self.keys or self.queries)


class Convolution(Shape, frozen=True, tag="conv"):
    """The sizes and the layout of a convolution in one, two or three dimensions."""

    FREE: ClassVar[Mapping[str, int]] = {"batch": 1, "space": 5}
    CHOOSING: ClassVar[Mapping[str, int]] = {"inputs": 16, "outputs": 16}
    batch: int
    inputs: int
    space: Sizes
    kernel: int
    outputs: int = 0
    """0 for a depthwise one."""
    stride: int = 1
    padding: int = 0
    channels_last: bool = False

    @property
    def op(self) -> str:
        return f"conv{len(self.space)}d"

    def operands(self) -> list[Operand]:
        order = channels_last_order(2 + len(self.space)) if self.channels_last else ()
        channels = self.outputs or self.inputs
        weight = channels, self.inputs if self.outputs else 1, *[self.kernel] * len(self.space)
        x = Operand("x", (self.batch, self.inputs, *self._space()), order=order)
        return [x, *_weights(weight, math.prod(weight[1:]), channels)]

    def _space(self) -> Sizes:
        return tuple(max(size, self.kernel) for size in self.space)

    def output(self) -> Sizes:
        space = ((size + 2 * self.padding - self.kernel) // self.stride + 1 for size in self._space())
        return self.batch, self.outputs or self.inputs, *space

    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding}

    def flops(self) -> int:
        return 2 * math.prod(self.output()) * math.prod(self.operands()[1].shape[1:])

    def scratch(self) -> int:
        return math.prod(self.output()[2:]) * math.prod(self.operands()[1].shape[1:])  # one image, unfolded


class RowWise(Shape, frozen=True, tag="rows"):
    """The sizes of a normalisation, a softmax or an activation over the rows of a matrix."""

    FREE: ClassVar[Mapping[str, int]] = {"rows": 3}
    CHOOSING: ClassVar[Mapping[str, int]] = {"width": 32}
    function: Literal["layer_norm", "rms_norm", "softmax", "gelu", "gelu_tanh", "silu"]
    rows: int
    width: int

    @property
    def op(self) -> str:
        return self.function

    def operands(self) -> list[Operand]:
        deviation = 2.0 if self.function == "softmax" else 1.25
        parameters = {"layer_norm": 2, "rms_norm": 1}.get(self.function, 0)
        return [Operand("x", (self.rows, self.width), deviation, 0.5), *_affine(self.width)[:parameters]]

    def upstream(self) -> Operand:
        # Softmax scales it by the probabilities, which would make it subnormal in float16.
        return Operand("upstream", self.output(), 64.0) if self.function == "softmax" else super().upstream()


def _affine(width: int) -> list[Operand]:
    return [Operand("weight", (width,), 0.25, 1.0), Operand("bias", (width,), 0.5)]


class GroupNorm(Shape, frozen=True, tag="group_norm"):
    """The sizes of a normalisation over groups of channels."""

    FREE: ClassVar[Mapping[str, int]] = {"batch": 1, "space": 3}
    batch: int
    channels: int
    space: Sizes
    groups: int = 32

    def operands(self) -> list[Operand]:
        return [Operand("x", (self.batch, self.channels, *self.space), 2.0, 0.5), *_affine(self.channels)]

    def options(self) -> dict[str, Any]:
        return {"group_size": self.channels // self.groups}


class Upsampling(Shape, frozen=True, tag="interpolate"):
    """The sizes of an interpolation that doubles each side."""

    FREE: ClassVar[Mapping[str, int]] = {"batch": 1, "space": 3}
    CHOOSING: ClassVar[Mapping[str, int]] = {"channels": 16}
    batch: int
    channels: int
    space: Sizes
    mode: Literal["nearest", "bilinear"] = "nearest"

    def operands(self) -> list[Operand]:
        return [Operand("x", (self.batch, self.channels, *self.space))]

    def output(self) -> Sizes:
        return self.batch, self.channels, *(2 * size for size in self.space)

    def options(self) -> dict[str, Any]:
        return {"mode": self.mode}


class Embedding(Shape, frozen=True, tag="embedding"):
    """The sizes of a lookup of tokens in a table."""

    FREE: ClassVar[Mapping[str, int]] = {"tokens": 256, "vocabulary": 1024}
    CHOOSING: ClassVar[Mapping[str, int]] = {"width": 32}
    tokens: int
    vocabulary: int
    width: int

    def operands(self) -> list[Operand]:
        return [Operand("ids", (self.tokens,), below=self.vocabulary), Operand("table", (self.vocabulary, self.width))]

    def output(self) -> Sizes:
        return self.tokens, self.width


AnyShape = Linear | Batched | Attention | Convolution | RowWise | GroupNorm | Upsampling | Embedding
