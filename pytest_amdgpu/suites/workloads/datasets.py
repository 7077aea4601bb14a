"""Reads MNIST and CIFAR-10 as they are distributed, for --amd-data."""

import gzip
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

from pytest_amdgpu.base.errors import SetupError

Labelled = tuple[NDArray[numpy.uint8], NDArray[numpy.uint8]]

_MOST_IMAGES = 10_000
_FILES = {"mnist": ("train-images?idx3-ubyte*",), "cifar": ("data_batch_1.bin", "data_batch_1")}
_CIFAR_SHAPE = (3, 32, 32)


def check_folder(folder: Path) -> None:
    """Makes sure that the folder of `--amd-data` holds a data set, and otherwise raises SetupError."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder. Give the one that holds MNIST or CIFAR-10.")
    if not [name for name in _FILES if load(folder, name)]:
        raise SetupError(
            f"{folder} holds neither MNIST (train-images-idx3-ubyte) nor CIFAR-10 (data_batch_1 or data_batch_1.bin). "
            "Unpack one there, or leave the option out to use synthetic data."
        )


def load(folder: Path, name: str) -> Labelled | None:
    """The first training images, as N x C x H x W, and their labels; None if the folder lacks this data set."""
    patterns = [f"{'*/' * depth}{pattern}" for depth in range(3) for pattern in _FILES[name]]
    path = next((path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()), None)
    if path is None:
        return None
    try:
        images, labels = _mnist(path) if name == "mnist" else _cifar(path)
        if not len(images) or len(images) != len(labels) or labels.max() > 9:
            raise ValueError("its images and labels do not agree")
    except (OSError, ValueError, EOFError, KeyError, TypeError, struct.error, zlib.error, pickle.PickleError) as error:
        raise SetupError(f"cannot read {path}: {error}. Download it again.") from None
    return images[:_MOST_IMAGES], labels[:_MOST_IMAGES]


def _mnist(path: Path) -> Labelled:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return _idx(path).reshape(-1, 1, 28, 28), _idx(labels)


def _idx(path: Path) -> NDArray[numpy.uint8]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    return numpy.frombuffer(content, numpy.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _cifar(path: Path) -> Labelled:
    if path.suffix == ".bin":
        records = numpy.frombuffer(path.read_bytes(), numpy.uint8).reshape(-1, 3073)
        return records[:, 1:].reshape(-1, *_CIFAR_SHAPE), records[:, 0]
    with path.open("rb") as file:
        batch = _ArraysOnly(file, encoding="latin1").load()
    return numpy.asarray(batch["data"], numpy.uint8).reshape(-1, *_CIFAR_SHAPE), numpy.array(batch["labels"], "uint8")


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10 comes as pickles, and reading a file must not run anything in it."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"_reconstruct": numpy.empty(0).__reduce__()[0], "ndarray": numpy.ndarray, "dtype": numpy.dtype}
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which CIFAR-10 does not")
        return allowed[name]
