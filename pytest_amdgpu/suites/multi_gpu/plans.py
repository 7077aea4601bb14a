"""The steps of the multi_gpu suite, as a worker runs them: which GPUs there are, and what each is asked."""

import copy
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import psutil
import torch
from msgspec.structs import replace

from pytest_amdgpu.backends.protocol import Backend, DeviceInfo
from pytest_amdgpu.numerics.policies import DDP_TOLERANCE
from pytest_amdgpu.numerics.precision import without_tf32
from pytest_amdgpu.process.steps import Context, Step, raised
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome, failure
from pytest_amdgpu.suites.multi_gpu import collectives, script, transfers

_GLOO_ON_GPUS = ("all_reduce", "broadcast", "ddp")
"""Gloo reads other calls' GPU tensors as host memory, or refuses them, depending on its version."""


class Gpus:
    def __init__(self, backend: Backend, chosen: int) -> None:
        self._backend = backend
        listed = copy.copy(backend).describe()
        own = next(gpu for gpu in listed if gpu.index == chosen)
        self.visible = [gpu for gpu in listed if (gpu.vendor, gpu.software) == (own.vendor, own.software)]
        # Nobody trains on a discrete GPU and the processor's graphics together.
        self.team = [gpu for gpu in self.visible if gpu.integrated == own.integrated]
        self._listed = listed

    def left_out(self, taken: list[DeviceInfo]) -> list[str]:
        others = (gpu for gpu in self._listed if gpu not in taken)
        return [f"Left out, as another kind of device than the chosen one: {label(gpu)}." for gpu in others]

    def open(self, gpu: DeviceInfo) -> torch.device:
        return self._backend.open(gpu.index)

    def on(self, gpu: DeviceInfo) -> Backend:
        """For a script. It does not open the GPU, since a death in that must be charged to a check."""
        backend = copy.copy(self._backend)
        backend.device = torch.device(backend.device.type, gpu.index)
        return backend


def label(gpu: DeviceInfo) -> str:
    """Names a GPU in messages, by its index and its model."""
    return f"card {gpu.index} ({gpu.name})"


def library_for(backend: Backend, check: str) -> str:
    """Raises NotImplementedError if there is none."""
    if not torch.distributed.is_available():
        raise NotImplementedError("This torch is built without torch.distributed.")
    built = filter(torch.distributed.is_backend_available, backend.distributed_libraries())
    if not (library := next(built, "")):
        raise NotImplementedError("This torch has no library of collectives for this backend.")
    if library == "gloo" and backend.device.type != "cpu" and check not in _GLOO_ON_GPUS:
        raise NotImplementedError("This torch has only Gloo, which on GPUs does just all_reduce, broadcast and DDP.")
    return library


def loopback() -> str:
    """The name of that network interface."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(one.address == "127.0.0.1" for one in found)), "lo")


def _alone(gpus: Gpus, taken: list[DeviceInfo]) -> Outcome:
    return Outcome(status="not_applicable", detail="It needs two cards, and there is one.", notes=gpus.left_out(taken))


def _verdict(wrong: str, cause: Cause, where: str) -> Outcome:
    return failure(cause, f"{where}, {wrong}.") if wrong else Outcome(status="pass")


def plan_compute(context: Context, chosen: int, dtype: str) -> Iterator[Step]:
    """Yields a step for each visible GPU, which computes on it from this one process."""
    gpus = Gpus(context.backend, chosen)
    if len(gpus.visible) < 2:
        yield Step(partial(_alone, gpus, gpus.visible))
        return
    for gpu in gpus.visible:
        arguments = (getattr(torch, dtype),)
        step = _Transfer(context, gpus, transfers.compute, [gpu], arguments)
        yield step.planned(f"on {label(gpu)}", Cause.WRONG_VALUES, gpus.visible)


def plan_copies(context: Context, chosen: int, dtype: str) -> Iterator[Step]:
    """Yields a step for each ordered pair of GPUs, which copies from one to the other."""
    gpus = Gpus(context.backend, chosen)
    if len(gpus.team) < 2:
        yield Step(partial(_alone, gpus, gpus.team))
    for seed, (source, target) in enumerate(permutations(gpus.team, 2)):
        step = _Transfer(context, gpus, transfers.copy, [source, target], (getattr(torch, dtype), seed))
        yield step.planned(f"from {label(source)} to {label(target)}", Cause.WRONG_COPY, gpus.team)


@dataclass(frozen=True)
class _Transfer:
    context: Context
    gpus: Gpus
    check: Callable[..., str]
    between: list[DeviceInfo]
    arguments: tuple[object, ...]

    def planned(self, where: str, cause: Cause, among: list[DeviceInfo]) -> Step:
        def write_script() -> str:
            named = [self.gpus.on(gpu) for gpu in self.between]
            return script.for_one_process(f"{self.check.__name__}, {where}.", self.check, named, *self.arguments)

        def run() -> Outcome:
            try:
                with without_tf32():
                    wrong = self.check(*map(self.gpus.open, self.between), *self.arguments)
                outcome = _verdict(wrong, cause, f"{where[0].upper()}{where[1:]}")
            except Exception as error:
                outcome = raised(self.context.backend, error)
            return replace(
                outcome,
                script=write_script() if outcome.status in ("mismatch", "error") else "",
                notes=self.gpus.left_out(among),
                metrics={"cards": [gpu.index for gpu in among]},
            )

        # A kind of its own, since the supervisor skips the rest of a kind that has killed a worker.
        kind = " to ".join(str(gpu.index) for gpu in self.between)
        return Step(run, "cards", kind, lambda: where, script=write_script)


def plan_survey(context: Context, chosen: int, check: str, dtype: str, seconds: float) -> Iterator[Step]:
    """Gives the cell's verdict if no ranks can be started. If they can, gives facts: the GPUs, library and script."""

    def survey() -> Outcome:
        gpus = Gpus(context.backend, chosen)
        if len(gpus.team) < 2:
            return _alone(gpus, gpus.team)
        library = library_for(context.backend, check)
        return Outcome(
            status=None,
            metrics={"cards": [gpu.index for gpu in gpus.team], "library": library},
            notes=gpus.left_out(gpus.team),
            script=script.for_ranks(check, dtype, [gpus.on(gpu) for gpu in gpus.team], library, loopback(), seconds),
        )

    yield Step(survey)


def plan_joining(context: Context, library: str, file: str, rank: int, world: int) -> Iterator[Step]:
    """Yields the step in which this worker joins the process group."""

    def join() -> Outcome:
        collectives.join(library, file, rank, world, context.backend.device, loopback())
        return Outcome(status="pass")

    yield Step(join, prepare=lambda: f"joining the group as rank {rank}")


def plan_on_rank(context: Context, check: str, dtype: str) -> Iterator[Step]:
    """Yields this rank's step of a collective, or of DistributedDataParallel training."""
    device, rank = context.backend.device, torch.distributed.get_rank()

    def run() -> Outcome:
        if check != "ddp":
            wrong = collectives.check_collective(check, device, getattr(torch, dtype))
            return _verdict(wrong, Cause.WRONG_COLLECTIVE, f"On rank {rank}")
        with without_tf32():
            return _verdict(
                collectives.check_ddp(device, DDP_TOLERANCE), Cause.WRONG_DISTRIBUTED_STEP, f"On rank {rank}"
            )

    def prepare() -> str:
        if check == "ddp":  # DDP imports it, which takes long enough to look like a hang
            importlib.import_module("torch._dynamo")
        return f"{check} on rank {rank}"

    yield Step(run, prepare=prepare)
