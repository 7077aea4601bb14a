"""The parent's handle on a process group: a worker for each GPU, kept from one cell to the next."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack

from msgspec.structs import replace

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.launching import KILL_SECONDS
from pytest_amdgpu.process.messages import Job
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.process.supervisor import PATIENCE, outcome_of
from pytest_amdgpu.process.worker import Attempt, Worker
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure, general_cause
from pytest_amdgpu.suites.multi_gpu.tasks import Join, OnRank, Survey

_COLLECTIVE_PATIENCE = 2
"""RCCL connects each kind of collective on first use. A hang is not replayed, so this one wait is longer."""
_SECONDS_TO_NOTICE_A_DEATH = 1
_IN_STEP = ("pass", "mismatch")
"""After anything else, some ranks may be waiting for others."""


class Ranks:
    """Starts a worker for each GPU, and runs each check on all of them at once."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._running: list[Future[Attempt]] = []
        self._cleanup = ExitStack()
        self._cannot_join: list[Outcome] = []

    def measure(self, device: Device, check: str, dtype: str) -> list[Outcome]:
        longest = device.supervisor.worker.timeout * PATIENCE
        survey = device.supervisor.run(Survey(check, dtype, device.detection.opened.info.index, longest)).outcomes
        if any(outcome.status for outcome in survey):
            return survey
        facts = survey[0]
        try:
            if not self._workers and not self._cannot_join:  # that is tried once, as each try may take minutes
                self._cannot_join = self._start(device, facts.metrics["cards"], facts.metrics["library"])
            outcomes = self._cannot_join or self._run([OnRank(check, dtype)] * len(self._workers), _COLLECTIVE_PATIENCE)
        except BaseException:
            self.close()
            raise
        if any(outcome.status not in _IN_STEP for outcome in outcomes):
            self.close()
        if facts.metrics["library"] != "gloo":  # RCCL has every collective in every dtype, so a refusal is a failure
            outcomes = [
                replace(o, status="error", code=Cause.RAISED.code) if o.status == "unsupported" else o for o in outcomes
            ]
        return [
            *survey,
            *(o if o.status in ("pass", "unsupported") else replace(o, script=facts.script) for o in outcomes),
        ]

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        wait(self._running, 2 * KILL_SECONDS)  # so that no thread is still using a worker that is being closed
        self._workers, self._running = [], []
        self._cleanup.close()

    def _start(self, device: Device, gpus: list[int], library: str) -> list[Outcome]:
        """Returns what kept the group from forming."""
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for gpu in gpus:
            worker = Worker(replace(device.detection.request, index=gpu), device.supervisor.worker.timeout)
            self._workers.append(worker)
            self._cleanup.callback(worker.close)
            try:
                worker.start()  # not in a thread, whose end would be the worker's
            except SetupError as error:
                return [failure(Cause.RAISED, f"Card {gpu} does not open: {error}", "error", general_cause(str(error)))]
        joins = [Join(library, os.path.join(folder, "store"), rank, len(gpus)) for rank in range(len(gpus))]
        failed = [outcome for outcome in self._run(joins, PATIENCE) if outcome.status != "pass"]
        why = "The process group did not form, so the check itself was not run."
        return [replace(outcome, detail=f"{outcome.detail}\n{why}") for outcome in failed]

    def _run(self, tasks: Sequence[Task], patience: float) -> list[Outcome]:
        """Runs a task on each rank at once. When one falls out, the others are not waited for."""
        threads = ThreadPoolExecutor(len(tasks))
        running = [
            threads.submit(w.run, Job.of(task, {}), patience) for w, task in zip(self._workers, tasks, strict=True)
        ]
        threads.shutdown(wait=False)
        self._running = running
        for done in as_completed(running):
            if any(outcome.status not in _IN_STEP for outcome in _outcomes(done)):
                # A rank that has lost its peer may say so before the peer's death is seen.
                wait(running, _SECONDS_TO_NOTICE_A_DEATH)
                break
        ended = [(rank, outcome) for rank, done in enumerate(running) if done.done() for outcome in _outcomes(done)]
        deaths = [(rank, outcome) for rank, outcome in ended if outcome.status in ("crash", "timeout")]
        return [replace(outcome, family="ranks", label=f"rank {rank}") for rank, outcome in deaths or ended]


def _outcomes(done: Future[Attempt]) -> list[Outcome]:
    attempt = done.result()
    return [outcome_of(attempt.incident)] if attempt.incident else attempt.outcomes
