"""Applies a test's markers, and works out which device it asks for and on what conditions."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NoReturn

import pytest
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from pytest_amdgpu.backends.registry import AUTO, backend_name
from pytest_amdgpu.base.dtypes import dtype_name
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.session.run import Run

NAMES = ("backend", "arch", "dtype", "min_memory_gb", "torch")
# A GPU that is sold as 8 GB reports a little less.
_MEMORY_SLACK = 0.97


@dataclass(frozen=True)
class Conditions:
    backends: tuple[str, ...] = ()
    archs: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    min_memory_gb: float | None = None
    torch: SpecifierSet | None = None

    @classmethod
    def parse(
        cls, backend: Any = None, arch: Any = None, dtype: Any = None, min_memory_gb: Any = None, torch: Any = None
    ) -> "Conditions":
        if min_memory_gb is not None and (type(min_memory_gb) not in (int, float) or not min_memory_gb >= 0):
            raise SetupError(f"min_memory_gb={min_memory_gb!r} is not a number of gigabytes.")
        try:
            specifier = None if torch is None else SpecifierSet(str(torch))
        except InvalidSpecifier:
            raise SetupError(f"torch={torch!r} is not a version specifier. An example is '>=2.4,<2.6'.") from None
        backends = tuple(backend_name(str(name)) for name in _several(backend))
        if AUTO in backends:
            raise SetupError("backend='auto' is no condition. Leave it out to accept any backend.")
        archs = tuple(str(pattern).lower() for pattern in _several(arch))
        return cls(backends, archs, tuple(map(dtype_name, _several(dtype))), min_memory_gb, specifier)

    def unmet(self, device: Device) -> str:
        """The first condition that the device does not meet, with what it has instead; "" if it meets all."""
        opened = device.detection.opened
        info = opened.info
        if self.backends and set(device.names).isdisjoint(self.backends):
            return f"needs {' or '.join(self.backends)}, and the backend is {device.backend}"
        if self.archs and not (info.arch and any(fnmatchcase(info.arch, pattern) for pattern in self.archs)):
            found = f"is {info.arch}" if info.arch else "does not say which it is"
            return f"needs arch {' or '.join(self.archs)}, and {info.name} {found}"
        if self.torch and not self.torch.contains(Version(opened.torch).base_version):
            return f"needs torch{self.torch}, and this is {opened.torch}"
        if self.min_memory_gb and (info.memory_bytes or 0) < self.min_memory_gb * 2**30 * _MEMORY_SLACK:
            found = f"has {info.memory_bytes / 2**30:.1f} GB" if info.memory_bytes else "does not say how much it has"
            return f"needs {self.min_memory_gb:g} GB of memory, and {info.name} {found}"
        for dtype in self.dtypes:
            if (outcome := device.dtype_outcome(dtype)).status != "pass":
                return f"needs {dtype}, and copying it to {info.name} failed: {outcome.cause or outcome.detail}"
        return ""


def _several(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


BACKEND_OF_MARKER = {"amd_directml": "directml", "amd_rocm": "rocm", "amd_opencl": "opencl"}
_BACKEND_OF_FIXTURE = {"dml_device": "directml", "rocm_device": "rocm", "opencl_device": "opencl"}
_DEVICE_MARKERS = frozenset({*BACKEND_OF_MARKER, "amd_requires"})
_DEVICE_FIXTURES = frozenset({*_BACKEND_OF_FIXTURE, "amd_device", "amd"})


def wants_device(item: pytest.Item) -> bool:
    """Whether a test asks for the device, by a marker or a fixture."""
    marked = any(mark.name in _DEVICE_MARKERS for mark in item.iter_markers())
    return marked or not _DEVICE_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))


def backends_of_fixtures(item: pytest.Item) -> list[str]:
    """Lists the backends that a test requires by using their own fixtures."""
    return [_BACKEND_OF_FIXTURE[name] for name in getattr(item, "fixturenames", ()) if name in _BACKEND_OF_FIXTURE]


_OWN_ARGUMENTS = {
    "amd_requires": ("reason",),
    "amd_skip": ("reason",),
    "amd_xfail": ("reason", "strict", "raises", "run"),
}


@dataclass(frozen=True)
class _Rule:
    marker: str
    conditions: Conditions
    arguments: dict[str, Any]


def apply_markers(item: pytest.Item, run: Run) -> None:
    """Validates a test's `amd_` markers, and skips it or expects it to fail as they say."""
    # All are parsed first: a typo must be an error on machines where the test would be skipped, too.
    rules = [rule for mark in item.iter_markers() if (rule := _parse(mark))]
    fallback_allowance(item, run)
    if item.get_closest_marker("skip"):
        return
    named = backends_of_fixtures(item)
    required = [rule for rule in rules if rule.marker == "amd_requires"]
    backends = named or [name for rule in required for name in rule.conditions.backends]
    try:
        for rule in required:
            device, absence = _find(run, named or list(rule.conditions.backends) or backends)
            if reason := rule.conditions.unmet(device) if device else absence:
                _skip(f"{reason} ({rule.arguments['reason']})" if rule.arguments.get("reason") else reason)
        for rule in rules:
            if rule not in required:
                _skip_or_xfail(item, rule, _find(run, backends)[0])
    finally:
        run.release_workers()


def fallback_allowance(item: pytest.Item, run: Run) -> list[str] | None:
    """The ops that a test may run on the CPU; None if nothing limits them."""
    marks = list(item.iter_markers("amd_no_cpu_fallback"))
    if not marks and not (run.settings.no_cpu_fallback and run.settings.backend):
        return None
    allowed = list(run.settings.allowed_fallbacks)
    for mark in marks:
        given = [*mark.args, *mark.kwargs.values()]
        names = given[0].replace(",", " ").split() if given and isinstance(given[0], str) else given[0] if given else ()
        listed = isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names)
        if len(given) > 1 or mark.kwargs.keys() - {"allow"} or not listed:
            example = "allow=['aten::lerp.Scalar_out']"
            pytest.fail(
                f"@pytest.mark.{mark.name}: its one argument is a list of ops, such as {example}.", pytrace=False
            )
        allowed += names
    return allowed


def _skip_or_xfail(item: pytest.Item, rule: _Rule, device: Device | None) -> None:
    if device is None or rule.conditions.unmet(device):
        return
    where = f"on {device.detection.opened.info.name} ({device.backend})"
    reason = f"{where}: {rule.arguments['reason']}" if rule.arguments.get("reason") else f"{rule.marker} {where}"
    if rule.marker == "amd_skip":
        _skip(reason)
    item.add_marker(pytest.mark.xfail(**{"strict": True, **rule.arguments, "reason": for_terminal(reason)}))


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(for_terminal(reason), _use_item_location=True)


def _find(run: Run, backends: list[str]) -> tuple[Device | None, str]:
    """The first device that is there, or else why none is."""
    reasons = []
    for backend in backends or [""]:
        try:
            return run.device(backend or None), ""
        except SetupError as error:
            reasons.append(f"needs {backend or 'an AMD GPU'}: {error}")
    return None, " Or ".join(reasons)


def _parse(mark: pytest.Mark) -> _Rule | None:
    try:
        if mark.name in BACKEND_OF_MARKER:
            if mark.args or mark.kwargs:
                raise SetupError("it takes no arguments. Put conditions in amd_requires.")
            return _Rule("amd_requires", Conditions(backends=(BACKEND_OF_MARKER[mark.name],)), {})
        if mark.name == "amd_isolate" and (mark.args or mark.kwargs):
            raise SetupError("it takes no arguments. --amd-timeout sets the time limit.")
        if mark.name not in _OWN_ARGUMENTS:
            return None
        own = _OWN_ARGUMENTS[mark.name]
        for name in mark.kwargs:
            if name not in (*NAMES, *own):
                raise unknown_name("argument", name, (*NAMES, *own))
        if len(mark.args) > 1 or (mark.args and "backend" in mark.kwargs):
            raise SetupError("only the backend may go without its name, and only once. Give several as a list.")
        given = {name: value for name, value in mark.kwargs.items() if name not in own}
        arguments = {name: value for name, value in mark.kwargs.items() if name in own}
        return _Rule(mark.name, Conditions.parse(*mark.args, **given), arguments)
    except SetupError as error:
        message = f"@pytest.mark.{mark.name}: {error}"
    pytest.fail(message, pytrace=False)
