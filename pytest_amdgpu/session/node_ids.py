"""From pytest's ids to cells."""

import dataclasses
import re

import pytest

from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.privacy import numbered
from pytest_amdgpu.results.secrets import Secrecy, looks_random, masked, note_values, process_secrets, secrecy_of
from pytest_amdgpu.results.suites import MODELS

_NODE_ID = re.compile(r"suites/test_(\w+)\.py::\w+\[(\1/.+/\w+/\w+)\]")
UNASKED = "test that asks for no device"
"""The category of a test that is a cell only because it was seen to use the device."""
_XDIST_GROUP = re.compile(r"(::[^@\[]*(?:\[.*\])?)@[^\]]*$")


def plain_id(node_id: str) -> str:
    """Strips the name that `--dist loadgroup` adds from a test's id."""
    return _XDIST_GROUP.sub(r"\1", node_id)


def key_of(node_id: str) -> CellKey:
    """The cell that a test measures. An xdist controller sees nothing of a test but its id."""
    match = _NODE_ID.match(node_id)
    return CellKey.parse(match[2]) if match else CellKey(MODELS, encodable(plain_id(node_id)), "any", "test")


def mask_parameters(metafunc: pytest.Metafunc) -> None:
    """Takes secrets out of a parametrised test's ids, before any report or cell has them."""
    calls = metafunc._calls  # pytest's public hook for ids is not asked about those that are given with `ids=`
    # Not the values that other tests have noted, or an id would depend on what else is collected.
    known, taken = process_secrets(), {f"[{call.id}]" for call in calls}
    for position, call in enumerate(calls):
        named = (value for name, value in call.params.items() if secrecy_of(name) is Secrecy.CERTAIN)
        own = [value for value in named if isinstance(value, str) and looks_random(value)]
        note_values(own)
        if (cleaned := masked(f"[{call.id}]", [*known, *own])) != f"[{call.id}]":
            taken.add(distinct := next(name for name in numbered(cleaned) if name not in taken))
            calls[position] = dataclasses.replace(call, _idlist=[distinct[1:].removesuffix("]")])


def is_curated(node_id: str) -> bool:
    """Whether a test's id belongs to one of the shipped suites, and not to the user's tests."""
    return bool(_NODE_ID.match(node_id))


def runs_alone(key: CellKey) -> bool:
    """Whether a cell can't share the machine: it is timed, or needs all of a GPU's memory, or all the GPUs."""
    fills_the_gpu = key.traits.measures_memory and key.name.endswith(".max_batch")
    return fills_the_gpu or key.traits.runs_alone
