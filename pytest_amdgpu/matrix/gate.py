"""Judges cells against a baseline, and their speed against an earlier run's."""

import msgspec

from pytest_amdgpu.matrix.baseline import Entry
from pytest_amdgpu.matrix.document import FAILING, Cell, Environment, Matrix
from pytest_amdgpu.matrix.origins import device_failures, only_pytorch_fails
from pytest_amdgpu.matrix.regressions import is_better, is_worse, new_fallbacks
from pytest_amdgpu.matrix.speeds import SLOWER, compare_speeds
from pytest_amdgpu.matrix.support import lacks

SKIPPED_AS_KNOWN = "skipped_as_known"
"""The metric of a cell that was left out on purpose."""
# Rounds within one process agree more closely than two processes do.
_LEAST_SLOWDOWN = 1.2


class Speeds(msgspec.Struct, frozen=True):
    """The rounds' times in an earlier run, by cell."""

    device: str
    depth: str
    rounds: dict[str, list[float]]

    @classmethod
    def of(cls, matrix: Matrix) -> "Speeds":
        timed = {cell.id: rounds for cell in matrix.cells if (rounds := _rounds(cell))}
        return cls(device_label(matrix.environment), matrix.run.depth, timed)


def _rounds(cell: Cell) -> list[float]:
    """Per sample, so that a changed batch size compares too."""
    rounds, size = cell.metrics.get("round_seconds"), cell.metrics.get("batch_size", 1)
    if cell.status != "pass" or not isinstance(rounds, list):
        return []
    sound = all(isinstance(number, int | float) and number > 0 for number in (*rounds, size))
    return [seconds / size for seconds in rounds] if sound else []


def device_label(environment: Environment) -> str:
    return f"{environment.device_name} ({environment.backend})"


class Gate(msgspec.Struct, frozen=True):
    name: str = ""
    """The baseline's file; empty if there is none."""
    entries: dict[str, Entry] = {}
    updating: bool = False
    speeds: Speeds | None = None
    strict: bool = False
    """Whether PyTorch's own known faults count against a cell."""

    def excuses(self, cell: Cell) -> bool:
        """Whether a failure is PyTorch's alone, and so expected. In a user's own test it never is."""
        return not self.strict and cell.suite != "models" and only_pytorch_fails(cell)

    def regression(self, cell: Cell) -> str:
        """How a cell has got worse; "" if it has not."""
        if not self.name or SKIPPED_AS_KNOWN in cell.metrics:
            return ""
        if cell.status == "not_run":
            return "it was planned, and did not run"
        if self.updating:
            return ""
        entry = self.entries.get(cell.id)
        if entry is None and cell.status in FAILING and not self.excuses(cell):
            return f"{cell.status}, and not in {self.name}"
        entry = entry or Entry(cell.status, "device", lacks=lacks(cell))
        changes = []
        if cell.status not in entry.statuses and any(is_worse(old, cell.status) for old in entry.statuses):
            changes.append(f"{cell.status}, where {self.name} has {' or '.join(entry.statuses)}")
        elif entry.known_faults and (own := device_failures(cell)):
            changes.append(f"{own[0].status} of the device's own, where {self.name} has only PyTorch's known faults")
        lost = [kind for kind in lacks(cell) if kind not in entry.lacks]
        if lost and "pass" in entry.statuses and "unsupported" not in entry.statuses:
            changes.append(f"no longer supports {', '.join(lost)}, which {self.name} has as passing")
        if ops := new_fallbacks(entry.placement, entry.fallback_ops, cell):
            changes.append(f"new CPU fallback {', '.join(ops)}, not in {self.name}")
        return "; ".join(changes)

    def tolerates(self, cell: Cell) -> bool:
        return bool(self.name) and (self.updating or cell.id in self.entries) and not self.regression(cell)

    def improvement(self, cell: Cell) -> str:
        entry = self.entries.get(cell.id)
        if entry is None or self.regression(cell):
            return ""
        if all(is_better(old, cell.status) for old in entry.statuses):
            return f"{cell.status}, was {' or '.join(entry.statuses)}"
        if entry.placement == "fallback" and cell.status == "pass" and cell.placement != "unknown":
            gone = [op for op in entry.fallback_ops if op not in cell.fallback_ops]
            if gone or cell.placement == "device":
                return f"no longer falls back{': ' if gone else ''}{', '.join(gone)}"
        return ""

    def allowed_fallbacks(self, cell_id: str) -> list[str]:
        entry = self.entries.get(cell_id)
        if self.updating:
            return ["*"]
        return (entry.fallback_ops or ["*"]) if entry and entry.placement == "fallback" else []

    def known_death(self, cell_id: str) -> str:
        """The status of a cell that is known to do nothing but crash or hang."""
        entry = self.entries.get(cell_id)
        return " or ".join(entry.statuses) if entry and set(entry.statuses) <= {"crash", "timeout"} else ""

    def why_speed_is_not_gated(self, environment: Environment, depth: str) -> str:
        if self.speeds and self.speeds.device != device_label(environment):
            return f"the earlier run was on {self.speeds.device}"
        if self.speeds and (self.speeds.depth == "quick") != (depth == "quick"):
            return f"the earlier run's depth was {self.speeds.depth}, which has other sizes"
        return ""

    def slowdown(self, cell: Cell) -> str:
        earlier, now = self.speeds and self.speeds.rounds.get(cell.id), _rounds(cell)
        if not earlier or not now:
            return ""
        speedup, verdict = compare_speeds(earlier, now)
        if verdict == SLOWER and 1 / speedup > _LEAST_SLOWDOWN:
            return f"{1 / speedup:.2f} times as slow as in the earlier run, in every round"
        return ""
