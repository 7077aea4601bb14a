"""Words the calls in which `cuda` was made to mean another device."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from pytest_amdgpu.results.findings.titles import listed

METRIC: Final = "mapped_calls"
IN_LIBRARY = "inside "
"""Starts a place that is a library's name."""
Calls = Mapping[str, Sequence[str]]
"""Each with its places: a line of the user's, or a library."""

_HEADING = "These calls are right as they are on ROCm. They need changing only for DirectML, OpenCL or Vulkan:"
_KINDS = {
    "Mixed precision": "autocast|GradScaler",
    "Distributed": "NCCL|nccl|DataParallel",
    "Seeds": "seed|rng_state|Generator",
    "Memory": "memory|mem_get_info|empty_cache",
    "Streams": "[Ss]tream|Event|synchronize",
    "Placing tensors": r"as a device|^\.cuda|Tensor$|load$|set_device",
    "Other calls": "",
}
"""By patterns for the names of torch's functions. The first that fits applies."""


def joined(several: Iterable[Calls]) -> dict[str, list[str]]:
    """Merges several records of mapped calls, and lists each place once."""
    places: dict[str, dict[str, None]] = {}
    for calls in several:
        for call, found in calls.items():
            places.setdefault(call, {}).update(dict.fromkeys(found))
    return {call: list(found) for call, found in places.items()}


def lines(calls: Calls) -> list[str]:
    """One line for each kind of the user's own calls, and one for all libraries."""
    by_kind: dict[str, dict[str, list[str]]] = {}
    libraries: dict[str, None] = {}
    for call, places in calls.items():
        libraries |= {place.removeprefix(IN_LIBRARY): None for place in places if place.startswith(IN_LIBRARY)}
        if own := [place for place in places if not place.startswith(IN_LIBRARY)]:
            kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, call))
            by_kind.setdefault(kind, {})[call] = own
    rows = []
    for kind, found in by_kind.items():
        places = list(dict.fromkeys(place for own in found.values() for place in own))
        rows.append(f"{kind}, with {listed(list(found), 2)}: {listed(places, 3)}")
    if libraries:
        rows.append(f"Inside libraries: {listed(list(libraries), 5)}")
    return [_HEADING, *rows] if rows else []
