"""The training program that the benchmarks run: `train.py DEVICE MODEL STEPS`. It is copied to a scratch folder."""

import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import psutil
import torch
from torch import nn


class GPT(nn.Module):
    """A six-layer decoder with GPT-2's layout."""

    def __init__(self, width: int = 256, tokens: int = 4096) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
        self.embedding, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.layers = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        logits: torch.Tensor = self.head(self.layers(self.embedding(x), mask, is_causal=True))
        return logits.flatten(0, 1)


def _conv_mixer(width: int = 256) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, width, 8, 8)]
    for _ in range(6):
        layers += [nn.Conv2d(width, width, 3, padding=1, groups=width), nn.GroupNorm(8, width)]
        layers += [nn.Conv2d(width, 2 * width, 1), nn.GELU(), nn.Conv2d(2 * width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def build(name: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """A model, a batch and its labels. `stack-N` has N layers of 2^20 weights."""
    torch.manual_seed(0)
    if name == "resnet18":
        import torchvision

        return torchvision.models.resnet18(num_classes=10), torch.randn(16, 3, 64, 64), torch.randint(10, [16])
    if name == "gpt":
        return GPT(), torch.randint(4096, [4, 128]), torch.randint(4096, [4 * 128])
    if name == "large":
        return _conv_mixer(), torch.randn(4, 3, 64, 64), torch.randint(10, [4])
    if name == "small":
        return nn.Sequential(nn.Linear(16, 16), nn.GELU()), torch.randn(64, 16), torch.randint(16, [64])
    count = int(name.removeprefix("stack-"))
    blocks = (nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.LayerNorm(1024)) for _ in range(count))
    return nn.Sequential(*blocks), torch.randn(8, 1024), torch.randint(1024, [8])


def make_step(name: str, device: torch.device | str) -> Callable[[], None]:
    """One step of AdamW. A stack takes plain SGD, whose lack of state leaves the checks' own memory in view."""
    model, x, y = build(name)
    model.to(device)
    optimizer = (torch.optim.SGD if name.startswith("stack") else torch.optim.AdamW)(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()

    return step


def small(device: torch.device) -> None:
    """An entry point for `predict`."""
    make_step("small", device)()


def large(device: torch.device) -> None:
    """An entry point for `predict`."""
    make_step("large", device)()


def main(device: str, name: str, steps: str, *flags: str) -> None:
    """Trains, and prints a late step's CPU seconds and the growth of memory since a tenth of the steps."""
    if device == "sim":
        from pytest_amdgpu.backends.sim import open_device

        open_device()
    step, times, sizes = make_step(name, device), [], []
    for number in range(int(steps)):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
        if number in (int(steps) // 10, int(steps) - 1):
            sizes.append(psutil.Process().memory_info().rss)
    figures = {"step": statistics.median(times[-10:]), "growth": sizes[-1] / sizes[0]}
    if "--time-an-op" in flags:
        figures["op"] = min(
            timeit.repeat(torch.ones(8).to(device).tanh, timer=time.process_time, number=200, repeat=30)
        )
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
