"""A block of a model as a list of assignments, so that any run of its lines is a block too."""

import ast
import re
import textwrap
from dataclasses import dataclass, replace
from typing import Any

INPUTS = {
    **dict.fromkeys(("x", "y"), "torch.randn(batch, tokens, width).to(dtype)"),
    "logits": "(3 * torch.randn(batch, tokens, width)).to(dtype)",
    "weight": "(1 + torch.randn(width) / 4).to(dtype)",
    "bias": "torch.randn(width).to(dtype)",
    **dict.fromkeys(("gate", "up"), "(torch.randn(96, width) / width**0.5).to(dtype)"),
    "down": "(torch.randn(width, 96) / 10).to(dtype)",
    **dict.fromkeys(("q", "k"), "torch.randn(batch, 4, tokens, 64).to(dtype)"),
    "scores": "(2 * torch.randn(batch, 4, tokens, tokens)).to(dtype)",
    "image": "(1 + torch.randn(batch, 32, tokens, 12)).to(dtype)",
    # With 8 bits, times a position of 15, an angle is exact in float32 on every device.
    "frequencies": "(10000 ** -torch.linspace(0, 1, 32)).bfloat16().to(dtype)",
    "positions": "torch.randint(0, 2**15, (batch, tokens))",
    "lengths": "torch.randint(1, tokens + 1, (batch,))",
    "token_ids": "torch.randint(0, width, (batch, tokens))",
    "slot": "torch.randint(0, tokens, (1,))",
    "offsets": "torch.randint(-5000, 5000, (batch, tokens, width))",
    "large": "torch.randint(-(2**62), 2**62, (batch, tokens, width)) >> torch.randint(0, 50, (width,))",
    "divisors": "torch.randint(1, 200, (width,)) * (2 * torch.randint(0, 2, (width,)) - 1)",
    "page_size": "torch.randint(3, 48, ())",
}
"""What a block may use, by name."""
Sizes = tuple[int, int, int]
"""The batch, the tokens and the width."""


def _target(line: str) -> str:
    return line.partition(" = ")[0]


def _read_in(lines: tuple[str, ...]) -> list[str]:
    names = (node for line in lines for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Load)))


@dataclass(frozen=True)
class Program:
    """Each line gives a tensor a new name. What no later line of the block reads is a result."""

    lines: tuple[str, ...]
    before: tuple[str, ...] = ()
    """Lines that were cut off its start. The CPU runs them, to make its inputs."""
    after: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str) -> "Program":
        return cls(tuple(re.findall(r"\S.*", text)))

    def cut(self, start: int, end: int) -> "Program":
        lines = self.lines
        return replace(self, before=self.before + lines[:start], lines=lines[start:end], after=lines[end:] + self.after)

    @property
    def parameters(self) -> list[str]:
        made = {*INPUTS, *map(_target, self.before)}
        return [name for name in _read_in(self.lines) if name in made]

    @property
    def results(self) -> list[str]:
        inner = set(_read_in(self.lines)) - set(_read_in(self.after))
        return [name for name in map(_target, self.lines) if name not in inner]

    def source(self, dtype: str) -> str:
        """Defines `make_inputs(batch, tokens, width)` and `block`, and needs `torch` and `F`."""
        parameters = ", ".join(self.parameters)
        # Those of the whole block, so that a part of it draws the same numbers.
        used = _read_in(self.before + self.lines + self.after)
        drawn = [f"{name} = {INPUTS[name]}" for name in used if name in INPUTS]
        making = [f"dtype = torch.{dtype}", *drawn, *self.before, f"return [{parameters}]"]
        results = ", ".join(f'"{name}": {name}' for name in self.results)
        return "\n\n\n".join(
            f"def {head}:\n" + textwrap.indent("\n".join(body), "    ")
            for head, body in (
                ("make_inputs(batch, tokens, width)", making),
                (f"block({parameters})", [*self.lines, f"return {{{results}}}"]),
            )
        )

    def define(self, dtype: str) -> dict[str, Any]:
        """The functions of `source`. They are new each time, so no earlier compilation is reused."""
        import torch

        namespace = {"__name__": __name__, "torch": torch, "F": torch.nn.functional}
        exec(self.source(dtype), namespace)
        return namespace
