"""Applies a test's markers."""

from dataclasses import dataclass
from typing import Any, NoReturn

import pytest

from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.report.console import for_terminal
from pytest_amdgpu.session import conditions
from pytest_amdgpu.session.conditions import Conditions
from pytest_amdgpu.session.device_requests import BACKEND_OF_MARKER, backends_of_fixtures
from pytest_amdgpu.session.run import Run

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
            if name not in (*conditions.NAMES, *own):
                raise unknown_name("argument", name, (*conditions.NAMES, *own))
        if len(mark.args) > 1 or (mark.args and "backend" in mark.kwargs):
            raise SetupError("only the backend may go without its name, and only once. Give several as a list.")
        given = {name: value for name, value in mark.kwargs.items() if name not in own}
        arguments = {name: value for name, value in mark.kwargs.items() if name in own}
        return _Rule(mark.name, Conditions.parse(*mark.args, **given), arguments)
    except SetupError as error:
        message = f"@pytest.mark.{mark.name}: {error}"
    pytest.fail(message, pytrace=False)
