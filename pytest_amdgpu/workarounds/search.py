"""The parent's side of the search: for each failing call, finds the fastest right route and the rule for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from pytest_amdgpu.checks.placement import kernel_name
from pytest_amdgpu.numerics.call import Backward, Call, NotRepeatable, TensorSpec
from pytest_amdgpu.numerics.portable import portable
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.results.outcomes import Outcome, deciding_case
from pytest_amdgpu.workarounds import triggers
from pytest_amdgpu.workarounds.collecting import Failure
from pytest_amdgpu.workarounds.guards import is_composite
from pytest_amdgpu.workarounds.matching import forms_of
from pytest_amdgpu.workarounds.routes import ROUTES
from pytest_amdgpu.workarounds.rules import Finding, RouteName, Rule, Shapes, When
from pytest_amdgpu.workarounds.trials import TryCall, import_library_of

_FAILED = ("mismatch", "error", "unsupported", "crash", "timeout")
_MOST_DEATHS = 12
"""While one trigger is measured. Each costs a new process, and then the rule stays broad."""
_CLEARLY_FASTER = 1.25
"""A later route has to beat an earlier one by more than the noise of a few runs."""
_CPU_HANDICAP = 2
"""A copy to the CPU also waits for all queued work, which the time of one call does not show."""


@dataclass(frozen=True)
class Unfixed:
    """A failure for which no route is right."""

    failure: Failure
    why: str


@dataclass(frozen=True)
class _Candidate:
    rules: tuple[Rule, ...]
    """The op's own, and perhaps one for its backward or forward op."""
    seconds: float

    @property
    def weight(self) -> float:
        return self.seconds * (_CPU_HANDICAP if self.rules[0].route == "cpu" else 1)


class Search:
    """Gathers the rules for one device. Every call is made in a worker, since a route can kill too."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.rules: list[Rule] = []
        self.unfixed: list[Unfixed] = []

    def keep_needed(self, earlier: Sequence[Rule], is_same_setup: bool) -> list[Rule]:
        """Takes over the rules of an earlier run that still have a purpose, and returns the others."""
        dropped = []
        for rule in earlier:
            finding = rule.finding
            if not finding or finding.symptom == "hangs" or (finding.needs_values and is_same_setup):
                self.rules.append(rule)
                continue
            failure = Failure(finding.call, finding.symptom, finding.detail, rule.when.raises)
            case = _Case(self, failure, Path())
            if not case.is_repeatable or case.shows_its_failure():
                self.rules.append(rule)
                if case.is_repeatable and case.outcome(case.call).status in _FAILED:  # now the route is wrong
                    self.rules.pop()
                    self.fix(failure, Path())
            else:
                dropped.append(rule)
        return dropped

    def fix_all(self, failures: Iterable[Failure], folder: Path, fallback_ops: Iterable[str] = ()) -> None:
        """Fallbacks come last, so that their routes may use the other rules."""
        falling = set(map(kernel_name, fallback_ops))
        for failure in sorted(failures, key=lambda failure: failure.symptom == "fallback"):
            if failure.symptom != "fallback" or kernel_name(failure.call.name) in falling:
                self.fix(failure, folder)

    def fix(self, failure: Failure, folder: Path) -> None:
        """Adds rules for a failure, unless earlier ones mend it. `folder` has its values."""
        case = _Case(self, failure, folder)
        earlier = [rule for rule in self.rules if case.target in rule.ops]
        if not case.is_repeatable:
            why = "It can't be repeated outside the program, so no workaround can be verified."
        elif earlier and failure.symptom != "hangs" and case.is_mended():
            return
        elif found := case.solve():
            # An earlier rule for the op may match this call too, and is wrong for it.
            self.rules = [*found, *self.rules] if earlier else [*self.rules, *found]
            return
        else:
            why = f"No workaround gives the right result. Tried: {', '.join(case.tried)}."
        if failure.symptom != "fallback" and all(each.failure.detail != failure.detail for each in self.unfixed):
            self.unfixed.append(Unfixed(failure, why))


class _Case:
    """The search for one failing call."""

    def __init__(self, search: Search, failure: Failure, folder: Path) -> None:
        self._search, self._device, self._failure = search, search.device, failure
        self._values = str(folder / failure.values) if failure.values else ""
        self._deaths = 0
        self.tried: list[str] = []
        self.call, self.target, self.is_repeatable = failure.call, failure.call.name, True
        import_library_of(failure.call)
        try:
            self.call = portable(failure.call)
            self.call.filled([None] * len(self.call.operands), None, None)
        except NotRepeatable:
            self.is_repeatable = False
        # One library's kernel is avoided where it is chosen, such as in scaled_dot_product_attention.
        if self.is_repeatable and is_composite(self.call.name):
            self.target = self.call.name

    def outcome(self, call: Call, on_trial: tuple[Rule, ...] = (), timed: bool = False, values: bool = True) -> Outcome:
        task = TryCall(call, tuple(self._search.rules), on_trial, self._values * values, self._failure.call, timed)
        found = deciding_case(self._device.supervisor.run(task, confirm=False).outcomes)
        return found or Outcome(status="not_run")

    def is_mended(self) -> bool:
        outcome = self.outcome(self.call)
        return outcome.status == "pass" and (self._failure.symptom != "fallback" or outcome.placement != "fallback")

    def shows_its_failure(self) -> bool:
        outcome = self.outcome(self.call, values=False)
        return outcome.status in _FAILED or (self._failure.symptom == "fallback" and outcome.placement == "fallback")

    def _fails(self, call: Call) -> bool | None:
        if self._deaths >= _MOST_DEATHS:
            return None
        resets, status = self._device.supervisor.resets, self.outcome(call).status
        self._deaths += _MOST_DEATHS if self._device.supervisor.resets > resets else status == "crash"
        return False if status == "pass" else True if status in _FAILED else None

    def solve(self) -> tuple[Rule, ...]:
        """The rules for it, or none if no route is right."""
        failure, call = self._failure, self.call
        when, piece = When(dtypes=tuple(filter(None, [triggers.dtype_of(call)]))), Shapes()
        kernel = Outcome(status=None) if failure.symptom == "hangs" else self.outcome(call, timed=True)
        if failure.symptom == "fallback":
            return self._without_fallback(kernel, when)
        # If it can't be seen to fail here, a pass says nothing about a route that reaches the same kernel.
        recurs = kernel.status in _FAILED
        needs_values = not recurs or bool(self._values and not self.shows_its_failure())
        can_be_caught = failure.symptom == "raises" and (self.target == failure.call.name or not call.backward)
        # A smaller call might pass only because it lacks the values that matter.
        if can_be_caught and not needs_values:
            piece = triggers.largest_working(call, self._fails)
        elif not needs_values:
            when = triggers.measure(call, self._fails, lambda name: self._device.dtype_outcome(name).status == "pass")
            piece = when.larger_than
        best = self._fastest(self._routes(piece) if recurs else ["cpu"], when, piece)
        if not best:
            return ()
        if can_be_caught:
            when = When(raises=failure.error)
        finding = Finding(failure.symptom, failure.detail, failure.call, needs_values)
        rule = replace(best.rules[0], when=when, cost=_cost(best.seconds, kernel), finding=finding)
        return replace(rule, ops=self._with_other_forms(rule, recurs)), *best.rules[1:]

    def _without_fallback(self, kernel: Outcome, when: When) -> tuple[Rule, ...]:
        if (kernel.status, kernel.placement) != ("pass", "fallback"):
            return ()
        best = self._fastest([route for route in self._routes({}) if route != "cpu"], when, {})
        if not best or best.seconds >= kernel.metrics["call_seconds"]:
            return ()
        finding = Finding("fallback", self._failure.detail, self._failure.call)
        return (replace(best.rules[0], cost=_cost(best.seconds, kernel), finding=finding),)

    def _routes(self, piece: Shapes) -> list[RouteName]:
        device = self._device.detection.opened.device.partition(":")[0]
        # The rule's op may be the backward op of the call that is tried.
        call = self.call if self.target == self.call.name else self._failure.call
        return [
            name
            for name in get_args(RouteName)
            if (bool(piece) if name == "pieces" else ROUTES[name].suits(call, device))
            and (name != "float64" or self._device.dtype_outcome("float64").status == "pass")
        ]

    def _fastest(self, routes: list[RouteName], when: When, piece: Shapes) -> _Candidate | None:
        best, resets = None, self._device.supervisor.resets
        for route in routes:
            if self._device.supervisor.resets > resets and route != "cpu":
                continue
            self.tried.append(route)
            found = self._verified(Rule((self.target,), route, when, piece if route == "pieces" else {}))
            if found and (not best or found.weight * _CLEARLY_FASTER < best.weight):
                best = found
        return best

    def _verified(self, rule: Rule) -> _Candidate | None:
        outcome = self.outcome(self.call, (rule,), timed=True)
        if outcome.status in _FAILED and rule.route == "cpu" and self.target != self.call.name:
            # The CPU's backward op may not understand what the device's forward op has saved for it.
            leader = Rule((self.call.name,), "cpu", When(dtypes=rule.when.dtypes), cost=f"{self.target} needs it.")
            outcome = self.outcome(self.call, (rule, leader), timed=True)
            return _Candidate((rule, leader), outcome.metrics["call_seconds"]) if outcome.status == "pass" else None
        if outcome.status != "pass" or (rule.route != "cpu" and outcome.placement == "fallback"):
            return None
        candidate = _Candidate((rule,), outcome.metrics["call_seconds"])
        training = self._with_backward()
        if not training or (outcome := self.outcome(training, (rule,))).status not in _FAILED:
            return candidate
        # The device's backward op may not understand what the route has saved for it, such as pooling's indices.
        if backward := tuple(op for op in _backward_ops(self.call) if not is_composite(self.target)):
            follower = Rule(backward, "cpu", When(dtypes=rule.when.dtypes, arguments=rule.when.arguments))
            if self.outcome(training, (rule, follower)).status == "pass":
                return _Candidate((rule, replace(follower, cost=f"It follows {self.target}.")), candidate.seconds)
        # Other ops of a backward pass fail whatever the route, and get their own rules if the program reaches them.
        return None if is_composite(self.target) and rule.route != "cpu" else candidate

    def _with_backward(self) -> Call | None:
        """The call with its backward pass, if that depends on the route. Else it is made of calls of its own."""
        call = self.call
        if call.backward or call.op._schema.is_mutable or not (is_composite(call.name) or _backward_ops(call)):
            return None
        wanted = [n for n, x in enumerate(call.operands) if "float" in x.spec.dtype and not _is_constant(x.name)]
        settings = tuple(setting for setting in call.settings if setting != "inference_mode")
        return replace(call, settings=settings, backward=Backward(tuple(wanted))) if wanted else None

    def _with_other_forms(self, rule: Rule, recurs: bool) -> tuple[str, ...]:
        """The in-place and `out=` forms mostly share a kernel, and autograd picks among them as it likes."""
        call, ops = self.call, list(rule.ops)
        forms = forms_of(call.op) if self.target == call.name and call.specs else {}
        for form, op in forms.items():
            if op is call.op or is_composite(op.name()) or (form == "out" and rule.when.raises):
                continue
            kwargs = dict(call.kwargs) | {"out": TensorSpec(triggers.dtype_of(call), (0,), (1,))}
            given = sorted((name, value) for name, value in kwargs.items() if name != "out" or form == "out")
            other = replace(call, name=op.name(), kwargs=tuple(given))
            is_safe_to_try = recurs and not rule.when.raises and self._failure.symptom != "dies"
            if is_safe_to_try and self._fails(other) is False:
                continue
            if rule.when.raises or self.outcome(other, (replace(rule, ops=(op.name(),)),)).status not in _FAILED:
                ops.append(op.name())
        return tuple(ops)


def _is_constant(argument: str) -> bool:
    return argument.startswith("running_") or argument in ("attn_mask", "target")


def _backward_ops(call: Call) -> list[str]:
    """The op's own backward op, if it gets results that the op has saved."""
    name = call.name.partition(".")[0].removesuffix("_forward") + "_backward"
    try:
        return [Call(name).op.name()] if len(call.op._schema.returns) > 1 else []
    except NotRepeatable:
        return []


def _cost(seconds: float, kernel: Outcome) -> str:
    before = kernel.metrics.get("call_seconds")
    return f"{seconds * 1e3:,.2f} ms a call" + (f", where the kernel took {before * 1e3:,.2f} ms." if before else ".")
