"""The image models. None has dropout, so that a device and its CPU twin compute the same thing."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def mnist_classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cifar_cnn(width: int) -> nn.Module:
    def stage(channels_in: int, channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels_in, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(3, width), *stage(width, 2 * width), nn.Flatten(), nn.Linear(2 * width * 64, 10))


def resnet(depth: int, classes: int, small: bool) -> nn.Module:
    """torchvision's ResNet. The small one has the same kinds of block, but two of them, and narrow."""
    from torchvision.models import resnet as torchvision_resnet

    block = torchvision_resnet.BasicBlock if depth == 18 else torchvision_resnet.Bottleneck
    model: nn.Module
    if small:
        width = 8 * block.expansion
        shortcut = nn.Sequential(nn.Conv2d(width, 2 * width, 1, 2, bias=False), nn.BatchNorm2d(2 * width))
        stem = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, classes)
        model = nn.Sequential(*stem, block(width, 8), block(width, 16, 2, shortcut), *head)
    else:
        model = getattr(torchvision_resnet, f"resnet{depth}")(num_classes=classes)
    # Untrained, each block doubles the variance. That overflows float16 and makes gradients chaotic on any device.
    for module in model.modules():
        if isinstance(module, block):
            nn.init.constant_(module.bn2.weight if depth == 18 else module.bn3.weight, 0.1)
    return model


class UNetBlock(nn.Module):
    """One level of a diffusion UNet: time embedding, GroupNorm, attention, upsampling and a skip connection."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -3, width // 2))
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.enter = nn.Conv2d(4, width, 3, padding=1)
        self.down = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, 2, 1))
        self.norm = nn.GroupNorm(4, width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.leave = nn.Sequential(nn.GroupNorm(4, 2 * width), nn.SiLU(), nn.Conv2d(2 * width, 4, 3, padding=1))

    def forward(self, latents: Tensor) -> Tensor:
        angles = latents.mean((1, 2, 3))[:, None] * self.frequencies
        skip = self.enter(latents) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[:, :, None, None]
        low = self.down(skip)
        query, key, value = self.qkv(self.norm(low)).flatten(2).transpose(1, 2).unsqueeze(1).chunk(3, -1)
        attended = functional.scaled_dot_product_attention(query, key, value)
        low = low + attended.squeeze(1).transpose(1, 2).reshape(low.shape)
        output: Tensor = self.leave(torch.cat([functional.interpolate(low, scale_factor=2.0), skip], 1))
        return output


class DetectionHead(nn.Module):
    """Class logits and box sizes at each position of a two-level feature pyramid."""

    CLASSES = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lateral = nn.Conv2d(8, width, 1)
        self.tower = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.LeakyReLU(0.1))
        self.classes = nn.Conv2d(width, self.CLASSES, 3, padding=1)
        self.boxes = nn.Conv2d(width, 4, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.lateral(features)
        coarse = functional.interpolate(functional.max_pool2d(fine, 2), size=fine.shape[2:], mode="bilinear")
        shared = self.tower(fine + coarse)
        return torch.cat([self.classes(shared), self.boxes(shared).clamp(max=4).exp()], 1).permute(0, 2, 3, 1)
