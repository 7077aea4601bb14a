"""The workloads, for the pytest process too, which imports no torch."""

from typing import NamedTuple


class Row(NamedTuple):
    module: str
    """In `definitions/`, with a function `define(request)`."""
    is_trained: bool = True


WORKLOADS = {
    "matmul": Row("matmul", is_trained=False),
    "resnet18": Row("resnet", is_trained=False),
    "resnet50": Row("resnet", is_trained=False),
    "mnist": Row("mnist"),
    "cifar_cnn": Row("cifar_cnn"),
    "resnet101": Row("resnet"),
    "vit": Row("vit"),
    "gpt": Row("gpt"),
    "lstm": Row("lstm"),
    "unet": Row("unet"),
    "detection": Row("detection"),
}
