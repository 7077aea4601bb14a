"""Prints the JSON Schema of matrix.json."""

import argparse
import json

from pytest_amdgpu.results.document import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=1))
    return 0
