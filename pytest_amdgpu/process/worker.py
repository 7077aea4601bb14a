"""The parent's handle on a worker that has the device open, and that can be replaced."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process import deaths, lifetime
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.launching import KILL_SECONDS
from pytest_amdgpu.process.protocol import ChildProcess, Died, Garbled, Message
from pytest_amdgpu.process.running_case import RUNNING_CASE, STALL_SECONDS
from pytest_amdgpu.results.outcomes import Outcome

DEFAULT_TIMEOUT = 60.0
_IMPORT_SECONDS = 600
_LEAST_OPEN_SECONDS = 20
_LEAST_HOST_SECONDS = 120
_BRIEF_SHARE, _LEAST_BRIEF_SECONDS = 1 / 4, 10


@dataclass(frozen=True)
class Incident:
    """What cost the worker its life."""

    death: deaths.Death
    step: m.Running | m.Preparing | m.Planning | None
    is_shared: bool = False
    """Another process met a reset of the same GPU meanwhile, so either may have caused it."""


@dataclass
class Attempt:
    """What one worker made of a job: its outcomes, and the crash or hang that ended it, if any."""

    outcomes: list[Outcome] = field(default_factory=list)
    incident: Incident | None = None
    slow_steps: list[str] = field(default_factory=list)
    """The labels of those that outlasted the plain time limit, and then finished."""


class Worker:
    """Starts a child process on the device, sends it jobs, and holds each step to a time limit."""

    def __init__(
        self, request: m.Open, timeout: float, preload: Sequence[str] = (), variables: Mapping[str, str] | None = None
    ) -> None:
        self.request = request
        self.timeout = timeout
        self._preload = preload
        self._variables = variables or {}
        self._process: ChildProcess[m.Event] | None = None
        self._spare: ChildProcess[m.Event] | None = None
        self._started: m.Started | None = None
        self._starts = 0
        self._is_starting = False
        self._job_numbers = itertools.count(1)

    @property
    def running(self) -> bool:
        return self._started is not None

    def start(self) -> m.Opened:
        """Opens the device in a fresh process. Raises SetupError if that fails."""
        with self._discarded_if_interrupted():
            return self._start()

    @contextmanager
    def _discarded_if_interrupted(self) -> Iterator[None]:
        """By a test's time limit or Ctrl-C. Otherwise its late answers would go to the next question."""
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def _start(self) -> m.Opened:
        if self._process is None:
            self._process, self._spare = self._spare or self._spawn(), None
        elif not self._is_starting:  # else the wait for it was interrupted, and its import has gone on meanwhile
            self._process.clear_log()
            self._process.send(m.Fork())
        process, self._is_starting = self._process, True
        event = process.first_message(_IMPORT_SECONDS)
        self._is_starting = False
        doing, limit = "importing torch", float(_IMPORT_SECONDS)
        if isinstance(event, m.Started):
            self._started, doing, limit = event, "opening the device", max(self.timeout, _LEAST_OPEN_SECONDS)
            self._starts += 1
            if self._starts > 1 and not event.forked:  # one death is seldom the last
                self._spare = self._spare or self._spawn()
            process.send(self.request)
            event = process.receive(limit)
        if isinstance(event, m.Opened):
            return event
        death = process.death(event, limit)
        self.close()
        if isinstance(event, m.Refused):
            raise SetupError(event.reason)
        raise SetupError(
            f"the process {death.what} while {doing}. Check that the driver, torch and the backend's "
            f"package suit one another.{deaths.with_log(death.log)}"
        )

    def _spawn(self) -> ChildProcess[m.Event]:
        return ChildProcess("pytest_amdgpu.process.child", m.Event, [",".join(self._preload)], self._variables)

    def run(self, job: m.Job, patience: float = 1) -> Attempt:
        """Runs a job until it ends or the worker does. `patience` multiplies the time limit."""
        job.number = next(self._job_numbers)
        with self._discarded_if_interrupted():
            return self._run(job, patience)

    def _run(self, job: m.Job, patience: float) -> Attempt:
        assert self._process
        attempt = Attempt()
        step: m.Running | m.Preparing | m.Planning | None = None
        between_steps: m.Planning | None = None
        self._process.clear_log()
        self._process.send(job)
        while True:
            limit = self._limit_for(step, patience)
            asked = time.monotonic()
            event = _receive(self._process, step, limit)
            if event and isinstance(step, m.Running) and time.monotonic() - asked > self.timeout:
                attempt.slow_steps.append(step.label)
            if isinstance(event, m.Answer) and event.job != job.number:
                event = Garbled("the answer to another job")
            if isinstance(event, m.Done):
                return attempt
            if isinstance(event, m.Running | m.Preparing):
                step = event
            elif isinstance(event, m.Finished):
                attempt.outcomes += [event.outcome] if event.outcome else []
                step = between_steps
            elif isinstance(event, m.Planning):
                step = between_steps = event if event.family else None
            elif not isinstance(event, m.Alive):
                break
        attempt.incident = Incident(self._end(self._process, event, step, limit), step)
        return attempt

    def _end(
        self, process: ChildProcess[m.Event], event: Message | None, step: m.Event | None, limit: float
    ) -> deaths.Death:
        """Discards a worker that has sent this event during this step, and says what became of it."""
        if isinstance(event, m.Lost):
            death = deaths.Death("lost", event.symptom, deaths.last_output(process.output()), reported=event.outcome)
        else:
            is_hosts = isinstance(step, m.Planning) or (isinstance(step, m.Preparing) and not step.on_device)
            death = replace(process.death(event, limit), was_on_device=not is_hosts)
        started = self._started
        self.discard(dead=isinstance(event, Died))
        if not (started and lifetime.is_running(started.pid)):
            return death
        stuck = (
            f"Its process, {started.pid}, can't be killed: it is stuck in the driver, and ends when the driver "
            "lets go. Reset the GPU or restart the machine."
        )
        return replace(death, log=f"{death.log}\n{stuck}")

    def _limit_for(self, step: m.Event | None, patience: float) -> float:
        if isinstance(step, m.Running):
            return self.timeout * patience
        if (isinstance(step, m.Preparing) and step.is_brief) or (isinstance(step, m.Planning) and step.case):
            return max(self.timeout * _BRIEF_SHARE, _LEAST_BRIEF_SECONDS)
        return max(self.timeout * patience, _LEAST_HOST_SECONDS)

    @contextmanager
    def with_variables(self, variables: Mapping[str, str]) -> Iterator[None]:
        """Runs the block's jobs in a fresh process that has these environment variables too."""
        usual = self._variables
        self.close()
        self._variables = {**usual, **variables}
        try:
            yield
        finally:
            self.close()
            self._variables = usual

    def kill(self) -> None:
        """For another thread than the one in `run`, which then sees a crash."""
        if started := self._started:
            lifetime.kill_tree(started.pid)

    def discard(self, dead: bool = False) -> None:
        """Ends the worker, but keeps the process that it was forked from."""
        started, self._started = self._started, None
        if not self._process or not started:
            return
        if started.forked and not dead:
            lifetime.kill_tree(started.pid)
            while (event := self._process.receive(KILL_SECONDS)) and not isinstance(event, Died):
                pass
            dead = event is not None
        if not (started.forked and dead and self._process.alive):
            self._process.close()
            self._process = None

    def close(self) -> None:
        for process in (self._process, self._spare):
            if process:
                process.close()
        self._process = self._spare = self._started = None


def _receive(process: ChildProcess[m.Event], step: m.Event | None, limit: float) -> m.Event | Garbled | None:
    if not isinstance(step, m.Running):
        return process.receive(limit)
    case = f"case {step.index}, {step.label}"
    RUNNING_CASE.mark(case)
    event = process.receive(min(limit, STALL_SECONDS))
    if event is None and limit > STALL_SECONDS:
        RUNNING_CASE.mark(case, stalled=True)
        event = process.receive(limit - STALL_SECONDS)
        RUNNING_CASE.mark(case)
    return event
