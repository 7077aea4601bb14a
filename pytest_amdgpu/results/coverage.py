"""What a release can measure, so that what a later one adds does not gate until the baseline is updated."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import msgspec
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.results.document import Cell, Problem, RunInfo
from pytest_amdgpu.results.summary import kind_label

ADDED_KINDS = {
    "layout: heads swapped": "0.2.0",
    "arguments: *, where it matters": "0.2.0",
    "arguments: output_padding": "0.2.0",
    "arguments: posinf": "0.2.0",
    "arguments: neginf": "0.2.0",
}
"""The kinds of case that an existing family gained, each with the release that brought it."""


class Coverage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A set of ops, dtypes and kinds of case that a release can measure."""

    names: frozenset[str] = frozenset()
    """Of curated cells, as `suite/name`."""
    dtypes: frozenset[str] = frozenset()
    cases: frozenset[str] = frozenset()
    """Families; globs for the kinds of case that were added to a family later; and sorts of users' tests."""

    def __sub__(self, other: "Coverage") -> "Coverage":
        return Coverage(self.names - other.names, self.dtypes - other.dtypes, self.cases - other.cases)

    def includes_cell(self, cell: Cell) -> bool:
        if cell.traits.is_users:  # only its fallbacks are news, since a test that fails has always failed the run
            return cell.category in self.cases and cell.status == "pass"
        return f"{cell.suite}/{cell.name}" in self.names or cell.dtype in self.dtypes


def includes_problem(cases: frozenset[str], problem: Problem) -> bool:
    """Whether a problem comes from one of these families or kinds of case."""
    kind = kind_label(problem.family, problem.kind)
    return problem.family in cases or any(fnmatchcase(kind, pattern) for pattern in cases)


def release_of(run: RunInfo) -> Version | None:
    """Returns the version of this tool that made a run, or None if that is not a valid version."""
    try:
        return Version(run.tool_version)
    except InvalidVersion:
        return None


def cases_added(old: RunInfo, new: RunInfo) -> frozenset[str]:
    """The families and kinds of case that the new run tried, and the old one did not."""
    families = frozenset(new.families) - frozenset(old.families or new.families)
    then, now = release_of(old), release_of(new)
    return families | {kind for kind, release in ADDED_KINDS.items() if then and now and then < Version(release) <= now}


@cache
def first_coverage() -> Coverage:
    """That of release 0.1.0. A baseline lists only what its writer had beyond this."""
    return msgspec.json.decode(Path(__file__).with_name("first_coverage.json").read_bytes(), type=Coverage)
