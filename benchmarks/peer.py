"""The peer of the speed benchmark: OpInfo's float32 samples against the CPU, in PyTorch's own test harness.

It has no isolation and no fallback detection. It runs the ops in PEER_OPS, and prints its count of samples.
Run as a script, it does the same work in a bare loop that compares nothing: the least that one process must do.
"""

import atexit
import contextlib
import os
from collections import Counter
from typing import Any

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import TestCase
from torch.utils._pytree import tree_leaves, tree_map_only

_NAMES = os.environ["PEER_OPS"].split(",")
_OPS = [op for op in op_db if op.full_name in _NAMES]
_compared: Counter[str] = Counter()
atexit.register(lambda: print(f"samples: {_compared.total()}"))


def _differentiable(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def _results(op: Any, sample: Any, device: str, backward: bool) -> Any:
    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, placed, ((sample.input, *sample.args), sample.kwargs))
    results = op(*args, **kwargs)
    if backward:
        inputs, outputs = _differentiable((args, kwargs)), _differentiable(results)
        if not inputs or not outputs:
            return None
        results = torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


class TestOps(TestCase):  # type: ignore[misc]
    def check(self, op: Any, device: str, backward: bool) -> None:
        for sample in op.sample_inputs("cpu", torch.float32, requires_grad=backward):
            self.assertEqual(_results(op, sample, device, backward), _results(op, sample, "cpu", backward))  # noqa: PT009
            _compared[op.name] += 1

    @ops(_OPS, allowed_dtypes=[torch.float32])  # type: ignore[untyped-decorator]
    def test_forward(self, device: str, dtype: torch.dtype, op: Any) -> None:
        self.check(op, device, backward=False)

    @ops([op for op in _OPS if op.supports_autograd], allowed_dtypes=[torch.float32])  # type: ignore[untyped-decorator]
    def test_backward(self, device: str, dtype: torch.dtype, op: Any) -> None:
        self.check(op, device, backward=True)


instantiate_device_type_tests(TestOps, globals(), only_for=["cpu"])


def _bare_loop() -> None:
    for op in (op for op in _OPS if torch.float32 in op.supported_dtypes("cpu")):
        for backward in (False, True)[: 1 + op.supports_autograd]:
            with contextlib.suppress(Exception):
                for sample in op.sample_inputs_func(op, "cpu", torch.float32, backward):
                    for _ in ("the device", "the reference"):
                        _results(op, sample, "cpu", backward)
                    _compared[op.name] += 1


if __name__ == "__main__":
    _bare_loop()
