"""torchvision's ResNets: the deepest is trained on small images, and the others classify large ones."""

from functools import partial

from torch import nn

from pytest_amdgpu.suites.workloads.batches import patterned_images
from pytest_amdgpu.suites.workloads.workload import Request, Unavailable, Workload


def resnet(depth: int, classes: int, small: bool) -> nn.Module:
    """Builds torchvision's ResNet. The small one has the same kinds of block, but two of them, and narrow."""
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


def define(request: Request) -> Workload:
    """Returns the workload for the requested depth. Raises Unavailable if torchvision does not load."""
    try:
        import torchvision  # noqa: F401
    except Exception as error:  # a torchvision for another torch raises RuntimeError
        raise Unavailable(f"It needs torchvision, which does not load ({error}).") from error
    depth = int(request.name.removeprefix("resnet"))
    if depth == 101:
        model = partial(resnet, depth, 10, request.small)
        return Workload(model, request.images("cifar", 3, 32), request.size(64, 8), request.gentle_sgd())
    images = partial(patterned_images, 3, request.size(224, 32))
    return Workload(partial(resnet, depth, 1000, request.small), images, request.size(16, 4))
