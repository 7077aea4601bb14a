"""Prints the JSON Schema of matrix.json."""

import argparse
import json

from pytest_amdgpu.results.document import json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares nothing, since `pytest-amdgpu schema` takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    """Prints the schema to standard output."""
    print(json.dumps(json_schema(), indent=1))
    return 0
