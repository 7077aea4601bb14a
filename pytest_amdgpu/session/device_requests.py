"""Which device a test asks for, by its fixtures and markers."""

import pytest

BACKEND_OF_MARKER = {"amd_directml": "directml", "amd_rocm": "rocm", "amd_opencl": "opencl"}
_BACKEND_OF_FIXTURE = {"dml_device": "directml", "rocm_device": "rocm", "opencl_device": "opencl"}
_DEVICE_MARKERS = frozenset({*BACKEND_OF_MARKER, "amd_requires"})
_DEVICE_FIXTURES = frozenset({*_BACKEND_OF_FIXTURE, "amd_device", "amd"})


def wants_device(item: pytest.Item) -> bool:
    marked = any(mark.name in _DEVICE_MARKERS for mark in item.iter_markers())
    return marked or not _DEVICE_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


def backends_of_fixtures(item: pytest.Item) -> list[str]:
    return [_BACKEND_OF_FIXTURE[name] for name in getattr(item, "fixturenames", ()) if name in _BACKEND_OF_FIXTURE]
