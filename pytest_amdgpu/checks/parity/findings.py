"""What the check of each op finds: the ops that are wrong, that raise, or that could not be checked."""

from collections import Counter
from dataclasses import dataclass

import torch

from pytest_amdgpu.checks.blame.matcher import KnownIssue
from pytest_amdgpu.numerics.compare import Difference

INDICES = "the indices"


@dataclass(frozen=True)
class WrongOp:
    """An op of a model whose result differs from the reference, with where it ran and by how much."""

    op: str
    module: str
    phase: str
    dtype: torch.dtype
    difference: Difference
    part: str = ""
    """Which result or written argument, unless it is the first result."""
    known_fault: KnownIssue | None = None
    line: str = ""

    @property
    def error(self) -> float:
        """Its relative size, as a number that JSON can hold."""
        return min(self.difference.error, 1e300)

    @property
    def is_in_indices(self) -> bool:
        """Whether only a pooling's indices are wrong, which the program may never read."""
        return self.part == INDICES

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        part = f", in {self.part}" if self.part else ""
        line = f", at {self.line}" if self.line else ""
        how = self.difference.words
        if self.difference.kind == "changes_input":
            how, part = f"changes its input `{self.part}`, which {how}", ""
        elif self.difference.kind == "wrong_dtype":
            how = f"gives a result that {how}"
        return f"{self.op}{where} {how} ({self.phase}, {str(self.dtype).removeprefix('torch.')}){part}{line}"


@dataclass(frozen=True)
class RaisingOp:
    """An op of a model that raised on the device, with where it ran."""

    op: str
    module: str
    phase: str
    error: Exception

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module else ""
        first_line = str(self.error).strip().partition("\n")[0]
        return f"{self.op}{where} raises {type(self.error).__name__} ({self.phase}): {first_line:.120}"


@dataclass(frozen=True)
class OpFindings:
    """What checking each op of one run has found, and which ops could not be checked."""

    wrong_ops: tuple[WrongOp, ...]
    checked: int
    unchecked: Counter[tuple[str, str]]
    stopped_by: Exception | None = None
    """What ended the run early. Under a dispatch mode it says nothing about the device."""
    raising_ops: tuple[RaisingOp, ...] = ()
    """Those that raised on the device, and that the CPU ran in its place. The same caution applies."""
    races: tuple[str, ...] = ()
    """The ops that had several right answers. After one, a model's outputs may differ from the CPU's."""
