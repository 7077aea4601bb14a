"""Remembers which cells have reset or hung the GPU in a run, so that no work of their kind is sent to it again.

A cell that resets the GPU leaves some tags behind, and a later cell is left out if it has one of them.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import msgspec

from pytest_amdgpu.process.gpu_faults import RESET_METRIC
from pytest_amdgpu.process.shared_answers import SharedAnswers
from pytest_amdgpu.results.catalogue import BASE_FAMILIES
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import SKIPPED_AS_KNOWN, Cell, CellKey
from pytest_amdgpu.results.findings.kernels import model_roles, short_name, stem
from pytest_amdgpu.results.gate import Gate

_TOPIC = "resets"
_RESET_CODES = {cause.code for cause in (Cause.GPU_HANG, Cause.HUNG, Cause.MACHINE_DOWN)}
_SAME_LIBRARY = {
    "convolution": r"conv(_transpose)?\dd|convolution",
    "attention": r"(scaled_dot_product_)?attention(\.\w+)?",
    "matrix product": r"(add|badd)?b?mm(\.\w+)?|matmul|__rmatmul__|linear",
}
"""Ops that reach the same kernels."""
_LIKELY_IN_A_MODEL = {"layer convolution", "layer attention"}
"""A model's reset names no op. These have its longest kernels."""
_MODELS_DTYPES = ("float32", "float16", "bfloat16")
_ORDINARY_CASES = {*((family, "") for family in BASE_FAMILIES), ("shapes", "realistic")}


class _Reset(msgspec.Struct):
    cell_id: str
    tags: set[str]


class ResetLog:
    """Shares a run's GPU resets among its processes, and says which cells to leave out because of them."""

    def __init__(self, shared: SharedAnswers, resumed: Callable[[], Iterable[Cell]]) -> None:
        """`resumed` gives the cells of the run that this one goes on with, which are known only once it has begun."""
        self._shared, self._resumed = shared, resumed

    @cached_property
    def _earlier(self) -> list[_Reset]:
        return [_Reset(cell.id, _tags_left_by(cell)) for cell in self._resumed() if shows_a_reset(cell)]

    def note(self, cell: Cell) -> None:
        self._shared.post(_TOPIC, msgspec.json.encode(_Reset(cell.id, _tags_left_by(cell))))

    def lock_for(self, key: CellKey) -> AbstractContextManager[object]:
        """Keeps other xdist workers from starting an op's next dtype before this one's result is known."""
        return self._shared.lock(_op_tag(key.name)) if key.traits.is_catalogue else nullcontext()

    def left_out(self, key: CellKey, gate: Gate) -> Cell | None:
        """The result of a cell that must not run, or None if it may."""
        posted = (msgspec.json.decode(line, type=_Reset) for line in self._shared.posted(_TOPIC))
        culprit = next((reset.cell_id for reset in (*self._earlier, *posted) if reset.tags & _tags_of(key)), None)
        if culprit is None:
            return None
        detail = (
            f"Left out, since the GPU hung or was reset in {culprit}, which is work of the same kind. "
            "To try it anyway, give this test's id to --amd-rerun."
        )
        # A baseline that tolerates the hang tolerates this too, or its gate could never pass.
        is_known = gate.updating or culprit in gate.entries
        return key.cell("not_run", detail=detail, metrics={SKIPPED_AS_KNOWN: "reset"} if is_known else {})


def shows_a_reset(cell: Cell) -> bool:
    """Whether the GPU hung or was reset while a cell was measured."""
    return RESET_METRIC in cell.metrics or any(problem.code in _RESET_CODES for problem in cell.problems)


def _tags_of(key: CellKey) -> set[str]:
    """What kinds of work a cell is, in any dtype and phase. A `layer` is an op at the sizes of real models."""
    first_word = key.name.partition(".")[0]
    if key.traits.is_catalogue or key.traits.searches:
        return {_op_tag(key.name)}
    if key.traits.is_single_op:
        return {_layer_tag(first_word)}
    if key.traits.runs_workloads:
        kernels = model_roles().get(first_word, frozenset())
        return {f"workload {first_word if kernels else key.name}", *(_layer_tag(stem(kernel)) for kernel in kernels)}
    if key.traits.is_users:  # all the parameters of one test
        return {f"test {key.name.partition('[')[0]}"}
    return {f"{key.suite} {'collective' if first_word == 'collective' else key.name}"}


def _tags_left_by(cell: Cell) -> set[str]:
    tags = _tags_of(CellKey.parse(cell.id))
    if cell.traits.runs_workloads:
        return {tag for tag in tags if tag.startswith("workload") or tag in _LIKELY_IN_A_MODEL}
    hung_cases = {(problem.family, problem.kind) for problem in cell.problems if problem.code in _RESET_CODES}
    # What hangs on an edge case, or in a rare dtype, says nothing about models.
    if cell.traits.is_catalogue and cell.dtype in _MODELS_DTYPES and hung_cases & _ORDINARY_CASES:
        tags.add(_layer_tag(cell.name))
    return tags


def _op_tag(op: str) -> str:
    return f"op {_kind(op)}"


def _layer_tag(op: str) -> str:
    return f"layer {_kind(op)}"


def _kind(op: str) -> str:
    name = short_name(op)
    return next((kind for kind, pattern in _SAME_LIBRARY.items() if re.fullmatch(pattern, name)), name)
