"""What a known issue's signature works with: a probe of the device, and the results of the call that went wrong."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_amdgpu.results.known_issues import KnownIssue

Arguments = Mapping[str, Any]
"""A call's arguments by name. The tensor that the op works on is always `input`."""
CPU = torch.device("cpu")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Probe:
    """What a signature's tiny program runs on, and judges its results with."""

    issue: KnownIssue
    op: str
    """The catalogue's name for the op to try, since an issue's ops may be fixed one by one."""
    dtype: torch.dtype
    device: torch.device

    @property
    def reference(self) -> "Probe":
        return Probe(self.issue, self.op, self.dtype, CPU)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=CPU).to(self.dtype).to(self.device, copy=True)

    def data(self, *shape: int) -> Tensor:
        """Uneven sixteenths between -1 and 1, which every float holds exactly."""
        return self.tensor((torch.arange(math.prod(shape), device=CPU) * 7 % 31 - 15).reshape(shape) / 16)

    def is_close(self, actual: Tensor, expected: Any, steps: int = 1) -> bool:
        actual, expected = (torch.as_tensor(x, device=CPU).detach().double() for x in (actual.cpu(), expected))
        allowed = steps * _TOLERANCES.get(self.dtype, 0) * expected.abs().max()
        return actual.shape == expected.shape and bool(((actual - expected).abs() <= allowed).all())

    def is_right(self, program: Callable[["Probe"], Tensor], steps: int = 1) -> bool:
        """`steps` is for a program that rounds several times."""
        return self.is_close(program(self), program(self.reference), steps)

    def refuses(self, program: Callable[["Probe"], Tensor]) -> bool:
        try:
            program(self).cpu()
        except Exception as error:
            if re.search(self.issue.refusal, str(error)):
                return True
            raise
        return False


class Evidence(ABC):
    """The results of a call on the CPU and on the device. A repair edits the device's."""

    op: str
    arguments: Arguments
    """On the CPU, as they were before the call. The methods take the tensors among these."""
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]
    """By name. The only result of a forward call is `output`."""

    @abstractmethod
    def afterwards(self, argument: Tensor) -> str:
        """The name of the value that the call wrote into an argument."""

    @abstractmethod
    def gradient(self, argument: Tensor) -> str:
        """The name of an argument's gradient."""

    @abstractmethod
    def memory(self, argument: Tensor) -> tuple[Tensor, Tensor]:
        """Flat copies of the whole storage under an argument that is written to, before and after the device's call."""

    @abstractmethod
    def gradient_with(self, replacements: Mapping[str, Tensor], of: str) -> Tensor:
        """The CPU's gradient of one argument, when the named arguments have other values."""

    @abstractmethod
    def excuse_writes_around(self, argument: Tensor) -> None:
        """Takes back what the device wrote beside an argument's own elements."""

    @abstractmethod
    def excuse_writes_into(self, argument: Tensor) -> None:
        """Takes back what the device wrote into an argument that it should only have read."""

    @abstractmethod
    def excuse_shape(self, name: str) -> None:
        """Gives a result the expected shape."""

    def excuse(self, name: str, where: Tensor) -> None:
        self.actual[name] = torch.where(where, self.expected[name], self.actual[name])

    def excuse_everywhere(self, where: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`where` takes the actual and the expected values of a result."""
        for name, expected in self.expected.items():
            self.excuse(name, where(self.actual[name], expected))
