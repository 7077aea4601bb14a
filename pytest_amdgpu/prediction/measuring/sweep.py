"""Runs the suites' cases and workloads under the observer, in forked processes, since many of them die."""

import contextlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import msgspec
import torch

from pytest_amdgpu.backends.directml import DirectML
from pytest_amdgpu.ops.entries import entries
from pytest_amdgpu.ops.execution import observe
from pytest_amdgpu.ops.families import cases_for
from pytest_amdgpu.ops.families.seeds import Seeds
from pytest_amdgpu.prediction.measuring.observer import Call, Calling, Observer, Returned
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.worker import lifetime
from pytest_amdgpu.workloads import names
from pytest_amdgpu.workloads.definitions import workload
from pytest_amdgpu.workloads.runner import Runner

_DTYPES = (torch.float32, torch.float16, torch.int64, torch.bool, torch.float64)
_FAMILIES = ("opinfo", "models", "types", "arguments", "modes", "layout")
_LARGEST_CASE = 1 << 14
Trial = Callable[[torch.device], object]
Group = Callable[[], Iterator[Trial]]


class _Starting(msgspec.Struct, tag=True):
    group: int
    trial: int


@dataclass
class Observations:
    results: dict[Call, set[Rule | None]] = field(default_factory=lambda: defaultdict(set))
    reached: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each composite, the overloads that it called."""


def in_a_child(work: Callable[[IO[bytes]], object]) -> tuple[int, bytes, str]:
    """The exit status, what the work wrote to its file, and the last words on stderr."""
    with tempfile.TemporaryFile(buffering=0) as log, tempfile.TemporaryFile() as stderr:
        parent = os.getpid()
        if not (child := os.fork()):
            os.dup2(stderr.fileno(), 2)
            lifetime.become_disposable(parent)
            try:
                work(log)
            except BaseException as error:
                os.write(2, f"{error}\n".encode())
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        stderr.seek(0)
        return status, log.read(), stderr.read()[-2000:].decode(errors="replace")


def open_device() -> torch.device:
    backend = DirectML()
    torch.set_warn_always(True)
    return backend.open(backend.describe()[0].index)


def death(op: str, status: int, last_words: str) -> Rule:
    deliberate = re.search(DirectML.deliberate_abort, last_words)
    return Rule(op, (), "crash", deliberate[0] if deliberate else lifetime.describe_exit(status))


def _op_trials(name: str, dtype: torch.dtype, backward: bool) -> Iterator[Trial]:
    entry, thorough = entries()[name], dtype == torch.float32
    seeds = Seeds(entry, dtype, backward, "quick", _DTYPES)
    cases = [
        *seeds.samples * thorough,
        *(case for _, _, case in cases_for(seeds, _FAMILIES if thorough else _FAMILIES[:2])),
    ]
    for case in cases:
        if case.size <= _LARGEST_CASE or entry.source != "opinfo":
            yield lambda device, case=case: seeds.results(case) is None or observe(entry, case, device)  # type: ignore[misc]


def _workload_trials(name: str) -> Iterator[Trial]:
    def run(dtype: torch.dtype, training: bool, device: torch.device) -> None:
        chosen = workload(name, True, None)
        runner = Runner(chosen, device, dtype)
        (runner.train if training else runner.infer)(runner.place(chosen.batch(size=2)))

    yield from (partial(run, dtype, training) for dtype in _DTYPES[:2] for training in (False, name in names.TRAINED))


def _groups(every: int) -> list[Group]:
    groups: list[Group] = [partial(_workload_trials, name) for name in names.ALL]
    for name, entry in list(entries().items())[::every]:
        dtypes = [dtype for dtype in _DTYPES if str(dtype).removeprefix("torch.") in entry.dtypes]
        groups += [partial(_op_trials, name, dtype, False) for dtype in dtypes]
        groups += [partial(_op_trials, name, torch.float32, True)] * ("float32" in entry.backward_dtypes)
    return groups


def sweep(table: Profile, every: int = 1) -> Observations:
    groups, seen = _groups(every), Observations()
    deadly: set[Call] = set()
    decoder = msgspec.json.Decoder(_Starting | Calling | Returned)
    next_up = _Starting(0, 0)
    while True:
        status, log, last_words = in_a_child(partial(_run_from, next_up, groups, table, deadly))
        open_calls: list[Calling] = []
        next_up = _Starting(next_up.group + 1, 0)
        for event in decoder.decode_lines(log):
            if isinstance(event, _Starting):
                next_up = _Starting(event.group, event.trial + 1) if event.trial >= 0 else _Starting(event.group + 1, 0)
            elif isinstance(event, Calling):
                open_calls.append(event)
                for composite in event.within:
                    seen.reached[composite].add(event.op)
            elif (call := open_calls.pop()) and event.counts:
                seen.results[call.op, call.features].add(event.rule)
        if status == 0:
            return seen
        for call in open_calls[-1:]:
            deadly.add((call.op, call.features))
            rule = death(call.op, status, last_words)
            # A CPU kernel may die of garbage, and a fatal dtype has its own rule.
            if call.op not in table.fallbacks and "data type" not in rule.message:
                seen.results[call.op, call.features].add(rule)


def _run_from(first: _Starting, groups: list[Group], table: Profile, deadly: set[Call], log: IO[bytes]) -> None:
    def report(event: object) -> None:
        log.write(msgspec.json.encode(event) + b"\n")

    device, observer = open_device(), Observer(table, report, deadly)
    for number in range(first.group, len(groups)):
        report(_Starting(number, -1))
        for index, trial in enumerate(groups[number]()):
            if (number, index) >= (first.group, first.trial):
                report(_Starting(number, index))
                with contextlib.suppress(Exception), observer:
                    trial(device)
