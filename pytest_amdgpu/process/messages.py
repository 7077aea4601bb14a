"""The messages to and from a worker, and an isolated pytest."""

# ruff: noqa: RUF012 (msgspec copies the defaults)

import pkgutil
from typing import Any

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.process.protocol import Died, Message
from pytest_amdgpu.process.steps import Task
from pytest_amdgpu.results.document import Status
from pytest_amdgpu.results.outcomes import Outcome


class Open(Message):
    """Asks a worker to open a backend's device."""

    backend: str
    index: int | None
    any_vendor: bool
    slot: int = 0
    """Which of several identical devices to take, if no index is given."""
    profile: str = ""
    workarounds: str = ""
    """Those to apply, as JSON. If it is empty, not even the built-in ones are."""

    def apply_workarounds(self, info: DeviceInfo, device: str) -> None:
        """In the process that has just opened the device. They come from a package above this one."""
        if self.workarounds:
            pkgutil.resolve_name("pytest_amdgpu.workarounds.applying:apply")(
                self.workarounds, self.backend, info, device
            )


class Job(Message):
    """Runs the steps that a task plans."""

    task_class: str
    task_fields: msgspec.Raw
    health: dict[str, Status] = {}
    """How the probes went on the fresh device."""
    start: int = 0
    skipped_kinds: list[tuple[str, str]] = []
    careful: bool = False
    """Check the device after every step, to find the one that breaks it."""
    number: int = 0
    """Its answers carry this."""
    reuses_memory: bool = False

    @classmethod
    def of(cls, task: Task, health: dict[str, Status]) -> "Job":
        name = f"{type(task).__module__}:{type(task).__qualname__}"
        return cls(name, msgspec.Raw(msgspec.json.encode(task)), health, reuses_memory=task.reuses_memory)

    def task(self) -> Task:
        task: Task = msgspec.json.decode(self.task_fields, type=pkgutil.resolve_name(self.task_class))
        return task


class Fork(Message):
    """Asks the template process for a new worker."""


class Collect(Message):
    """Starts pytest in an isolated process."""

    arguments: list[str]
    folder: str
    worker_input: dict[str, str]


class RunTest(Message):
    """Asks an isolated pytest to run one test."""

    node_id: str
    following: str
    """The next test, whose fixtures may stay set up."""


class Reported(Message):
    """Carries one of a test's reports back from an isolated pytest."""

    node_id: str
    report: dict[str, Any]


class Started(Message):
    """Says that a worker is ready for requests."""

    pid: int
    forked: bool


class Opened(Message):
    """Says that the device is open, and describes it."""

    device: str
    info: DeviceInfo
    torch: str
    deliberate_abort: str
    peers: list[DeviceInfo] = []
    """The identical devices that a run may spread over."""


class Refused(Message):
    """Says why the device could not be opened."""

    reason: str


class Planning(Message):
    """Says that what happens between steps from here on is the planning of this family; "" once that is over."""

    family: str
    case: str = ""
    """One that is being tried on the CPU."""


class Preparing(Message):
    """Work that is not the device's to answer for has begun, such as the CPU's reference."""

    index: int
    is_brief: bool = False
    on_device: bool = False
    """An advisory step has begun, which gives no verdict but may still hang the device."""


class Running(Message):
    """Announces a step before it runs, so that a crash or a hang can be put down to it."""

    index: int
    family: str
    kind: str
    label: str
    conditions: list[str] = []
    script: str = ""


class Alive(Message):
    """A long step is making progress."""


class Answer(Message, kw_only=True):
    """The base of a worker's replies to a job, which carry that job's number."""

    job: int = 0


class Finished(Answer):
    """Carries the outcome of one step."""

    outcome: Outcome | None


class Lost(Answer):
    """The device fails probes that it passed when fresh."""

    symptom: str
    outcome: Outcome | None


class Done(Answer):
    """Says that a job has no more steps."""


Request = Open | Job | Fork | Collect | RunTest
Event = Started | Opened | Refused | Planning | Preparing | Running | Alive | Finished | Lost | Done | Died | Reported
