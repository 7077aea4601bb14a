"""One kernel call, as a planted fault sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pytest_amdgpu.backends.sim.kernels import Run
from pytest_amdgpu.base.torch_private import OpOverload, tree_map_only


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Lists the tensors in a value and in any nested lists or tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@dataclass
class Call:
    """An op with its arguments and its correct kernel, which a planted fault can inspect and alter."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]
    kernel: Run

    @property
    def named(self) -> dict[str, Any]:
        """The arguments that were given. The dispatcher leaves out trailing defaults."""
        names = [argument.name for argument in self.op._schema.arguments]
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @property
    def written(self) -> list[torch.Tensor]:
        arguments = self.op._schema.arguments
        return tensors_in([self.named.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in(self.args)

    def run(self) -> Any:
        return self.kernel(self.args, self.kwargs)

    def run_on(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Runs with the tensors that are only read replaced."""
        written = {id(tensor) for tensor in self.written}
        args = tree_map_only(torch.Tensor, lambda t: t if id(t) in written else change(t), self.args)
        return self.kernel(args, self.kwargs)

    def run_then(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Runs, then changes the values of the results."""
        result = self.run()
        for tensor in tensors_in(result) or self.written:
            if tensor.numel() and not tensor._is_zerotensor():
                tensor.copy_(change(tensor.clone()))
        return result
