"""What a layer's results should be, found for less than it costs to compute them again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pytest_amdgpu.numerics.compare import norm
from pytest_amdgpu.suites.kernels import attention_reference, shapes
from pytest_amdgpu.suites.kernels.calls import evaluate, function_of

_MOST_FOLDED = 64
"""So many elements go into one sum of a projection. With more, bfloat16's rounding would hide one wrong element."""
_SAMPLED, _PATCHES = 4, 32
Reduce = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class Reference:
    """The expected values for all of one result, for a sample of it, or for a projection."""

    result: int
    expected: Tensor
    scale: Tensor | float
    """The size of the terms, on which an element near zero is judged."""
    where: str = ""
    take: Callable[[Tensor], Tensor] = lambda found: found


def references(shape: shapes.Shape, operands: Sequence[Tensor], upstream: Tensor | None) -> list[Reference]:
    """Computes on the CPU what a layer's output, and any gradients, are judged against."""
    if isinstance(shape, shapes.Attention):
        found = attention_reference.results(*operands[:3], upstream=upstream, causal=shape.causal)
        return [Reference(n, result, attention_reference.scale_of(result)) for n, result in enumerate(found)]
    if isinstance(shape, shapes.Linear | shapes.Batched) or (isinstance(shape, shapes.Convolution) and shape.outputs):
        return list(_Product(shape, operands, upstream).references())
    return list(_of_one_pass(shape, operands, upstream))


def rms(tensor: Tensor) -> float:
    """Returns the root mean square of a tensor's elements."""
    return norm(tensor) / math.sqrt(tensor.numel())


def _generator(size: int) -> torch.Generator:
    return torch.Generator().manual_seed(size)


def _factors(size: int) -> Tensor:
    """Of a random projection, with a length of 1 so that it keeps the scale. None is near zero."""
    count = max(n for n in range(1, _MOST_FOLDED + 1) if size % n == 0)
    drawn = torch.rand(count, generator=_generator(size)) - 0.5
    factors = drawn + torch.ones(count).copysign(drawn)
    return factors / math.sqrt(float(factors.square().sum()))


def _project(tensor: Tensor, dim: int) -> Tensor:
    factors = _factors(tensor.shape[dim]).tolist()
    parts = tensor.chunk(len(factors), dim)
    total = torch.zeros(parts[0].shape)
    for factor, part in zip(factors, parts, strict=True):
        total.add_(part, alpha=factor)
    return total


def _chosen(size: int, count: int = _SAMPLED) -> Tensor:
    """The last is among them, since ragged tiles end there."""
    drawn = torch.randint(size, (count - 1,), generator=_generator(size))
    return torch.cat([drawn, torch.tensor([size - 1])])


def _sample(tensor: Tensor, dim: int) -> Tensor:
    return tensor.index_select(dim, _chosen(tensor.shape[dim])).double()


class _Product:
    """It is linear in its weight, so projecting or sampling the weight's channels does the same to the results."""

    def __init__(self, shape: shapes.Shape, operands: Sequence[Tensor], upstream: Tensor | None) -> None:
        self.shape, self.function, self.upstream = shape, function_of(shape), upstream
        self.x, self.weight, *self.bias = operands
        self.channels = 2 if isinstance(shape, shapes.Batched) else 1
        self.outputs, self.inputs = (2, 1) if isinstance(shape, shapes.Batched) else (0, 1)

    def references(self) -> Iterator[Reference]:
        if self.upstream is None:
            yield from self._both(0, self.channels, self._output)
            return
        yield from self._both(0, self.channels, partial(self._input_gradient, self.upstream))
        projected = self._weight_gradient(self.x.float(), _project(self.upstream, self.channels))
        scale = rms(projected)
        yield Reference(1, projected, scale, "a random projection", partial(_project, dim=self.outputs))
        sampled = self._weight_gradient(_sample(self.x, self.channels), _sample(self.upstream, self.channels))
        yield Reference(1, sampled, scale, "a sample", lambda found: _sample(_sample(found, self.outputs), self.inputs))
        if self.bias:
            others = [dim for dim in range(self.upstream.dim()) if dim != self.channels]
            terms = self.upstream.numel() / self.upstream.shape[self.channels]
            yield Reference(2, self.upstream.float().sum(others), self.shape.upstream().deviation * math.sqrt(terms))

    def _both(self, result: int, dim: int, compute: Callable[[Reduce, torch.dtype], Tensor]) -> Iterator[Reference]:
        projected = compute(_project, torch.float32)
        scale = rms(projected)
        yield Reference(result, projected, scale, "a random projection", partial(_project, dim=dim))
        if isinstance(self.shape, shapes.Convolution):  # the CPU would unfold a whole float64 image
            yield self._patches(self.shape, scale)
        else:
            yield Reference(result, compute(_sample, torch.float64), scale, "a sample", partial(_sample, dim=dim))

    def _output(self, reduce: Reduce, dtype: torch.dtype) -> Tensor:
        bias = [reduce(bias, 0) for bias in self.bias]
        return self.function(self.x.to(dtype), reduce(self.weight, self.outputs), *bias)

    def _input_gradient(self, upstream: Tensor, reduce: Reduce, dtype: torch.dtype) -> Tensor:
        weight = reduce(self.weight, self.inputs)
        sizes = list(self.x.shape)
        sizes[self.channels] = weight.shape[self.inputs]
        return evaluate(lambda x: self.function(x, weight), [torch.zeros(sizes, dtype=dtype)], upstream.to(dtype))[0]

    def _weight_gradient(self, x: Tensor, upstream: Tensor) -> Tensor:
        sizes = list(self.weight.shape)
        sizes[self.outputs], sizes[self.inputs] = upstream.shape[self.channels], x.shape[self.channels]
        return evaluate(partial(self.function, x), [torch.zeros(sizes, dtype=x.dtype)], upstream)[0]

    def _patches(self, shape: shapes.Convolution, scale: float) -> Reference:
        """Of the output, or of the input's gradient: some channels, at some positions, summed by hand."""
        target = shape.output() if self.upstream is None else tuple(self.x.shape)
        positions = (target[0], *target[2:])
        images, *place = torch.unravel_index(_chosen(math.prod(positions), _PATCHES), positions)
        taps = torch.unravel_index(torch.arange(math.prod(self.weight.shape[2:])), self.weight.shape[2:])
        source = self.x if self.upstream is None else self.upstream
        inside, indices = torch.tensor(True), []
        for at, tap, size in zip(place, taps, source.shape[2:], strict=True):
            if self.upstream is None:
                index = at[:, None] * shape.stride + tap - shape.padding
            else:
                reach = at[:, None] + shape.padding - tap
                index, inside = reach // shape.stride, inside & (reach % shape.stride == 0)
            inside = inside & (index >= 0) & (index < size)
            indices.append(index.clamp(0, size - 1))
        patches = source.movedim(1, -1)[(images[:, None], *indices)].double() * inside[..., None]
        weight = _sample(self.weight if self.upstream is None else self.weight.transpose(0, 1), 0)
        expected = torch.einsum("ptc,oct->po", patches, weight.flatten(2))
        if self.upstream is None:
            expected += _sample(self.bias[0], 0)
        return Reference(
            0, expected, scale, "a sample", lambda found: _sample(found.movedim(1, -1)[(images, *place)], 1)
        )


def _of_one_pass(shape: shapes.Shape, operands: Sequence[Tensor], upstream: Tensor | None) -> Iterator[Reference]:
    """These read each element about once, as a projection would. So all is computed in float32, and some in float64."""
    function = function_of(shape)
    if isinstance(shape, shapes.Embedding):
        ids, table = operands
        if upstream is None:
            yield Reference(0, table[ids].float(), 1.0)
        else:
            yield Reference(0, torch.zeros(table.shape).index_add_(0, ids, upstream.float()), rms(upstream))
        return
    whole = evaluate(function, [x.float() for x in operands], None if upstream is None else upstream.float())
    scales: list[Tensor | float] = [rms(result) for result in whole]
    if shape.op == "softmax":
        # A probability is rounded before the gradient's terms cancel, and float16 holds the least ones coarsely.
        probabilities = function(operands[0].float()).clamp_min_(max(1 / shape.output()[-1], 2**-14))
        scales = [probabilities * (1.0 if upstream is None else shape.upstream().deviation)]
    yield from (Reference(n, result, scale) for n, (result, scale) in enumerate(zip(whole, scales, strict=True)))

    dim = 0 if isinstance(shape, shapes.RowWise) else 1
    together = shape.options().get("group_size", 1)
    chosen = (_chosen(operands[0].shape[dim] // together, 2)[:, None] * together + torch.arange(together)).flatten()

    def take(tensor: Tensor) -> Tensor:
        return tensor.index_select(dim, chosen).double()

    parameters = [(parameter[chosen] if dim else parameter).double() for parameter in operands[1:]]
    sampled = evaluate(function, [take(operands[0]), *parameters], None if upstream is None else take(upstream))
    scale = scales[0]
    yield Reference(0, sampled[0], take(scale) if isinstance(scale, Tensor) else scale, "a sample", take)
