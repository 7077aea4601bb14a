"""Runs the ops suite with its cells multiplied, to see the pytest process grow. One real result stands for them all."""

import sys
from typing import Any
from unittest import mock

import msgspec

from pytest_amdgpu import cli
from pytest_amdgpu.matrix.document import Cell, CellKey
from pytest_amdgpu.ops import suite


def main(times: int) -> int:
    real_cells, real_measure = suite.cells, suite.measure
    sample: list[Cell] = []

    def cells(settings: Any) -> list[CellKey]:
        keys = list(real_cells(settings))
        return [msgspec.structs.replace(key, name=f"{key.name}.{n}") for n in range(times) for key in keys] or keys[:1]

    def measure(key: CellKey, *context: Any) -> Cell:
        sample[:] = sample or [real_measure(CellKey("ops", "add", "float32", "forward"), *context)]
        return msgspec.structs.replace(sample[0], id=key.id, **msgspec.structs.asdict(key))

    with mock.patch.object(suite, "cells", cells), mock.patch.object(suite, "measure", measure):
        return cli.main(["run", "--amd-backend=cpu", "--amd-suite=ops", "--amd-depth=quick", "-q"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
