"""Mixed dtypes, Python scalars, casts, and integers beyond 32 bits."""

from dataclasses import replace

import torch

from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.families.seeds import Cases, Seeds

_PROMOTES = traits.named(r"cat|stack|[hvd]stack|column_stack|block_diag|outer|kron|isin|_foreach_(add|mul|copy_)")
"""Beside the elementwise ops, those whose documentation promises type promotion."""
_OUT_OF_DOMAIN = traits.named(r"bitwise_\w+_shift|pow|__rpow__|float_power|ldexp|lcm|special\.zeta|igammac?")
"""A large second operand overflows, or takes very long."""
_SCALARS = (2.5, -3, True)
_BEYOND_32_BITS = 2**32 + 2**31


def cases(seeds: Seeds) -> Cases:
    """Yields an op's samples with operands of other dtypes, with scalars, and with large integers."""
    if traits.needs_structured_input(seeds.name):
        return
    if seeds.category == "elementwise" or _PROMOTES(seeds.name):
        for seed in seeds.take(1, lambda case: len(seeds.data_operands(case)) > 1):
            yield from _mixed(seeds, seed)
            if seeds.category == "elementwise":
                yield from _with_scalars(seeds, seed)
    for seed in seeds.take(1):
        yield from _casts(seeds, seed)
    if seeds.dtype == torch.int64 and not traits.counts_with_its_values(seeds.name):
        yield from _large_integers(seeds)


def _as(operand: Operand, dtype: torch.dtype) -> Operand:
    value = operand.value
    if dtype == torch.bool:
        return operand.holding(torch.arange(value.numel()).reshape(value.shape) % 3 != 1)
    if dtype.is_floating_point:
        return operand.holding(value.to(dtype) if value.is_floating_point() else value.to(dtype) + 0.5)
    return operand.holding((value.double().abs() if dtype == torch.uint8 else value.double()).clamp(-99, 99).to(dtype))


def _mixed(seeds: Seeds, seed: Case) -> Cases:
    first, *_, last = seeds.data_operands(seed)
    for partner in seeds.partners:
        if partner == seeds.dtype or (partner in (torch.int32, torch.uint8) and seeds.backward):
            continue
        mixed = seed.swap({last: _as(last, partner)})
        yield "mixed dtypes", mixed
        if partner in (torch.bool, torch.int64, torch.float32):
            yield "mixed dtypes", seed.swap({first: _as(first, partner)})
            if seeds.entry.inplace and not seeds.backward:
                yield "mixed dtypes in-place", replace(mixed, form="inplace")


def _with_scalars(seeds: Seeds, seed: Case) -> Cases:
    first, *_, last = seeds.data_operands(seed)
    for scalar in _SCALARS:
        if scalar > 0 or not _OUT_OF_DOMAIN(seeds.name) or seeds.dtype.is_floating_point:
            yield "Python scalar", seed.swap({last: scalar})
    yield "Python scalar", seed.swap({first: 2.5 if seeds.dtype.is_floating_point else 3})
    single = last.holding(last.value.reshape(-1)[0].clone())
    if torch.float64 in seeds.partners and seeds.dtype.is_floating_point:  # a 0-d tensor must not widen the result
        yield "0-d operand of a wider dtype", seed.swap({last: single.holding(single.value.double())})


def _casts(seeds: Seeds, seed: Case) -> Cases:
    if seeds.name == "to":
        operand = seed.operands[0]
        for target in seeds.partners:
            source = (
                operand.holding(operand.value.abs()) if target == torch.uint8 and seeds.dtype != torch.bool else operand
            )
            yield "cast", replace(seed, args=(source, target), kwargs={})
    elif (parameter := seeds.entry.signatures.parameters(seed).get("dtype")) and seed.operands:
        for target in (torch.float32, torch.float64):
            if target != seeds.dtype and target in seeds.partners:
                yield "dtype argument", parameter.set_in(seed, target)


def _large_integers(seeds: Seeds) -> Cases:
    shifts_right = seeds.name == "bitwise_right_shift"
    if traits.multiplies_along(seeds.name) or (_OUT_OF_DOMAIN(seeds.name) and not shifts_right):
        return
    for seed in seeds.take(2, seeds.data_operands):
        results = seeds.results(seed) or []
        if any(isinstance(result, torch.Tensor) and result.is_floating_point() for result in results):
            continue  # those ops convert first, and then it is a float's test
        operands = seeds.data_operands(seed)
        # The high word varies too, so a kernel that compares or copies only the low word shows.
        large = {
            x: x.holding(x.value + _BEYOND_32_BITS * (x.value.flip(-1) % 3 - 1 if x.value.dim() else 1))
            for x in operands
        }
        yield "beyond 32 bits", seed.swap({operands[0]: large[operands[0]]})
        multiplies = seeds.category in ("matmul", "convolution") or "mul" in seeds.name
        if len(operands) > 1 and not multiplies and not shifts_right:
            yield "beyond 32 bits", seed.swap(large)
