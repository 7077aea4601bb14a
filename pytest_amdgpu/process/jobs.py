"""The child's side of a job: runs its steps, and says what it is about to do before it does it."""

import traceback
from collections.abc import Callable

from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.process import gpu_faults
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.probes import symptom
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome

Send = Callable[[m.Event], None]
# A device that is lost later in the job is still noticed at its end, and the job is then replayed with care.
_CHECKS_PER_JOB = 2


def run_job(backend: Backend, job: m.Job, send: Send) -> None:
    """Runs a job's steps in the worker, and tells the parent of each outcome and of a lost device."""
    try:
        lost = _run_steps(backend, job, send)
    except Exception:
        where = encodable(traceback.format_exc())
        detail = f"A fault in pytest-amdgpu itself stopped this cell. Please report it.\n{where}"
        send(m.Finished(Outcome(status="not_run", code=Cause.NOT_MEASURED.code, detail=detail), job=job.number))
        lost = None
    if lost is None:
        send(m.Planning(""))
        if found := symptom(backend, job.health):
            lost = m.Lost(found, None, job=job.number)
    send(lost or m.Done(job=job.number))


def _run_steps(backend: Backend, job: m.Job, send: Send) -> m.Lost | None:
    context = Context(backend, lambda: send(m.Alive()), lambda family, case: send(m.Planning(family, case)))
    failures = 0
    for index, step in enumerate(job.task().plan(context)):
        if index < job.start or (step.family, step.kind) in job.skipped_kinds:
            continue
        send(m.Preparing(index, step.prepares_briefly))
        label = step.prepare()
        if label is None:
            send(m.Finished(None, job=job.number))
            continue
        conditions = step.conditions()
        if step.advisory:
            send(m.Preparing(index, step.prepares_briefly, on_device=True))
        else:
            send(m.Running(index, step.family, step.kind, label, conditions, step.script()))
        outcome = _run(backend, step)
        outcome = replace(outcome, conditions=conditions, index=index, family=step.family, kind=step.kind)
        failed = outcome.status not in (None, "pass")
        if failed:
            failures += 1
            outcome = replace(outcome, label=outcome.label or label)
        if failed and gpu_faults.has_reset_the_gpu(outcome.detail):
            return m.Lost("the driver reset the GPU.", outcome, job=job.number)
        is_suspect = failed and (failures <= _CHECKS_PER_JOB or gpu_faults.may_have_lost_the_device(outcome.detail))
        if (job.careful or is_suspect) and (found := symptom(backend, job.health)):
            return m.Lost(found, outcome, job=job.number)
        send(m.Finished(outcome, job=job.number))
    return None


def _run(backend: Backend, step: Step) -> Outcome:
    try:
        return step.run()
    except Exception as error:
        if step.advisory:
            raise
        return raised(backend, error)
