"""Shrinks a layer to what a device can hold, and can compute in good time."""

import math
from collections.abc import Callable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.suites.kernels.shapes import AnyShape

_RUNG = 8


class Budget(msgspec.Struct, frozen=True):
    """The most arithmetic and memory that one call may take."""

    flops: float
    activations: float
    parameters: float
    """Both in elements. They bound the host's work too, which reads every one."""
    memory_bytes: float = math.inf
    first_flops: float = math.inf
    """So little that even a kernel which is hundreds of times too slow ends within seconds."""
    searched_flops: float = math.inf
    """The most in one pass, where the library's search launches its slowest kernel too."""


class Work(msgspec.Struct, frozen=True):
    """One call: the forward pass, and perhaps the backward one after it."""

    shape: AnyShape
    dtype: str
    backward: bool

    @property
    def flops(self) -> int:
        return self.shape.flops() * self._passes

    @property
    def bytes_moved(self) -> int:
        return self.shape.elements() * self._item_bytes * self._passes

    @property
    def scratch_bytes(self) -> int:
        return self.shape.scratch() * self._item_bytes * (2 if self.backward else 1)

    @property
    def memory_bytes(self) -> int:
        """Peak device memory of the call, including the buffers that we pre-fill or that a kernel copies to."""
        return self.shape.elements() * self._item_bytes * (4 if self.backward else 2) + self.scratch_bytes

    @property
    def _passes(self) -> int:
        return 3 if self.backward else 1

    @property
    def _item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


def fitted(work: Work, budget: Budget) -> tuple[Work, list[str]]:
    """Shrinks a layer until it is within the budget, and returns it with notes on what gave way and why."""
    in_memory = _shrunk(work, lambda trial: trial.memory_bytes <= budget.memory_bytes, choosing_too=True)
    held = _shrunk(
        in_memory, lambda trial: trial.shape.parameters() <= budget.parameters, free=False, choosing_too=True
    )

    def is_quick(trial: Work) -> bool:
        return trial.flops <= budget.flops and trial.shape.elements() - trial.shape.parameters() <= budget.activations

    in_time = _shrunk(held, is_quick)
    safe = _shrunk(in_time, lambda trial: trial.shape.flops() <= budget.searched_flops, choosing_too=True)
    steps = (
        (work, in_memory, "to fit a quarter of the device's memory"),
        (in_memory, in_time, "to save time"),
        (in_time, safe, "so that MIOpen's search can't reset the GPU (MIOPEN_FIND_MODE=FAST skips the search)"),
    )
    return safe, [shrinking_note(*step) for step in steps if step[0] != step[1]]


def rungs(work: Work, budget: Budget) -> list[Work]:
    """Smaller calls that lead up to this one, so that a very slow kernel shows before it takes minutes."""
    ladder = [work]
    while ladder[0].flops > budget.first_flops:
        smaller = _eighth(ladder[0])
        if smaller.flops * 2 > ladder[0].flops:
            break
        ladder.insert(0, smaller)
    return ladder


def _eighth(work: Work) -> Work:
    return _shrunk(work, lambda trial: trial.flops * _RUNG <= work.flops, choosing_too=True)


def smallest(work: Work) -> Work:
    """Shrinks every size of a layer to its least value."""
    return _shrunk(work, lambda trial: False, choosing_too=True)


def shrinking_note(before: Work, after: Work, why: str) -> str:
    """Words which sizes were reduced, and whether that may change the kernel."""
    old, new = msgspec.structs.asdict(before.shape), msgspec.structs.asdict(after.shape)
    changes = [f"{name} from {_text(old[name])} to {_text(new[name])}" for name in old if old[name] != new[name]]
    kept = all(old[name] == new[name] for name in before.shape.CHOOSING if name not in before.shape.FREE)
    return f"Shrunk {why}: {', '.join(changes)}.{'' if kept else ' A library may choose another kernel for this.'}"


def _text(size: int | tuple[int, ...]) -> str:
    return "x".join(map(str, size)) if isinstance(size, tuple) else str(size)


def _shrunk(work: Work, fits: Callable[[Work], bool], free: bool = True, choosing_too: bool = False) -> Work:
    for least in (work.shape.FREE if free else {}, work.shape.CHOOSING if choosing_too else {}):
        while not fits(work) and (halves := list(_halves(work.shape, least))):
            work = replace(work, shape=max(halves, key=lambda half: half[0])[1])
    return work


def _halves(shape: AnyShape, least: Mapping[str, int]) -> Iterator[tuple[float, AnyShape]]:
    """Each way to halve one size, with how far that size is above its least."""
    for name, bound in least.items():
        value = getattr(shape, name)
        sizes = list(value) if isinstance(value, tuple) else [value]
        size = max(sizes)
        if (half := (size + 1) // 2) >= bound and half < size:
            sizes[sizes.index(size)] = half
            yield size / bound, replace(shape, **{name: tuple(sizes) if isinstance(value, tuple) else half})
