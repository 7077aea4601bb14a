"""Words what is predicted for the user's tests."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.document import Cell, Matrix
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.results.metrics import BLOCKED, CLEAR, FALLS_BACK, UNKNOWN, VERDICTS, TargetPrediction
from pytest_amdgpu.results.outcomes import Outcome

_MOST_CLEAR_LISTED, _MOST_EXPLAINED_ONE_BY_ONE = 20, 3

Row = tuple[str, str, list[str]]
"""A name, its verdict, and the reasons."""


class Reason(msgspec.Struct, frozen=True):
    """One cause of a prediction, with all the ops and lines that have it."""

    verdict: str
    cause: str
    """What the subjects have in common, such as "would run on the CPU"."""
    workaround: str
    subjects: dict[str, str]
    """Ops, dtypes or modes, each with the sentence that says it of that one alone."""
    calls: int
    """0 for what is no call, such as a requirement."""
    places: tuple[str, ...]
    tests: tuple[str, ...] = ()

    def __str__(self) -> str:
        first, *others = self.subjects.values()
        what = f"{listed(list(self.subjects), 4)} {self.cause}" if others else first
        tests = f" in {counted(len(self.tests), 'test')}" if self.tests else ""
        workaround = f" Workaround: {self.workaround}" if self.workaround else ""
        calls = f"{counted(self.calls, 'call')}{tests}" if self.calls else tests.strip()
        return f"{what} ({f'{calls}, from' if calls else 'at'} {listed(self.places, 2)}).{workaround}"


def by_cause(reasons: Iterable[Reason]) -> list[Reason]:
    """Joins those that have the same cause and workaround. Blockers come first, in the order in which they were met."""
    groups: dict[tuple[str, str, str], list[Reason]] = {}
    for reason in sorted(reasons, key=lambda reason: VERDICTS.index(reason.verdict)):
        groups.setdefault((reason.verdict, reason.cause, reason.workaround), []).append(reason)
    return [
        Reason(
            *shared,
            subjects={subject: text for reason in group for subject, text in reason.subjects.items()},
            calls=sum(reason.calls for reason in group),
            places=tuple(dict.fromkeys(place for reason in group for place in reason.places)),
            tests=tuple(dict.fromkeys(test for reason in group for test in reason.tests)),
        )
        for shared, group in groups.items()
    ]


def verdicts(matrix: Matrix) -> list[Row]:
    """Lists each predicted test with its verdict and reasons, the worst first."""
    predicted = [cell for cell in matrix.cells if cell.metrics.get("prediction") in VERDICTS]
    rows = [(cell.name, cell.metrics["prediction"], cell.metrics.get("reasons", [])) for cell in predicted]
    return sorted(rows, key=lambda row: VERDICTS.index(row[1]))


def unexplained(found: Sequence[Finding], matrix: Matrix) -> list[Finding]:
    """The findings that the list of predictions does not give already."""
    predicted = {cell.id for cell in matrix.cells if cell.metrics.get("prediction") in (BLOCKED, FALLS_BACK)}
    return [finding for finding in found if not predicted.issuperset(finding.cells)]


def summary(matrix: Matrix) -> list[str]:
    """A few tests are explained one by one. More get one list by cause, which stays short however many they are."""
    rows = verdicts(matrix)
    reasons = [
        msgspec.convert({**cause, "tests": [cell.name]}, Reason)
        for cell in matrix.cells
        for cause in cell.metrics.get("causes", ())
    ]
    if not reasons or sum(bool(said) for _, _, said in rows) <= _MOST_EXPLAINED_ONE_BY_ONE:
        return lines(rows, matrix.environment.profile) if rows else []
    text, causes = [_counts(rows, matrix.environment.profile)], by_cause(reasons)
    for verdict in VERDICTS:
        if names := [name for name, found, _ in rows if found == verdict]:
            text.append(f"  {verdict}: {listed(names)}")
        elif any(reason.verdict == verdict for reason in causes):
            text.append(f"  {verdict}, besides:")
        text += [f"      {reason}" for reason in causes if reason.verdict == verdict]
    return text


def lines(rows: Sequence[Row], profile: str) -> list[str]:
    """Words the totals of a prediction, and then the tests that are worth listing."""
    clear = sum(verdict == CLEAR for _, verdict, _ in rows)
    text = [_counts(rows, profile)]
    for name, verdict, reasons in rows:
        if verdict != CLEAR or reasons or clear <= _MOST_CLEAR_LISTED:
            text += [f"  {verdict}: {name}", *(f"      {reason}" for reason in reasons)]
    return text


def headline_for_target(cell: Cell, usual: str) -> str:
    """A program's verdict on a ROCm target, which is never a pass."""
    if "targets" not in cell.metrics:
        return usual
    found: TargetPrediction = cell.metrics["targets"][0]
    if found["prediction"] == BLOCKED or usual == "PASSED" or cell.status == "not_run":
        return f"{found['prediction'].upper()} on {found['target']}"
    return usual


def rows_for_target(cell: Cell, usual: dict[str, list[str]]) -> dict[str, list[str]]:
    """The first rows of a program's report. The reasons take the place of the error, if they explain it."""
    found: TargetPrediction = cell.metrics["targets"][0]
    causes = msgspec.convert(cell.metrics["causes"], list[Reason])
    rows = {"Target": [_assumptions(found)], **usual}
    if found["prediction"] == BLOCKED or cell.status == "not_run":
        rows = {label: texts for label, texts in rows.items() if label not in ("Blocker", "Error")}
    for label, verdict in (("Blocker", BLOCKED), ("Unknown", UNKNOWN), ("Warning", CLEAR)):
        rows.setdefault(label, []).extend(str(cause) for cause in causes if cause.verdict == verdict)
    return rows | {"Fit": [f"{_fit(found)}, without the runtime's own use."]}


def warnings_for_target(outcomes: Iterable[Outcome]) -> list[str]:
    """Lists the warnings for a program that got no verdict, since they may say why it kept off the GPU."""
    causes = (cause for each in outcomes if "targets" in each.metrics for cause in each.metrics["causes"])
    return [str(reason) for reason in msgspec.convert(list(causes), list[Reason]) if reason.verdict == CLEAR]


def _assumptions(found: TargetPrediction) -> str:
    triton = f" and Triton {found['triton']}" if found["triton"] else ""
    return f"{found['card']} ({found['arch']}) on {found['system']}, assuming {found['build']}{triton}."


def _fit(found: TargetPrediction) -> str:
    peak = f"{found['peak_bytes'] / 2**30:,.1f} GiB" if found["peak_bytes"] >= 2**30 / 10 else "under 0.1 GiB"
    return f"Its tensors held {peak} of the card's {found['memory_bytes'] >> 30} GiB"


def table_of_targets(cells: Sequence[Cell], width: int) -> list[str]:
    """A column for each target and a row for each test, then the reasons, each with the targets that have it."""
    every: list[tuple[str, TargetPrediction]] = [(c.name, x) for c in cells for x in c.metrics.get("targets", ())]
    targets = {each["target"]: each for _, each in every}
    found = {(name, each["target"]): each["prediction"] for name, each in every}
    names = shown = list(dict.fromkeys(name for name, _ in every))
    if len(names) > _MOST_CLEAR_LISTED:
        shown = list(dict.fromkeys(name for name, each in every if each["prediction"] != CLEAR))
    first, column = max(map(len, shown), default=0) + 2, max(map(len, [CLEAR, *targets])) + 2
    at_once, text = max((width - first) // column, 2), []
    for start in range(0, len(targets) if shown else 0, at_once):
        some = list(targets)[start : start + at_once]
        rows = [["", *some], *([name, *(found.get((name, x), "not run") for x in some)] for name in shown)]
        text += [*((row[0].ljust(first) + "".join(x.ljust(column) for x in row[1:])).rstrip() for row in rows), ""]
    if len(shown) < len(names):
        text += [f"{counted(len(names) - len(shown), 'test')}: {CLEAR} on any target that ran them.", ""]
    reasons: dict[str, dict[str, None]] = {}
    for _, each in sorted(every, key=lambda pair: VERDICTS.index(pair[1]["prediction"])):
        for reason in each["reasons"]:
            reasons.setdefault(reason, {})[each["target"]] = None
    text += [f"{', '.join(where)}: {reason}" for reason, where in reasons.items()]
    return [*text, *([""] if reasons else []), *(f"{name} is {_assumptions(each)}" for name, each in targets.items())]


def _counts(rows: Sequence[Row], profile: str) -> str:
    counts = Counter(verdict for _, verdict, _ in rows)
    return f"Predicted from {profile}: {', '.join(f'{count:,} {verdict}' for verdict, count in counts.items())}"
