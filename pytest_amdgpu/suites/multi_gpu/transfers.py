"""What one process asks of several GPUs. Each check returns what went wrong, or "".

Scripts hold these functions' source, so they use only torch, the judge and each other.
"""

import torch

from pytest_amdgpu.numerics.compare import Policy, compare


def whole_numbers(shape: tuple[int, ...], dtype: torch.dtype, seed: int, terms: int = 1) -> torch.Tensor:
    """Draws integers as large as they can be while a sum of `terms` of them is exact, in any order."""
    largest = int(1 / torch.finfo(dtype).eps) if dtype.is_floating_point else 2**62
    bound = max(largest // terms, 1)
    return torch.randint(-bound, bound + 1, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def inequality(what: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.0) -> str:
    """Says how a tensor differs from the expected one, or returns ""."""
    difference = compare(found, expected, Policy(element=tolerance, element_slack=tolerance and max(tolerance, 1e-4)))
    return f"{what} {difference.words}" if difference.is_wrong else ""


def compute(gpu: torch.device, dtype: torch.dtype) -> str:
    """Torch's own kernels, the BLAS and the convolution library: a build may lack any of them for one GPU."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(-1, 2, (2, 96, 96), generator=generator).float()  # every result is exact in every dtype
    computations = {
        "a copy to it and back": lambda x, y: x,
        "an elementwise product": lambda x, y: x * y + x,
        "a sum": lambda x, y: x.sum(1),
        "a matrix product": lambda x, y: x @ y,
        "a convolution": lambda x, y: torch.conv2d(x.view(1, 4, 48, 48), y[:3].reshape(8, 4, 3, 3)),
    }
    for what, function in computations.items():
        found = function(x.to(dtype).to(gpu), y.to(dtype).to(gpu))
        expected = function(x, y).to(dtype)
        # gfx11's matrix instructions miss even whole numbers by a last bit. One wrong term would be off by 1.
        tolerance = torch.finfo(dtype).eps if what in ("a matrix product", "a convolution") else 0.0
        if wrong := inequality(what, found, expected, tolerance):
            return wrong
    return ""


def copy(source: torch.device, target: torch.device, dtype: torch.dtype, seed: int) -> str:
    """Runtimes choose between a kernel and a DMA engine by size. The data is new, so stale memory can't pass for it."""
    for rows in (1, 1025, 2**16 + 1, 2**20 + 1):
        data = whole_numbers((rows, 3), dtype, seed + rows)
        sent = data.to(source, copy=True)
        surroundings = torch.ones(rows + 2, 3, dtype=dtype)
        received = surroundings.to(target, copy=True)
        received[1:-1].copy_(sent)
        surroundings[1:-1] = data
        copies = {
            "the source, read back,": (sent, data),
            "a copy": (sent.to(target), data),
            "a non-blocking copy of a result": (sent.neg().to(target, non_blocking=True), -data),
            "a copy of a strided view": (sent[:, ::2].to(target), data[:, ::2]),
            "a copy into a slice": (received, surroundings),
        }
        for what, (found, expected) in copies.items():
            if wrong := inequality(what, found, expected):
                return wrong
    return ""
