"""The shape of matrix.json."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from pytest_amdgpu.results.suites import Suite, suite_named

FORMAT_VERSION = 1

Status = Literal[
    "pass", "mismatch", "leak", "slow", "unsupported", "error", "crash", "timeout", "not_applicable", "not_run"
]
Placement = Literal["device", "fallback", "unknown"]
Evidence = Literal["amd-hardware", "other-hardware", "software", "simulated", "predicted", "unknown"]
Culprit = Literal["device", "pytorch"]
Phase = Literal["forward", "backward", "optimizer", "inference", "training", "test"]

WORST_FIRST: tuple[Status, ...] = (
    "crash",
    "timeout",
    "mismatch",
    "leak",
    "error",
    "slow",
    "not_run",
    "unsupported",
    "pass",
    "not_applicable",
)
FAILING: frozenset[Status] = frozenset({"crash", "timeout", "mismatch", "leak", "error", "slow", "not_run"})


def worst(statuses: Iterable[Status]) -> Status:
    """Picks the most serious of some statuses."""
    return min(statuses, key=WORST_FIRST.index)


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """The cases of one kind, in one cell, that went wrong in the same way."""

    family: str
    kind: str
    status: Status
    cause: str
    """What went wrong, without sizes or values, so that equal causes in different cells compare equal."""
    count: int
    origin: Culprit = "device"
    """`pytorch` for a known fault of PyTorch's own."""
    known_fault: str = ""
    """That fault's id."""
    code: str = ""
    """The cause, as one of the stable codes in `causes.py`."""
    statement: str = ""
    """In a user's own test, the source of the statement that failed."""
    trigger: str = ""
    """Among an op's own samples, what these have and those that pass lack, such as `empty` or `keepdim=True`.
    From the search it is a clause, such as `the filter is 1 x 1`."""
    lengths: tuple[int, int] | None = None
    """If only long inputs fail: the longest axis that passed, and the shortest beyond it that failed."""
    max_rel_error: float = 0.0
    """The largest relative error among these cases, if it was measured. 1e300 stands for a wrong NaN or infinity."""
    decides: bool = False
    """The cell's `detail` and `script` are of one of these cases."""
    detail: str = ""
    """With `script`, an example of a second fault in the cell, which the cell's own would not show."""
    script: str = ""


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """One op or workload, in one dtype and one phase."""

    id: str
    suite: str
    name: str
    dtype: str
    phase: Phase
    status: Status
    placement: Placement = "unknown"
    category: str = ""
    cases: dict[Status, int] = {}
    families: dict[str, dict[Status, int]] = {}
    problems: list[Problem] = []
    aten_ops: list[str] = []
    fallback_ops: list[str] = []
    detail: str = ""
    hint: str = ""
    """The known cause of the error in `detail`, and its fix."""
    notes: list[str] = []
    """What did not decide the status, such as a crash that did not recur."""
    flaky: bool = False
    metrics: dict[str, Any] = {}
    script: str = ""
    """A standalone Python program that reproduces the failure."""

    @property
    def traits(self) -> Suite:
        """The properties of its suite."""
        return suite_named(self.suite)

    @property
    def is_of_a_named_model(self) -> bool:
        """Whether it measures a model that the user named. No curated workload has a colon in its name."""
        return self.traits.takes_named_models and ":" in self.name


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """What was measured. It holds no user names, host names or paths."""

    backend: str
    device_name: str
    torch: str
    device: str = ""
    vendor: str = ""
    arch: str = ""
    driver: str = ""
    memory_bytes: int | None = None
    os: str = ""
    python: str = ""
    versions: dict[str, str] = {}
    """The backend's own packages and runtimes."""
    profile: str = ""
    """For a prediction, the measurements that it was made from."""
    real_arch: str = ""
    """The GPU's own gfx target. `arch` is the one that the runtime takes it for."""
    settings: dict[str, str] = {}
    """The variables and flags that choose kernels."""
    computes_nothing: bool = False
    """The device accepts or refuses each call as a real one would, but leaves the results unwritten."""


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    """How the matrix was made."""

    tool_version: str = ""
    started: str = ""
    seconds: float = 0.0
    depth: str = ""
    families: list[str] = []
    shard: str = ""
    """`I/N`, if this is one part of a run."""
    plan: str = ""
    """A digest of the cells that all parts together were to measure."""
    options: dict[str, str] = {}
    """The other options that the results depend on, by their flags."""
    arguments: str = ""
    """A digest of a checked program's arguments, with their secrets masked."""


class Matrix(msgspec.Struct, frozen=True, kw_only=True):
    """The results of one run on one device."""

    format_version: int = FORMAT_VERSION
    complete: bool
    evidence: Evidence
    environment: Environment
    run: RunInfo = RunInfo()
    uncatalogued_ops: list[str] = []
    """OpInfo entries of this torch that the catalogue lacks, and that were therefore not tested."""
    witnessed: bool = False
    """Whether known issues' signatures decided its problems' origins. If not, those are inferred when it is read."""
    cells: list[Cell]


OVER_BUDGET = "over_budget"
"""Among the metrics of a cell that --amd-budget left out."""
SKIPPED_AS_KNOWN = "skipped_as_known"
"""Among the metrics of a cell that was left out because it is known to crash or hang."""
PARTLY = "takes_ordinary_calls"
"""Among the metrics of a cell, on a device that computes nothing, in which only some calls were turned down."""
NON_FINITE_ERROR = 1e300
"""The relative error of a wrong NaN or infinity, since JSON has neither."""


class CellKey(msgspec.Struct, frozen=True):
    """Names a cell before it has a result."""

    suite: str
    name: str
    dtype: str
    phase: Phase

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.name}/{self.dtype}/{self.phase}"

    @property
    def traits(self) -> Suite:
        """The properties of its suite."""
        return suite_named(self.suite)

    @classmethod
    def parse(cls, cell_id: str) -> "CellKey":
        suite, rest = cell_id.split("/", 1)
        name, dtype, phase = rest.rsplit("/", 2)
        return msgspec.convert({"suite": suite, "name": name, "dtype": dtype, "phase": phase}, cls)

    def cell(self, status: Status, **fields: Any) -> Cell:
        return Cell(id=self.id, **msgspec.structs.asdict(self), status=status, **fields)


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema that matrix.json follows."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Matrix)}
