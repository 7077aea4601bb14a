"""FP8 casts and products, and products with int8 and int4 weights.

Their operands hold numbers that the narrow format has exactly, and are narrowed on the device. Their sums are exact in
the 14 bits that FP8 hardware may accumulate in.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.samples import FLOATS, Maker, special_entry, uniform_operand

_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_SIZES = ((48, 64, 32), (1, 512, 256), (131, 1040, 144), (2**16 + 1, 16, 16))
"""Rows, inner length and columns: a small product, decoding, ragged tiles, and more rows than a grid holds."""


def entries() -> Iterator[Entry]:
    for name in _FORMATS:
        yield special_entry(f"to.{name}", through_fp8, None, partial(_casts, name), FLOATS[:3])
    yield special_entry("_scaled_mm", scaled_product, fp8_product, partial(_scaled, False), FLOATS[:3])
    if hasattr(torch.nn.functional, "scaled_mm"):
        yield special_entry("nn.functional.scaled_mm", scaled_product, fp8_product, partial(_scaled, True), FLOATS[:3])
    yield special_entry("_int_mm", integer_product, int8_product, _integers, ("int64",))
    yield special_entry("_weight_int8pack_mm", dequantised_product, int8_weight_product, _int8_weights, FLOATS[:3])
    yield special_entry(
        "_weight_int4pack_mm", grouped_dequantised_product, int4_weight_product, _int4_weights, ("bfloat16",)
    )


def through_fp8(x: Tensor, name: str) -> tuple[Tensor, Tensor]:
    narrow = x.to(getattr(torch, name))
    return narrow.view(torch.uint8), narrow.to(x.dtype)


def _casts(name: str, new: Maker) -> Iterator[Case]:
    """Beyond the format's range, some versions saturate and others give NaN."""
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    finite = every[every.isfinite()].sort().values
    for share in (0, 0.5, 0.25, 0.75):  # exact values, ties, and both sides of a tie
        yield new.case(Operand(torch.lerp(finite[:-1], finite[1:], share).to(new.dtype)), name)
    yield new.case(new((1025, 67), -200, 200), name)


def _quarters(new: Maker, shape: tuple[int, ...], seed: int, most: int = 4) -> Operand:
    whole = uniform_operand(shape, -most, most, torch.int64, seed)
    return Operand((whole.value / 4).to(new.dtype), recipe=f"({whole.recipe} / 4).to({new.dtype})")


def scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, **_: object) -> Tensor:
    product = (a.double() @ b.double().T) * scale_a * scale_b
    return (product if bias is None else product + bias).to(a.dtype)


def fp8_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, formats: tuple[str, str], public: bool
) -> Tensor:
    """MI300 has the `fnuz` formats, and every other GPU the OCP ones."""
    target = getattr(torch.cuda.get_device_properties(a.device), "gcnArchName", "") if a.is_cuda else ""
    names = (
        {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz"} if target.startswith("gfx94") else {"e4m3": "e4m3fn", "e5m2": "e5m2"}
    )
    left, right = (x.to(getattr(torch, f"float8_{names[name]}")) for x, name in zip((a, b), formats, strict=True))
    if not public:
        result = torch._scaled_mm(left, right.t(), scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=a.dtype)
        return result[0] if isinstance(result, tuple) else result
    kinds = torch.nn.functional.ScalingType
    kind = kinds.RowWise if scale_a.dim() else kinds.TensorWise
    return torch.nn.functional.scaled_mm(left, right.t(), scale_a, kind, scale_b, kind, bias=bias, output_dtype=a.dtype)


def _scaled(public: bool, new: Maker) -> Iterator[Case]:
    def case(sizes: tuple[int, int, int], formats: tuple[str, str], by_row: bool = False, biased: bool = False) -> Case:
        rows, inner, columns = sizes
        shapes = ((rows, 1), (1, columns)) if by_row else ((), ())
        scales = (uniform_operand(shape, 0.25, 1.5, torch.float32, seed) for seed, shape in enumerate(shapes))
        operands = _quarters(new, (rows, inner), 0), _quarters(new, (columns, inner), 1)
        return new.case(*operands, *scales, new((columns,)) if biased else None, formats=formats, public=public)

    yield from (case(sizes, ("e4m3", "e4m3")) for sizes in _SIZES)
    yield from (case(_SIZES[0], formats) for formats in (("e5m2", "e4m3"), ("e4m3", "e5m2")))
    if new.dtype != torch.float32:  # which takes no bias
        yield case(_SIZES[2], ("e4m3", "e4m3"), biased=True)
    if new.dtype == torch.bfloat16:  # the one result that a scale for each row has everywhere
        yield from (case(sizes, ("e4m3", "e4m3"), by_row=True) for sizes in (_SIZES[0], _SIZES[2]))


def integer_product(a: Tensor, b: Tensor, by_column: bool) -> Tensor:
    return (a.double() @ b.double()).int()


def int8_product(a: Tensor, b: Tensor, by_column: bool) -> Tensor:
    right = b.to(torch.int8)
    return torch._int_mm(a.to(torch.int8), right.t().contiguous().t() if by_column else right)


def _integers(new: Maker) -> Iterator[Case]:
    for rows, inner, columns in ((32, 64, 32), (17, 512, 256), *_SIZES[2:]):
        for by_column in (True, False):
            yield new.case(new((rows, inner), -128, 127), new((inner, columns), -128, 127), by_column)


def dequantised_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (x.double() @ weight.double().T * scales).to(x.dtype)


def int8_weight_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, weight.to(torch.int8), scales)


def _int8_weights(new: Maker) -> Iterator[Case]:
    for rows, inner, columns in ((5, 64, 32), (1, 512, 256), (131, 1056, 144)):
        weight = uniform_operand((columns, inner), -128, 127, torch.int64, 0)
        yield new.case(new((rows, inner), -1, 1), weight, new((columns,), 0.002, 0.02))


def grouped_dequantised_product(x: Tensor, weight: Tensor, scales_and_zeros: Tensor, group: int, tiles: int) -> Tensor:
    scales, zeros = scales_and_zeros.double().repeat_interleave(group, 0).unbind(2)
    return (x.double() @ ((weight.T - 8) * scales + zeros)).to(x.dtype)


def int4_weight_product(x: Tensor, weight: Tensor, scales_and_zeros: Tensor, group: int, tiles: int) -> Tensor:
    """The packed layout is the device's own, so the weights are packed there."""
    if x.is_cpu and hasattr(torch, "_weight_int4pack_mm_for_cpu"):
        packed = torch._convert_weight_to_int4pack_for_cpu(weight.int(), tiles)
        return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros)
    host = weight.cpu()
    pairs = host.int() if torch.__version__ < "2.5" else (host[:, ::2] * 16 + host[:, 1::2]).to(torch.uint8)
    return torch._weight_int4pack_mm(
        x, torch._convert_weight_to_int4pack(pairs.to(x.device), tiles), group, scales_and_zeros
    )


def _int4_weights(new: Maker) -> Iterator[Case]:
    for rows, inner, columns, group, tiles in (
        (5, 128, 64, 32, 2),
        (1, 1024, 256, 128, 8),
        (131, 512, 192, 64, 4),
        (17, 512, 64, 256, 8),
    ):
        weight = uniform_operand((columns, inner), 0, 15, torch.int64, 0)
        # In quarters, so that a kernel's rounding of each weight to bfloat16 changes nothing.
        scales_and_zeros = _quarters(new, (inner // group, columns, 2), 1, most=3)
        yield new.case(new((rows, inner), -1, 1), weight, scales_and_zeros, group, tiles)
