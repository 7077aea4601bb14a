"""Small computations that each reach another library of a backend, with answers worked out in plain Python."""

import math
from collections.abc import Callable

import torch
from torch.nn import functional

_Answers = tuple[torch.Tensor, list[float]]

_SIZE = 5
_CELLS = [(row, column) for row in range(_SIZE) for column in range(_SIZE)]
_TOLERANCE = 1e-2  # TF32 and float16 stay within it; a kernel that is missing or misbuilt does not


def _at(row: int, column: int) -> float:
    """Small whole numbers, with no symmetry that would hide a transposition."""
    return float((3 * row + 7 * column + row * column) % 11 - 4)


_VALUES = [_at(row, column) for row, column in _CELLS]
_SQUARE = [sum(_at(row, k) * _at(k, column) for k in range(_SIZE)) for row, column in _CELLS]


def _matrix(device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.tensor(_VALUES, dtype=dtype).reshape(_SIZE, _SIZE).to(device, copy=True)


def _copy(device: torch.device) -> _Answers:
    return _matrix(device), _VALUES


def _elementwise(device: torch.device) -> _Answers:
    x = _matrix(device)
    return x * x + x, [value * value + value for value in _VALUES]


def _reduction(device: torch.device) -> _Answers:
    return _matrix(device).sum(1), [sum(_at(row, column) for column in range(_SIZE)) for row in range(_SIZE)]


def _matmul(device: torch.device, dtype: torch.dtype = torch.float32) -> _Answers:
    return _matrix(device, dtype) @ _matrix(device, dtype), _SQUARE


def _convolution(device: torch.device) -> _Answers:
    window = [(row, column) for row in range(3) for column in range(3)]
    weight = torch.arange(1.0, 10.0).reshape(1, 1, 3, 3).to(device)
    expected = [sum((3 * i + j + 1) * _at(row + i, column + j) for i, j in window) for row, column in window]
    return functional.conv2d(_matrix(device).reshape(1, 1, _SIZE, _SIZE), weight), expected


def _batchnorm(device: torch.device) -> _Answers:
    mean = sum(_VALUES) / len(_VALUES)
    spread = math.sqrt(sum((value - mean) ** 2 for value in _VALUES) / len(_VALUES))
    statistics_and_weights = [torch.tensor([value]).to(device) for value in (0.0, 1.0, 2.0, 3.0)]
    x = _matrix(device).reshape(_SIZE, 1, _SIZE, 1)
    running_mean, running_variance, weight, bias = statistics_and_weights
    actual = functional.batch_norm(x, running_mean, running_variance, weight, bias, training=True)
    return actual, [2 * (value - mean) / spread + 3 for value in _VALUES]


def _backward(device: torch.device) -> _Answers:
    weight = _matrix(device).requires_grad_()
    (_matrix(device) @ weight).sum().backward()
    assert weight.grad is not None
    return weight.grad, [sum(_at(k, row) for k in range(_SIZE)) for row, _ in _CELLS]


_STAGES: dict[str, Callable[[torch.device], _Answers]] = {
    "copy": _copy,
    "elementwise": _elementwise,
    "reduction": _reduction,
    "matmul": _matmul,
    "convolution": _convolution,
    "batchnorm": _batchnorm,
    "backward": _backward,
    "float16": lambda device: _matmul(device, torch.float16),
}


def wrong_answer(stage: str, device: torch.device) -> str:
    """How the stage's result is wrong, or "" if it is right."""
    result, expected = _STAGES[stage](device)
    actual = result.detach().cpu().flatten().tolist()
    if len(actual) != len(expected):
        return f"expected {len(expected)} values, got {len(actual)}"
    pairs = zip(expected, actual, strict=True)
    wrong = [pair for pair in pairs if not math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)]
    if not wrong:
        return ""
    return f"{len(wrong)} of {len(expected)} values are wrong, such as {wrong[0][1]:g} in place of {wrong[0][0]:g}"
