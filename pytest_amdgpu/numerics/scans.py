"""What a scan loses by keeping its running value in the tensor's own dtype, as PyTorch's GPU kernels do by design."""

from collections.abc import Callable

import numpy
import torch

Combine = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_STEPS: dict[str, tuple[Combine, numpy.ufunc]] = {
    "cumsum": (torch.add, numpy.add),
    "cumprod": (torch.mul, numpy.multiply),
    "logcumsumexp": (torch.logaddexp, numpy.logaddexp),
}


def is_scan(name: str) -> bool:
    return name in _STEPS


def scan_error(name: str, values: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    """For each element, the most that a serial or a tree scan in `dtype` has been off up to there.

    The scans are really run, since their error is biased: a large total stops taking in small terms.
    """
    if values.dim() == 0 or values.numel() == 0:
        return torch.zeros(values.shape, dtype=torch.float64)
    rows = values.movedim(dim, 0).to(dtype).contiguous()
    exact: torch.Tensor = getattr(torch, name)(rows.double(), 0)
    # A product's error is a share of it, while a sum keeps its error when it passes through zero.
    unit = exact.abs() if name == "cumprod" else torch.ones(())
    errors = [(scan(name, rows) - exact).abs() / unit for scan in (serial_scan, _tree)]
    worst = torch.maximum(*(error.nan_to_num(0, torch.inf).where(exact.isfinite(), 0) for error in errors))
    return (worst.cummax(0)[0] * unit).nan_to_num(0, torch.inf).movedim(0, dim)


def serial_scan(name: str, rows: torch.Tensor) -> torch.Tensor:
    """Along the first dimension, rounding the total after each term."""
    combine, in_numpy = _STEPS[name]
    if rows.dtype != torch.bfloat16:  # which numpy lacks
        with numpy.errstate(all="ignore"):
            return torch.from_numpy(in_numpy.accumulate(rows.numpy(), axis=0))
    totals = [rows[0]]
    for row in rows[1:].unbind():
        totals.append(combine(totals[-1], row))
    return torch.stack(totals)


def _tree(name: str, rows: torch.Tensor) -> torch.Tensor:
    totals, reach = rows.clone(), 1
    while reach < len(totals):
        totals[reach:] = _STEPS[name][0](totals[:-reach], totals[reach:])
        reach *= 2
    return totals
