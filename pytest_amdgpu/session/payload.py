"""Carries results on pytest's own reports, as plain strings, so that xdist needs no other channel."""

import msgspec
import pytest

from pytest_amdgpu.results.document import Cell, Environment, Evidence

_ATTRIBUTE = "amd_payload"


class Sighted(msgspec.Struct, frozen=True):
    """The device that a process has found."""

    environment: Environment
    evidence: Evidence


class Payload(msgspec.Struct, omit_defaults=True):
    """What one test sends to the main process: its cell, and whether that is a regression."""

    cell: Cell | None = None
    ran: bool = False
    """Whether the test really used the device."""
    regression: str = ""
    remote_device: Sighted | str | None = None
    """From another host: its device, or why it has none."""


_PAYLOAD: pytest.StashKey[Payload] = pytest.StashKey()


def attach(item: pytest.Item, payload: Payload) -> None:
    """Keeps a payload with its test until the test's report is made."""
    item.stash[_PAYLOAD] = payload


def detach(item: pytest.Item) -> Payload | None:
    """Takes a test's payload off it, if it has one."""
    payload = item.stash.get(_PAYLOAD, None)
    if payload:
        del item.stash[_PAYLOAD]
    return payload


def put_on(report: pytest.TestReport, payload: Payload) -> None:
    """Stores a payload on a report, as JSON."""
    vars(report)[_ATTRIBUTE] = msgspec.json.encode(payload).decode()


def take_from(report: pytest.TestReport) -> Payload:
    """Reads a report's payload and removes it, since pytest keeps every report to the end."""
    text = vars(report).pop(_ATTRIBUTE, None)
    return msgspec.json.decode(text, type=Payload) if text else Payload()


def junit_properties(cell: Cell) -> list[tuple[str, object]]:
    """Returns a cell's id, status and fallbacks as properties for JUnit's report."""
    facts = {"status": cell.status, "placement": cell.placement, "fallback_ops": " ".join(cell.fallback_ops)}
    facts["prediction"] = cell.metrics.get("prediction", "")
    return [("amd_cell", cell.id), *((f"amd_{name}", value) for name, value in facts.items() if value)]
