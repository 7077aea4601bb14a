"""The attention and recurrent models."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

Cache = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv: Tensor = self.qkv(self.norm(x))
        return qkv.reshape(x.shape[0], x.shape[1], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.split(x)
        return self.finish(x, functional.scaled_dot_product_attention(query, key, value))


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


class VisionTransformer(nn.Module):
    def __init__(self, width: int, layers: int, side: int, patch: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.positions = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) / 50)
        self.blocks = nn.Sequential(*(Block(width, 4) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(images.shape[0], -1, -1), patches], 1)
        logits: Tensor = self.head(self.blocks(tokens + self.positions)[:, 0])
        return logits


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


class LstmTagger(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.tokens(tokens))[0])
        return logits
