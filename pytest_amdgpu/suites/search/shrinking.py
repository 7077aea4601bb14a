"""Shrinks a failing case, and finds its trigger: the choices that it needs, and the values of each that fail."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pytest_amdgpu.suites.search.building import STRIDED
from pytest_amdgpu.suites.search.choices import AXES, Case, Choice, Value

_Built = TypeVar("_Built")
Verdict = Literal["fails", "passes", "unknown"]
"""`fails` means in the same way. A case that is invalid, too large, out of time or fails otherwise is `unknown`."""
_MULTIPLES = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Condition:
    """What one choice has to be."""

    name: str
    words: str
    holds: Callable[[Value], bool]


@dataclass(frozen=True)
class Trigger:
    """The conditions under which a case fails. Each was found with the other choices as in the shrunk case."""

    conditions: tuple[Condition, ...]

    def explains(self, case: Case[_Built]) -> bool:
        values = case.values
        return all(each.name in values and each.holds(values[each.name]) for each in self.conditions)

    def __str__(self) -> str:
        """Such as `the filter is 1 x 1 and the input is not contiguous`."""
        words = {each.name: each.words for each in self.conditions}
        clauses = []
        for name, said in words.items():
            whole, _, axis = name.rpartition("'s ")
            sides = [words[side] for each in AXES if (side := f"{whole}'s {each}") in words]
            is_whole = axis in AXES and all(f"{whole}'s {each}" in words for each in AXES[1:])
            is_whole = is_whole and all(map(str.isdecimal, sides))
            clauses.append(f"{whole} is {' x '.join(sides)}" if is_whole else f"{name} is {said}")
        return _listed(dict.fromkeys(clauses), "and")


def _listed(words: Iterable[object], conjunction: str) -> str:
    *others, last = [str(word) for word in words] or [""]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


class Shrinker(Generic[_Built]):
    """Changes one choice at a time, and keeps the change if the case still fails."""

    def __init__(self, case: Case[_Built], verdict_on: Callable[[Case[_Built]], Verdict]) -> None:
        self.case, self._verdict_on = case, verdict_on
        self._verdicts: dict[_Built, Verdict] = {case.built: "fails"}

    def shrink(self) -> Trigger:
        """Leaves the smallest failing case in `case`."""
        self._make_usual()
        for name in sorted(self._unusual(), key=lambda name: self.case.choices[name].is_size):
            if name in self._unusual() and not self.case.choices[name].options:
                self._bisect(name)
        self._make_usual()
        conditions = (self._condition(name, self.case.choices[name]) for name in self._unusual())
        return Trigger(tuple(filter(None, conditions)))

    def _unusual(self) -> list[str]:
        return [name for name, choice in self.case.choices.items() if choice.value != choice.usual]

    def _verdict(self, case: Case[_Built]) -> Verdict:
        if case.built not in self._verdicts:
            self._verdicts[case.built] = self._verdict_on(case)
        return self._verdicts[case.built]

    def _accepts(self, changes: dict[str, Value]) -> bool:
        changed = self.case.changed(changes)
        if is_accepted := self._verdict(changed) == "fails":
            self.case = changed
        return is_accepted

    def _make_usual(self) -> None:
        """Sizes go first, the largest of them first, since that makes every later attempt cheaper."""
        seen = []
        while (values := self.case.values) not in seen:
            seen.append(values)
            choices = self.case.choices
            order = sorted(self._unusual(), key=lambda n: -int(choices[n].value) if choices[n].is_size else 0)
            self._make_usual_among(order)

    def _make_usual_among(self, names: list[str]) -> None:
        """Most choices don't matter, so many are tried at once."""
        names = [name for name in names if name in self._unusual()]
        if names and not self._accepts({name: self.case.choices[name].usual for name in names}) and len(names) > 1:
            self._make_usual_among(names[: len(names) // 2])
            self._make_usual_among(names[len(names) // 2 :])

    def _bisect(self, name: str) -> None:
        """Finds the least number above the usual one that fails. Bounds are mostly powers of two, so those go first."""
        passes, fails = int(self.case.choices[name].usual), int(self.case.choices[name].value)
        for small in range(passes + 1, min(passes + 4, fails)):  # a remainder may be all that matters
            if self._accepts({name: small}):
                return
        while fails - passes > 1:
            power = 2 ** round(math.log2(max(passes, 1) * fails) / 2)
            near = (power, power + 1, power - 1, (passes + fails) // 2)
            middle = next(number for number in near if passes < number < fails)
            passes, fails = (passes, middle) if self._accepts({name: middle}) else (middle, fails)

    def _condition(self, name: str, choice: Choice) -> Condition | None:
        """None unless some other value was seen to pass."""
        others = choice.options or self._neighbours(choice)
        verdicts = {choice.value: "fails"}
        for other in others:
            changed = self.case.changed({name: other})
            if changed.built != self.case.built and changed.values[name] == other:
                verdicts[other] = self._verdict(changed)
        failing, passing = ([v for v, found in verdicts.items() if found == each] for each in ("fails", "passes"))
        if not passing:
            return None
        if not choice.options:
            return _numeric(name, sorted(map(int, failing)), sorted(map(int, passing)))
        if len(failing) > 2 and set(failing) <= set(STRIDED) and set(passing) & set(STRIDED) <= {STRIDED[0]}:
            also = " or channels-last" if STRIDED[0] in passing else ""
            return Condition(name, f"not contiguous{also}", failing.__contains__)
        if len(failing) > 2 and len(passing) == 1:
            return Condition(name, f"not {passing[0]}", lambda value: value != passing[0])
        return Condition(name, _listed(failing, "or"), failing.__contains__)

    def _neighbours(self, choice: Choice) -> list[int]:
        value, usual = int(choice.value), int(choice.usual)
        near = {usual, value - 1, value + 1, value + 2, value + 3, 2 * value, 2 * value + 1, 3 * value}
        return sorted(number for number in near if choice.least <= number <= choice.most)


def _numeric(name: str, failing: list[int], passing: list[int]) -> Condition:
    """The simplest rule that fits all the numbers that were tried."""
    least, most = failing[0], failing[-1]
    rules: list[tuple[str, Callable[[int], bool]]] = [
        (str(least), lambda n: n == least),
        (f"at least {least:,}", lambda n: n >= least),
        (f"at most {most:,}", lambda n: n <= most),
    ]
    for bound, start in (("", 0), (f"at least {least:,} and ", least)):
        for step in _MULTIPLES:
            for is_multiple in (True, False):
                words = f"{'' if is_multiple else 'not '}a multiple of {step}"
                words = ("even" if is_multiple else "odd") if step == 2 else words
                rules.append((bound + words, _by_remainder(start, step, is_multiple)))
    for words, holds in rules:
        if all(map(holds, failing)) and not any(map(holds, passing)):
            return Condition(name, words, lambda value: holds(int(value)))  # noqa: B023 (the loop ends here)
    return Condition(name, _listed(failing, "or"), failing.__contains__)


def _by_remainder(least: int, step: int, is_multiple: bool) -> Callable[[int], bool]:
    return lambda number: number >= least and (number % step == 0) == is_multiple
