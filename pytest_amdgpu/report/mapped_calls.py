"""Words the calls in which `cuda` was made to mean another device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from pytest_amdgpu.results.findings.titles import listed

METRIC: Final = "mapped_calls"
Calls = Mapping[str, Sequence[str]]
"""Each with its places: a line of the user's, or a library."""


def joined(several: Iterable[Calls]) -> dict[str, list[str]]:
    places: dict[str, dict[str, None]] = {}
    for calls in several:
        for call, found in calls.items():
            places.setdefault(call, {}).update(dict.fromkeys(found))
    return {call: list(found) for call, found in places.items()}


def lines(calls: Calls) -> list[str]:
    if not calls:
        return []
    by_places: dict[str, list[str]] = {}
    for call, places in calls.items():
        by_places.setdefault(listed(places, 4), []).append(call)
    rows = [f"{listed(names, 6)}: {places}" for places, names in by_places.items()]
    return ["These calls got the device in place of CUDA. To run without this tool, they have to change:", *rows]
