"""A language model with a key-value cache."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from pytest_amdgpu.suites.workloads.batches import counting_tokens
from pytest_amdgpu.suites.workloads.definitions.transformer_block import Block
from pytest_amdgpu.suites.workloads.workload import Request, Workload

Cache = tuple[Tensor, Tensor]


class CausalBlock(Block):
    def forward(self, x: Tensor, cache: list[Cache] | None = None) -> Tensor:
        """Spells attention out, with a mask, as GPT-2 does. `cache` holds at most one entry, which grows."""
        query, key, value = self.split(x)
        if cache:
            key, value = (torch.cat(pair, 2) for pair in zip(cache.pop(), (key, value), strict=True))
        if cache is not None:
            cache.append((key, value))
        new, seen = query.shape[2], key.shape[2]
        visible = torch.ones(new, seen, device=x.device).tril(seen - new).bool()
        scores = query @ key.transpose(2, 3) / math.sqrt(self.qkv.in_features // self.heads)
        return self.finish(x, scores.masked_fill(~visible, -math.inf).softmax(-1) @ value)


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, longest: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(longest, width)
        self.blocks = nn.ModuleList(CausalBlock(width, 4) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor, caches: list[list[Cache]] | None = None, start: int = 0) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(start, start + tokens.shape[1], device=tokens.device))
        for number, block in enumerate(self.blocks):
            x = block(x, caches[number] if caches else None)
        logits: Tensor = self.head(x)
        return logits

    def decode(self, tokens: Tensor, steps: int = 3) -> Tensor:
        """Reads a prompt, then the last tokens one by one. They are given, so that all devices see the same."""
        caches: list[list[Cache]] = [[] for _ in self.blocks]
        prompt = tokens.shape[1] - steps
        logits = [self(tokens[:, :prompt], caches)]
        logits += [self(tokens[:, at : at + 1], caches, at) for at in range(prompt, prompt + steps)]
        return torch.cat(logits, 1)


def _decode(model: nn.Module, tokens: Tensor) -> Tensor:
    assert isinstance(model, Gpt)
    return model.decode(tokens)


def define(request: Request) -> Workload:
    """Returns the workload that trains the model on token sequences, and decodes with it."""
    vocabulary, length = request.size(4096, 64), request.size(128, 12)
    model = partial(Gpt, vocabulary, request.size(256, 32), request.size(4, 1), length)
    return Workload(model, partial(counting_tokens, vocabulary, length), 8, request.adamw(), infer=_decode)
