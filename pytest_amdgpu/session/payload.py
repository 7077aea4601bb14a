"""Carries results on pytest's own reports, as plain strings, so that xdist needs no other channel."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import msgspec
import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.matrix.document import Cell, Environment, Evidence

if TYPE_CHECKING:
    from pytest_amdgpu.session.run import Run

_ATTRIBUTE = "amd_payload"


class Sighted(msgspec.Struct, frozen=True):
    """The device that a process has found."""

    environment: Environment
    evidence: Evidence


class Payload(msgspec.Struct, omit_defaults=True):
    cell: Cell | None = None
    ran: bool = False
    """Whether the test really used the device."""
    regression: str = ""
    remote_device: Sighted | str | None = None
    """From another host: its device, or why it has none."""


_PAYLOAD: pytest.StashKey[Payload] = pytest.StashKey()


def attach(item: pytest.Item, payload: Payload) -> None:
    item.stash[_PAYLOAD] = payload


def put_on(report: pytest.TestReport, payload: Payload) -> None:
    vars(report)[_ATTRIBUTE] = msgspec.json.encode(payload).decode()


def take_from(report: pytest.TestReport) -> Payload:
    """pytest keeps every report to the end, so the text is removed."""
    text = vars(report).pop(_ATTRIBUTE, None)
    return msgspec.json.decode(text, type=Payload) if text else Payload()


def junit_properties(cell: Cell) -> list[tuple[str, object]]:
    facts = {"status": cell.status, "placement": cell.placement, "fallback_ops": " ".join(cell.fallback_ops)}
    facts["prediction"] = cell.metrics.get("prediction", "")
    return [("amd_cell", cell.id), *((f"amd_{name}", value) for name, value in facts.items() if value)]


class PayloadWriter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_to_introduce = run.briefing.remote

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._run.user_tests.judge(item, call, report)
        payload = item.stash.get(_PAYLOAD, None)
        if payload:
            del item.stash[_PAYLOAD]
        if self._has_to_introduce:
            self._has_to_introduce = False
            payload = msgspec.structs.replace(payload or Payload(), remote_device=self._own_device())
        if payload:
            put_on(report, payload)
        if payload and payload.cell:
            others = [pair for pair in item.user_properties if pair[0] not in dict(junit_properties(payload.cell))]
            item.user_properties[:] = [*others, *junit_properties(payload.cell)]
        return report

    def _own_device(self) -> Sighted | str:
        try:
            detection = self._run.device().detection
        except SetupError as error:
            return str(error)
        return Sighted(detection.environment(), detection.opened.info.evidence)
