"""Joins what a program's processes have found into one verdict and one cell."""

from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from pytest_amdgpu.checks import placement
from pytest_amdgpu.checks.callers import UNKNOWN_PLACE
from pytest_amdgpu.program import messages as m
from pytest_amdgpu.program.running import Result
from pytest_amdgpu.report import mapped_calls
from pytest_amdgpu.report.text import counted
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import FAILING, Cell, CellKey
from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.results.metrics import BLOCKED, VERDICTS
from pytest_amdgpu.results.outcomes import Outcome, to_cell


@dataclass(frozen=True)
class Verdict:
    """What `check` concludes about a program, from all of its processes."""

    result: Result
    lead: m.Seen
    """The process that has made the most steps, whose memory and speed are reported."""
    coverage: m.Coverage
    outcomes: list[Outcome]
    nothing_checked: str
    """Why there is no verdict, as it follows "the program". Empty if there is one."""

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status in FAILING and outcome.status != "not_run"]

    def cell(self, key: CellKey, notes: list[str]) -> Cell:
        if self.nothing_checked:
            failure = self.result.ending.failure and self.outcomes[-1]
            detail = failure.detail if failure else f"The program {self.nothing_checked}"
            return key.cell("not_applicable", detail=detail, notes=notes)
        said = [f"{x.family.capitalize()}: {x.detail}" for x in self.outcomes if x.detail and x.family != m.ENDING]
        return to_cell(key, [Outcome(status=None, notes=said + notes), *self.outcomes])


def judge(result: Result, allowed_fallbacks: list[str] | None) -> Verdict:
    """Reaches the verdict on a program's run. If there is a list of allowed fallbacks, any other fails."""
    users = [seen for seen in result.processes if seen.used_device]
    lead = max(
        users or result.processes or [m.Seen(0, True)], key=lambda x: (x.steps > 0, m.UNITS.index(x.unit), x.steps)
    )
    coverage = sum((seen.coverage for seen in result.processes), m.Coverage())
    found = [outcome for family in m.SECTIONS for outcome in _of_family(family, [lead, *users], result, coverage)]
    predictions = [x for seen in (lead, *users) for x in seen.outcomes if "prediction" in x.metrics]
    prediction = sorted(predictions, key=lambda x: VERDICTS.index(x.metrics["prediction"]))[:1]
    outcomes = [
        *sorted([*found, _fallbacks(result, allowed_fallbacks)], key=lambda x: m.SECTIONS.index(x.family)),
        *prediction,
        _coverage(result, coverage),
        _ending(result, lead, is_blocked=any(x.metrics["prediction"] == BLOCKED for x in prediction)),
    ]
    has_found_any = any(outcome.status in FAILING for outcome in outcomes[:-1])
    is_evident = result.ending.culprit in ("device", "tool") or result.ending.how == "refused"
    reason = "" if has_found_any or is_evident else _why_nothing_was_checked(result, coverage, bool(users))
    return Verdict(result, lead, coverage, outcomes, reason)


def _of_family(family: str, processes: list[m.Seen], result: Result, coverage: m.Coverage) -> list[Outcome]:
    """Each kind of failure once, from whichever process has it. With none, what the first process says."""
    every = [outcome for seen in processes for outcome in seen.outcomes if outcome.family == family]
    failures = {(x.kind, x.code, x.cause): x for x in reversed(every) if x.status in FAILING}
    remarks = [x for x in every if x.notes and x.status is None and not x.detail]
    if failures or not result.request.checks_values or family not in (m.WRONG_OPS, m.COMPILED):
        return [*(reversed(failures.values()) if failures else [x for x in every if x.detail][:1]), *remarks]
    if family == m.WRONG_OPS:
        return [Outcome(status="pass", detail=f"None, in {counted(coverage.checked, 'distinct call')}.", family=family)]
    detail = f"The same as in eager mode, in {counted(coverage.compared_graphs, 'comparison')}."
    return [Outcome(status="pass", detail=detail, family=family)] if coverage.compared_graphs else []


def _fallbacks(result: Result, allowed: list[str] | None) -> Outcome:
    calls: Counter[tuple[str, str]] = Counter()
    for seen in result.processes:
        calls.update({(op, line): count for op, line, count in seen.fallbacks})
    # Under a dispatch mode, an op's warning comes only after the profiler has named it without its overload.
    warned = {(placement.kernel_name(op), line) for op, line in calls if not op.endswith(".*")}
    for op, line in [site for site in calls if site[0].endswith(".*")]:
        if (placement.kernel_name(op), line) in warned:
            del calls[op, line]
    known = {placement.kernel_name(op) for op, _ in calls}
    printed = result.announced_fallbacks.items()
    calls.update({(op, UNKNOWN_PLACE): count for op, count in printed if placement.kernel_name(op) not in known})
    found = placement.Fallbacks(calls=calls)
    none = "None before it failed." if result.ending.failure and not result.ran_to_its_end else "None."
    detail = placement.judge(found, []).detail or none
    outcome = replace(placement.placement_of(found), detail=detail, notes=[], family=m.FALLBACKS)
    if allowed is not None and not all(
        placement.is_allowed(op, placement.patterns(allowed)) for op in found.ops or [""]
    ):
        return outcome.failed(Cause.CPU_FALLBACK, detail, "error") if calls else outcome
    return outcome


def _coverage(result: Result, coverage: m.Coverage) -> Outcome:
    by_reason: dict[str, dict[str, None]] = {}
    by_op: Counter[str] = Counter()
    for op, reason, count in coverage.unchecked:
        by_reason.setdefault(reason, {})[op] = None
        by_op[op] += count
    notes = [f"Not checked: {listed(list(ops), 6)} ({reason})." for reason, ops in by_reason.items()]
    if not result.request.checks_values:
        why = "a prediction computes on the CPU" if result.request.is_prediction else "this adapter computes nothing"
        notes.append(f"Not checked: values, overflow and speed, since {why}.")
    elif coverage.compiled_calls:
        notes.append("Not checked: the ops that run between the graphs of a compiled function.")
    if coverage.similar:
        notes.append("Its shapes kept changing, so in the end one call was checked for each class of sizes.")
    if coverage.host_models:
        notes.append(f"Not checked: {listed(list(dict.fromkeys(coverage.host_models)), 4)}, which ran on the CPU.")
    outcome = Outcome(status=None, notes=notes)
    counts = outcome.with_metrics({"ops_checked": coverage.checked, "ops_unchecked": dict(by_op)})
    return counts if result.request.checks_values else outcome


def _ending(result: Result, lead: m.Seen, is_blocked: bool) -> Outcome:
    ending = result.ending
    outcome = ending.failure or Outcome(status="pass")
    if ending.culprit == "program":
        own = f"{Cause.PROGRAMS_OWN.value}, not the device's"
        outcome = outcome.failed(Cause.PROGRAMS_OWN, f"{own}: {outcome.detail}", "error")
    elif ending.culprit == "tool":
        ours = f"{Cause.TOOL_LIMIT.value}, and no fault of the device or the program"
        outcome = outcome.failed(Cause.TOOL_LIMIT, f"{ours}: {outcome.detail}", "not_run")
    elif is_blocked and not ending.failure:
        outcome = outcome.failed(
            Cause.PREDICTED, "It caught an exception that stood for a crash or a wrong result.", "error"
        )
    mapped = mapped_calls.joined(seen.mapped_calls for seen in result.processes)
    notes = [] if result.ran_to_its_end else ["Not checked: the rest of the program."]
    return replace(outcome, family=m.ENDING, notes=notes).with_metrics({"steps": lead.steps, "mapped_calls": mapped})


def _why_nothing_was_checked(result: Result, coverage: m.Coverage, used_device: bool) -> str:
    if not used_device and result.ending.failure:
        return "failed before it used the device. Mend that error first."
    if not used_device:
        return "did not use the device. It has to put a tensor on `cuda`, in any of its Python processes."
    if result.ending.failure:
        return ""
    # A program may warm the device up, and then decide against it.
    works_on_the_cpu = coverage.host_models or coverage.host_backwards
    if works_on_the_cpu and not coverage.models and not coverage.phases and coverage.calls <= coverage.host_calls:
        models = listed(list(dict.fromkeys(coverage.host_models)), 4) or "its training"
        return f"ran {models} on the CPU, and no model on the device. See how it chooses its device."
    if result.port and not coverage.models and not coverage.compiled_calls:
        return f"got no request that ran a model. Send it one on port {result.port} while it is being checked."
    if result.request.checks_values and not coverage.checked and not coverage.compared_graphs:
        return "made no call on the device that could be compared with the CPU."
    return ""
