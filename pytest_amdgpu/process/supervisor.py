"""Sees a task through to its end, whatever becomes of the workers that run it."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.deaths import with_log
from pytest_amdgpu.process.device_lock import DeviceLock
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.process.worker import Attempt, Incident, Worker
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Status
from pytest_amdgpu.results.outcomes import Outcome

PATIENCE = 4
"""A kernel that is compiled on first use looks hung. It gets this many times as long before it counts as hung."""
_RESTART_TRIES = 3
_MOST_REPLAYS = 2


@dataclass
class TaskResult:
    """The outcomes of all of a task's steps, across every worker that it took."""

    outcomes: list[Outcome] = field(default_factory=list)
    flaky: bool = False
    unplannable: m.Planning | None = None
    """Where planning, which is the CPU's work alone, ended the process."""

    def note(self, text: str) -> None:
        self.outcomes.append(Outcome(status=None, notes=[text]))


class Supervisor:
    """Runs tasks in a worker, replaces the worker after a crash or a hang, and checks that failures recur."""

    def __init__(self, worker: Worker, health: dict[str, Status] | None = None) -> None:
        self.worker = worker
        self.health = health or {}
        self.device_lock: DeviceLock | None = None
        """Set if other processes of the run use the same device."""
        self.resets = 0
        """How often its tasks have reset or hung the GPU."""
        self._resets_of_others = 0
        self._deliberate_abort = ""
        self._confirmed_aborts: set[str] = set()
        self._gave_up = ""

    def start(self) -> m.Opened:
        opened = self.worker.start()
        self._deliberate_abort = opened.deliberate_abort
        return opened

    def run(self, task: Task, confirm: bool = True) -> TaskResult:
        """Runs every step of a task. An incident counts once it has recurred, unless `confirm` is off.

        A hang is waited out and never replayed: it may have frozen the user's desktop once already.
        """
        result = TaskResult()
        job = m.Job.of(task, self.health)
        unconfirmed: list[Incident] = []
        while self._ensure_worker():
            job.careful = bool(unconfirmed)
            attempt = self._attempt(job, PATIENCE if confirm else 1)
            incident = attempt.incident
            if incident and confirm and not self._is_confirmed(incident, unconfirmed):
                unconfirmed.append(incident)
                continue
            result.outcomes += attempt.outcomes
            if incident is None:
                for label in attempt.slow_steps[:1]:
                    result.note(
                        f"Slow, not hung: {label or 'a step'} took over {self.worker.timeout:g} s, and finished."
                    )
                for earlier in unconfirmed:
                    result.flaky = True
                    result.note(_did_not_recur(earlier))
                return result
            unconfirmed = []
            if not self._record(incident, job, result):
                return result
        result.outcomes.append(self._not_measured())
        return result

    def _attempt(self, job: m.Job, patience: float) -> Attempt:
        """What another process may have caused does not count, and the job is run again with the device to itself.

        A job that met a reset is the exception, since it may be the one that caused it.
        """
        if not (lock := self.device_lock):
            return self.worker.run(job, patience)
        if lock.resets_of_others() > self._resets_of_others and not self._renew_worker(lock):
            return Attempt([self._not_measured()])
        with lock.shared():
            attempt = self.worker.run(job, patience)
            is_trouble = self._note_any_trouble(attempt, lock)
        lacked_memory = any(outcome.code == Cause.OUT_OF_MEMORY.code for outcome in attempt.outcomes)
        has_failed = any(outcome.status in FAILING for outcome in attempt.outcomes)
        if not (is_trouble or lacked_memory or (has_failed and lock.others_had_trouble())):
            lock.note_that_the_device_works()
            return attempt
        with lock.exclusive():
            if attempt.incident and attempt.incident.death.is_a_reset:
                is_shared = lock.resets_of_others() > self._resets_of_others
                return replace(attempt, incident=replace(attempt.incident, is_shared=is_shared))
            if not (lacked_memory or lock.others_had_trouble()):
                return attempt
            if not self._renew_worker(lock):
                return Attempt([self._not_measured()])
            attempt = self.worker.run(job, patience)
            self._note_any_trouble(attempt, lock)
            return attempt

    def _renew_worker(self, lock: DeviceLock) -> bool:
        """Starts a worker that none of the resets so far has struck. Returns whether it works."""
        self._resets_of_others = lock.resets_of_others()
        self.worker.discard()
        return self._ensure_worker()

    def _note_any_trouble(self, attempt: Attempt, lock: DeviceLock) -> bool:
        """Tells the other processes of an incident that may have struck them too. Returns whether there was one."""
        incident = attempt.incident
        if incident is None or (self._last_words(incident) and not incident.death.is_a_hang):
            return False
        lock.note_trouble(incident.death.is_a_reset)
        return True

    def _not_measured(self) -> Outcome:
        return Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=self._gave_up)

    def _ensure_worker(self) -> bool:
        if self.worker.running:
            return True
        if self._gave_up:
            return False
        for number in range(_RESTART_TRIES):
            with self.device_lock.exclusive() if self.device_lock and number else nullcontext():
                if not (reason := self._restart()):
                    return True
        self._gave_up = (
            f"The device no longer works, in {_RESTART_TRIES} fresh processes in a row. "
            f"Reset the GPU or restart the machine.\nThe last one: {reason}"
        )
        return False

    def _restart(self) -> str:
        """Why it failed, if it did."""
        try:
            self.start()
        except SetupError as error:
            return str(error)
        incident = self.worker.run(m.Job.of(Task(), self.health), PATIENCE).incident
        return incident.death.what if incident else ""

    def _is_confirmed(self, incident: Incident, earlier: list[Incident]) -> bool:
        last_words = self._last_words(incident)
        if last_words in self._confirmed_aborts or incident.death.is_a_hang:
            return True
        # A careful replay notices a lost device sooner, and a damaged heap gives way at a new place each time.
        recurs = any(
            other.death.kind == incident.death.kind and (other.death.kind != "crash" or other.step == incident.step)
            for other in earlier
        )
        if recurs and last_words:
            self._confirmed_aborts.add(last_words)
        return recurs or len(earlier) >= _MOST_REPLAYS

    def _last_words(self, incident: Incident) -> str:
        match = self._deliberate_abort and re.search(self._deliberate_abort, incident.death.log)
        return match[0] if match else ""

    def _record(self, incident: Incident, job: m.Job, result: TaskResult) -> bool:
        """Adds an incident to the result, and moves the job past it. Returns whether to go on."""
        step = incident.step
        self.resets += incident.death.is_a_reset
        if isinstance(step, m.Preparing) and step.on_device and incident.death.is_a_reset:
            result.note(f"The device hung while step {step.index} gathered further facts, so the rest were left out.")
            if incident.death.driver_reset_the_gpu:  # a mere timeout may be the host's
                result.outcomes.append(outcome_of(incident))
            return False
        if isinstance(step, m.Planning):
            result.unplannable = step
            return False
        if isinstance(step, m.Preparing):
            result.note(
                f"Step {step.index} was left out: outside the device's own work, the process {incident.death.what}."
            )
            job.start = step.index + 1
            return True
        outcome = outcome_of(incident, self._last_words(incident))
        if step is None:
            result.outcomes.append(outcome)
            return False
        result.outcomes.append(
            msgspec.structs.replace(
                outcome,
                index=step.index,
                family=step.family,
                kind=step.kind,
                label=step.label,
                conditions=step.conditions,
                script=outcome.script or step.script,
            )
        )
        job.start = step.index + 1
        job.skipped_kinds.append((step.family, step.kind))
        # Each further death costs a restart, and each hang minutes, to learn little about an op that never works.
        return not incident.death.is_a_hang and any(done.status in ("pass", "mismatch") for done in result.outcomes)


def outcome_of(incident: Incident, last_words: str = "") -> Outcome:
    """Turns a crash or a hang into an outcome, with a caveat if other processes shared the GPU."""
    outcome = incident.death.outcome(last_words)
    if not incident.is_shared:
        return outcome
    advice = "This test may not be the cause, and was not repeated. To find out, give its id to --amd-rerun."
    detail = f"{Cause.SHARED_GPU_RESET.value}. {advice}\n{outcome.detail}"
    return outcome.failed(Cause.SHARED_GPU_RESET, detail, "error")


def _did_not_recur(incident: Incident) -> str:
    death, where = incident.death, f" in {incident.step.label}" if isinstance(incident.step, m.Running) else ""
    what = f"the device was lost ({death.what})" if death.kind == "lost" else f"the process {death.what}"
    return f"Flaky: {what}{where}, but not again in a fresh process.{with_log(death.log)}"
