"""Models and optimizers that neither the profile's measurement nor its development has used."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision import models

Subject = Callable[[torch.device], object]


def train(make: Callable[[], nn.Module], *shapes: tuple[int, ...], optimizer: Any = torch.optim.SGD) -> Subject:
    """Two training steps, since optimizers do more in the second, and then inference."""

    def run(device: torch.device) -> None:
        model, inputs = make().to(device), [torch.rand(shape).to(device) for shape in shapes]
        stepper = optimizer(model.parameters(), lr=0.01)
        for _ in range(2):
            stepper.zero_grad()
            output = model(*inputs)
            output = output["out"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
            nn.functional.mse_loss(output, torch.ones_like(output)).backward()
            stepper.step()
        with torch.no_grad():
            model.eval()(*inputs)

    return run


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


IMAGES = (2, 3, 64, 64)
SUBJECTS: dict[str, Subject] = {
    "vgg11": train(partial(models.vgg11, num_classes=4), IMAGES),
    "mobilenet_v2": train(models.mobilenet_v2, IMAGES),
    "swin": train(partial(models.SwinTransformer, [4, 4], 32, [2, 2], [2, 2], [4, 4]), IMAGES),
    "convnext": train(models.convnext_tiny, IMAGES),
    "transformer": train(partial(nn.Transformer, 16, 2, 1, 1, 32), (5, 2, 16), (4, 2, 16)),
    "gru": train(partial(nn.GRU, 4, 4), (3, 2, 4)),
    **{
        name: train(_mlp, (4, 8), optimizer=getattr(torch.optim, name))
        for name in ("AdamW", "Adagrad", "NAdam", "Rprop")
    },
}
