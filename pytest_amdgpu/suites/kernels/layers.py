"""The layers of real models, from layers.json."""

from functools import cache
from pathlib import Path

import msgspec

from pytest_amdgpu.suites.kernels.shapes import AnyShape

DTYPES = ("float32", "float16", "bfloat16")


class Layer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shape: AnyShape
    trained: bool = False
    """Its backward pass is tried at the standard depth too."""
    quick: bool = False
    reported: bool = False
    """Libraries have failed at such sizes, so a slow device spends longer on its forward pass before it shrinks."""


@cache
def layers() -> dict[str, Layer]:
    """By their cells' names: `op.model.layer`."""
    models = msgspec.json.decode(Path(__file__).with_name("layers.json").read_bytes(), type=dict[str, dict[str, Layer]])
    return {f"{row.shape.op}.{model}.{name}": row for model, rows in models.items() for name, row in rows.items()}
