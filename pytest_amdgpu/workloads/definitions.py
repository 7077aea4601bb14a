"""Each workload: its model, its data, its loss and its optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_amdgpu.workloads import datasets, sequence, vision

Batch = tuple[Tensor, Tensor]
Data = Callable[[int, int, torch.Generator], Batch]
"""Makes a batch of a given size. The second argument, from 0 to 3, shortens the other axes that may vary."""


class Unavailable(Exception):
    """A workload needs a package that is not there."""


def _classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    data: Data
    batch_size: int
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = _classification_loss
    infer: Callable[[nn.Module, Tensor], Tensor] = lambda model, inputs: model(inputs)
    notes: list[str] = field(default_factory=list)

    def model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.make_model()

    def batch(self, number: int = 0, *, size: int | None = None, shrink: int = 0) -> Batch:
        return self.data(max((size or self.batch_size) - shrink, 1), shrink, torch.Generator().manual_seed(number))


def _images(channels: int, side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    """Each class is a fixed pattern under noise, so a model that works can learn it in a few steps."""
    patterns = torch.randn(10, channels, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (size,), generator=generator)
    noise = torch.randn(size, channels, side, side, generator=generator)
    return functional.interpolate(patterns, size=side)[labels] + noise / 2, labels


def _real_images(real: datasets.Labelled, size: int, shrink: int, generator: torch.Generator) -> Batch:
    chosen = torch.randint(len(real[0]), (size,), generator=generator).numpy()
    return torch.tensor(real[0][chosen]) / 127.5 - 1, torch.tensor(real[1][chosen]).long()


def _tokens(vocabulary: int, length: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    """Counting, from a random start: the next token follows from this one."""
    counted = (torch.randint(vocabulary, (size, 1), generator=generator) + torch.arange(length - shrink + 1)) % 64
    return counted[:, :-1].contiguous(), counted[:, 1:].contiguous()


def _noisy_latents(side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    noise = torch.randn(size, 4, side - 2 * shrink, side, generator=generator)
    return noise + torch.randn(size, 4, 1, 1, generator=generator) / 4, noise


def _features(side: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    features = torch.randn(size, 8, side - 2 * shrink, side, generator=generator)
    targets = torch.cat([(features[:, :4] > 1).float(), features[:, 4:].abs() + 0.5], 1)
    return features, targets.permute(0, 2, 3, 1).contiguous()


def _rows(width: int, size: int, shrink: int, generator: torch.Generator) -> Batch:
    return torch.randn(size, width, generator=generator), torch.zeros(size)


def _detection_loss(output: Tensor, targets: Tensor) -> Tensor:
    classes = functional.binary_cross_entropy_with_logits(output[..., :4], targets[..., :4])
    return classes + functional.smooth_l1_loss(output[..., 4:], targets[..., 4:])


def _best_detections(model: nn.Module, features: Tensor) -> Tensor:
    output = model(features)
    scores = output[..., :4].sigmoid().flatten(1).topk(16)[0]
    return torch.cat([scores, output[..., 4:].flatten(1)], 1)


def _resnet(depth: int, classes: int, small: bool) -> Callable[[], nn.Module]:
    try:
        import torchvision  # noqa: F401
    except Exception as error:  # a torchvision for another torch raises RuntimeError
        raise Unavailable(f"It needs torchvision, which does not load ({error}).") from error
    return partial(vision.resnet, depth, classes, small)


def workload(name: str, small: bool, data_folder: str | None = None) -> Workload:
    def size(usual: int, shrunk: int) -> int:
        return shrunk if small else usual

    notes = ["Quick depth: the model and its inputs are shrunk, so the figures are not comparable."] * small

    def images(dataset: str, channels: int, side: int) -> Data:
        real = datasets.load(Path(data_folder), dataset) if data_folder else None
        if data_folder:
            notes.append(f"Real {dataset} data." if real else f"Synthetic data, since --amd-data holds no {dataset}.")
        return partial(_real_images, real) if real else partial(_images, channels, side)

    make = partial(Workload, notes=notes)
    sgd, adam = partial(torch.optim.SGD, lr=0.05, momentum=0.9), partial(torch.optim.Adam, lr=1e-3)
    gentle = partial(sgd, lr=0.05 if small else 0.005)  # at full size the usual rate diverges
    adamw = partial(torch.optim.AdamW, lr=3e-3 if small else 5e-4)
    match name:
        case "matmul":
            side = size(1000, 128)
            return make(partial(nn.Linear, side, side, bias=False), partial(_rows, side), side)
        case "mnist":
            return make(vision.mnist_classifier, images("mnist", 1, 28), size(64, 16), sgd)
        case "cifar_cnn":
            return make(partial(vision.cifar_cnn, size(32, 4)), images("cifar", 3, 32), size(64, 8), adam)
        case "resnet18" | "resnet50":
            return make(_resnet(int(name[6:]), 1000, small), partial(_images, 3, size(224, 32)), size(16, 4))
        case "resnet101":
            return make(_resnet(101, 10, small), images("cifar", 3, 32), size(64, 8), gentle)
        case "vit":
            side = size(224, 16)
            model = partial(sequence.VisionTransformer, size(192, 16), size(6, 1), side, size(16, 4))
            return make(model, partial(_images, 3, side), size(16, 8), adamw)
        case "gpt":
            vocabulary, length = size(4096, 64), size(128, 12)
            gpt = partial(sequence.Gpt, vocabulary, size(256, 32), size(4, 1), length)
            return make(gpt, partial(_tokens, vocabulary, length), 8, adamw, infer=_decode)
        case "lstm":
            tagger = partial(sequence.LstmTagger, size(1024, 64), size(256, 16))
            return make(tagger, partial(_tokens, 64, size(64, 6)), size(32, 8), partial(adam, lr=0.01))
        case "unet":
            unet = partial(vision.UNetBlock, size(128, 8))
            return make(unet, partial(_noisy_latents, size(32, 10)), 4, adamw, functional.mse_loss)
        case "detection":
            head = partial(vision.DetectionHead, size(128, 8))
            return make(head, partial(_features, size(40, 10)), 4, gentle, _detection_loss, _best_detections)
    raise KeyError(name)


def _decode(model: nn.Module, tokens: Tensor) -> Tensor:
    assert isinstance(model, sequence.Gpt)
    return model.decode(tokens)
