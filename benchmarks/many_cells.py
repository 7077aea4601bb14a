"""Runs the ops suite with its cells multiplied, to see the pytest process grow. One real result stands for them all."""

import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import msgspec

from pytest_amdgpu import cli
from pytest_amdgpu.results.document import Cell, CellKey
from pytest_amdgpu.suites import test_ops
from pytest_amdgpu.suites.ops import suite
from pytest_amdgpu.suites.protocol import Choices, Recipe


def main(times: int) -> int:
    real_recipes = test_ops.recipes
    sample: list[Cell] = []

    def recipes(choices: Choices) -> list[Recipe]:
        real = list(real_recipes(choices))
        return [replace(recipe, name=f"{recipe.name}.{n}") for n in range(times) for recipe in real] or real[:1]

    def measure(key: CellKey, *context: Any) -> Cell:
        sample[:] = sample or [suite.measure(CellKey("ops", "add", "float32", "forward"), *context)]
        return msgspec.structs.replace(sample[0], id=key.id, **msgspec.structs.asdict(key))

    with mock.patch.object(test_ops, "recipes", recipes), mock.patch.object(test_ops, "measure", measure):
        return cli.main(["run", "--amd-backend=cpu", "--amd-suite=ops", "--amd-depth=quick", "-n0", "-q"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
