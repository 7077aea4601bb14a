"""From pytest's ids to cells."""

import re

from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.matrix.document import CellKey

_NODE_ID = re.compile(r"suites/test_(\w+)\.py::\w+\[(\1/.+/\w+/\w+)\]")
MODELS = "models"
UNASKED = "test that asks for no device"
"""The category of a test that is a cell only because it was seen to use the device."""
_XDIST_GROUP = re.compile(r"(::[^@\[]*(?:\[.*\])?)@[^\]]*$")


def plain_id(node_id: str) -> str:
    """Without the name that `--dist loadgroup` adds."""
    return _XDIST_GROUP.sub(r"\1", node_id)


def key_of(node_id: str) -> CellKey:
    """The cell that a test measures. An xdist controller sees nothing of a test but its id."""
    match = _NODE_ID.match(node_id)
    return CellKey.parse(match[2]) if match else CellKey(MODELS, encodable(plain_id(node_id)), "any", "test")


def is_curated(node_id: str) -> bool:
    return bool(_NODE_ID.match(node_id))


def runs_alone(key: CellKey) -> bool:
    """It is timed, or it needs all of a card's memory, or all the cards."""
    fills_the_card = key.suite == "memory" and key.name.endswith(".max_batch")
    return fills_the_card or key.suite in ("kernels", "multi_gpu", "throughput")
