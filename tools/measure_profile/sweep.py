"""Runs the suites' cases and workloads under the observer, in forked processes, since many of them die."""

import contextlib
import itertools
import multiprocessing
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

import msgspec
import torch

from pytest_amdgpu.backends.directml import DirectML
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.process import deaths
from pytest_amdgpu.process.launching import run_forked
from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.execution import Placed, call, place
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.families.seeds import Seeds, most_varied
from pytest_amdgpu.suites.workloads.runner import Runner
from pytest_amdgpu.suites.workloads.table import WORKLOADS
from pytest_amdgpu.suites.workloads.workload import workload
from tools.measure_profile.observer import Call, Calling, Explained, Hazards, Observer, Returned

_DTYPES = (torch.float32, torch.float16, torch.int64, torch.bool, torch.float64)
_FAMILIES = ("types", "arguments")
_SAMPLES = {torch.float32: 24}
_LATER_SAMPLES = 16
_PARTS = 2
_MOST_SECONDS = 20
_LARGEST_CASE = 1 << 14
Trial = Callable[[torch.device, Observer], object]
Group = Callable[[], Iterator[Trial]]


class _Starting(msgspec.Struct, tag=True):
    group: int
    trial: int


@dataclass
class Observations:
    results: dict[Call, set[Rule | None]] = field(default_factory=lambda: defaultdict(set))
    reached: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each composite, the overloads that it called."""


def open_device() -> torch.device:
    backend = DirectML()
    torch.set_warn_always(True)
    return backend.open(backend.describe()[0].index)


def death(op: str, status: int, last_words: str) -> Rule:
    deliberate = re.search(DirectML.deliberate_abort, last_words)
    return Rule(op, (), "crash", deliberate[0] if deliberate else deaths.describe_exit(status))


def _op_trials(name: str, dtype: torch.dtype, backward: bool) -> Iterator[Trial]:
    seeds = Seeds(entries()[name], dtype, backward, "quick", _DTYPES)
    cases = most_varied(seeds.samples, _SAMPLES.get(dtype, 3))
    if dtype == torch.float32:
        cases += map(_evened, cases[:12])
    if dtype == torch.float32 and not backward:
        every_dim = itertools.takewhile(lambda found: found[1] == "every dim", cases_for(seeds, ["shapes"]))
        cases += [case for _, _, case in (*cases_for(seeds, _FAMILIES), *every_dim)]
        # An op with many samples may come to matrices only after those that quick depth reads.
        later = most_varied(seeds.entry.samples(dtype, backward, None)[len(seeds.samples) :], _LATER_SAMPLES)
        # An option that is refused hides what the plain call does.
        cases += [*later, *(replace(case, kwargs={}) for case in later if case.kwargs)]
    for case in cases:
        if case.size <= _LARGEST_CASE or seeds.entry.source != "opinfo":
            yield partial(_try_case, seeds, case)


def _evened(case: Case) -> Case:
    """OpInfo likes paddings and strides that differ from axis to axis, and models like them even."""

    def even(value: Any) -> Any:
        is_numbers = isinstance(value, tuple | list) and value and all(type(item) is int for item in value)
        return type(value)([max(value[0], 1)] * len(value)) if is_numbers else value

    kwargs = {name: even(value) for name, value in case.kwargs.items() if name != "output_padding"}
    return replace(case, args=tuple(map(even, case.args)), kwargs=kwargs)


def _forms(*groups: Iterable[Any]) -> list[object]:
    return [(x.dtype, x.shape) for group in groups for x in group if isinstance(x, torch.Tensor)]


def _run_case(seeds: Seeds, case: Case, placed: Placed) -> list[Any]:
    results = call(seeds.entry, case, placed)
    if case.backward:
        outputs = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    return results


def _try_case(seeds: Seeds, case: Case, device: torch.device, observer: Observer) -> None:
    if (expected := seeds.results(case)) is None:
        return
    placed = place(case, device)
    with contextlib.suppress(Exception), observer:
        _run_case(seeds, case, placed)
    if observer.has_suspects:  # again without the observer, which changes what becomes of a kernel's `out`
        placed = place(case, device)
        found = _forms(_run_case(seeds, case, placed)[:1], placed.tensors.values())
        observer.settle(found != _forms(expected[:1], (operand.value for operand in case.operands)))
    torch.zeros(1).to(device).cpu()  # queued work holds its buffers


def _workload_trials(name: str) -> Iterator[Trial]:
    def run(dtype: torch.dtype, training: bool, device: torch.device, observer: Observer) -> None:
        chosen = workload(name, True, None)
        runner = Runner(chosen, device, dtype)
        with observer:
            (runner.train if training else runner.infer)(runner.place(chosen.batch(size=2)))

    yield from (
        partial(run, dtype, training) for dtype in _DTYPES[:2] for training in (False, WORKLOADS[name].is_trained)
    )


def _groups() -> list[Group]:
    groups: list[Group] = [partial(_workload_trials, name) for name in WORKLOADS]
    for name, entry in entries().items():
        if entry.has_narrow_contract:  # only its reference would be swept
            continue
        dtypes = [dtype for dtype in _DTYPES if str(dtype).removeprefix("torch.") in entry.dtypes]
        groups += [partial(_op_trials, name, dtype, False) for dtype in dtypes]
        if "float32" in entry.backward_dtypes:
            groups.append(partial(_op_trials, name, torch.float32, True))
    return groups


def sweep(table: Profile) -> Observations:
    seen = Observations()
    with ProcessPoolExecutor(_PARTS, multiprocessing.get_context("fork")) as pool:
        for part in pool.map(partial(_sweep_part, table), range(_PARTS)):
            for kind_of_call, rules in part.results.items():
                seen.results[kind_of_call] |= rules
            for composite, ops in part.reached.items():
                seen.reached[composite] |= ops
    return seen


def _sweep_part(table: Profile, number: int) -> Observations:
    groups, seen = _groups()[number::_PARTS], Observations()
    hazards = Hazards()
    decoder = msgspec.json.Decoder(_Starting | Calling | Returned)
    next_up = _Starting(0, 0)
    while True:
        status, log, last_words = run_forked(partial(_run_from, next_up, groups, table, hazards))
        open_calls: list[Calling] = []
        for event in decoder.decode_lines(log):
            if isinstance(event, _Starting):
                next_up = event
            elif isinstance(event, Calling):
                open_calls.append(event)
                for composite in event.within:
                    seen.reached[composite].add(event.op)
            elif (ended := open_calls.pop()) and event.counts:
                seen.results[ended.op, ended.features].add(event.rule)
        if status == 0:
            return seen
        last = open_calls[-1] if open_calls else None
        rule = death(last.op if last else "", status, last_words)
        if last and last.within and not re.search(DirectML.deliberate_abort, last_words) and last.op in table.kernels:
            hazards.opaque.add(last.within[-1])  # and the trial is run again
            continue
        next_up = _Starting(next_up.group, next_up.trial + 1) if next_up.trial >= 0 else _Starting(next_up.group + 1, 0)
        if last:
            hazards.deadly.add((last.op, last.features))
            # A CPU kernel may die of garbage, and a fatal dtype has its own rule.
            if last.op not in table.fallbacks and "data type" not in rule.message and status != -signal.SIGALRM:
                seen.results[last.op, last.features].add(rule)


def _run_from(first: _Starting, groups: list[Group], table: Profile, hazards: Hazards, log: IO[bytes]) -> None:
    def report(event: object) -> None:
        log.write(msgspec.json.encode(event) + b"\n")

    device, observer = open_device(), Observer(table, report, hazards)
    for number in range(first.group, len(groups)):
        report(_Starting(number, -1))
        for index, trial in enumerate(groups[number]()):
            if (number, index) >= (first.group, first.trial):
                report(_Starting(number, index))
                signal.alarm(_MOST_SECONDS)  # on garbage, such as a polynomial's degree, a CPU kernel can run for days
                try:
                    trial(device, observer)
                except Exception as error:
                    observer.settle(not isinstance(error, Explained), error)
                observer.settle(went_wrong=False)
                signal.alarm(0)
