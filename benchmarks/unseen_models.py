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


def _generator() -> nn.Module:
    layers = nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.ReflectionPad2d(1), nn.Conv2d(4, 12, 3), nn.PixelShuffle(2), nn.Tanh())


def _audio() -> nn.Module:
    front = (
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 8, 5, dilation=2)),
        nn.GLU(1),
        nn.BatchNorm1d(4),
        nn.ELU(),
    )
    return nn.Sequential(*front, nn.AdaptiveMaxPool1d(2), nn.Flatten(), nn.BatchNorm1d(8), nn.PReLU(), nn.Linear(8, 2))


IMAGES = (2, 3, 64, 64)
_OPTIMIZERS = ("RAdam", "Adamax", "ASGD", "Adadelta", "RMSprop")
SUBJECTS: dict[str, Subject] = {
    "alexnet": train(partial(models.alexnet, num_classes=4), IMAGES),
    "squeezenet": train(models.squeezenet1_1, IMAGES),
    "mobilenet_v3": train(models.mobilenet_v3_small, IMAGES),
    "efficientnet": train(models.efficientnet_b0, IMAGES),
    "densenet": train(partial(models.DenseNet, 8, (2, 2, 2, 2)), IMAGES),
    "shufflenet": train(models.shufflenet_v2_x0_5, IMAGES),
    "regnet": train(models.regnet_y_400mf, IMAGES),
    "googlenet": train(partial(models.googlenet, init_weights=False), IMAGES),
    "torchvision_vit": train(partial(models.VisionTransformer, 64, 16, 2, 2, 32, 64), IMAGES),
    "lraspp": train(partial(models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None), IMAGES),
    "video_resnet": train(models.video.r3d_18, (2, 3, 4, 32, 32)),
    "elman_rnn": train(partial(nn.RNN, 4, 4, 2, bidirectional=True), (3, 2, 4)),
    "lstm_cell": train(partial(nn.LSTMCell, 4, 4), (2, 4)),
    "image_generator": train(_generator, (2, 8, 4, 4)),
    "audio_classifier": train(_audio, (2, 2, 32)),
    **{name: train(_mlp, (4, 8), optimizer=getattr(torch.optim, name)) for name in _OPTIMIZERS},
}
