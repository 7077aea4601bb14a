"""The named choices that a call is built from, and how they are drawn.

A generator asks a `Draw` for each size and argument by name, and builds a valid call from any answers. So one choice
can be changed while the others stay, which is how a failure is shrunk, and its name can stand in a finding.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

Value = int | str
_Built = TypeVar("_Built")

AXES = ("depth", "height", "width")
LONGEST = 2**25
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 37, 53, 61, 67, 97, 131, 251, 263, 509, 769, 1021, 1031, 2053, 4099)
_TILES = (4, 8, 16, 16, 32, 32, 64, 64, 128, 128, 256, 256, 512, 1024, 2048, 4096, 65536)
_IN_MODELS = (3, 7, 8, 14, 16, 24, 28, 32, 48, 56, 64, 64, 77, 80, 96, 128, 128, 192, 224, 256, 320, 512, 768, 1024)
_SHARES_BY_ELEMENTS = {2**13: 52, 2**16: 25, 2**19: 16, 2**22: 6, 2**25: 1}
"""How often a call may be how large. The large ones are rare, and still take most of the time."""
_FLOPS_FOR_AN_ELEMENT, _MOST_FLOPS = 256, 2e9
"""MIOpen's naive convolution does the most in a tenth of a second, well before a watchdog resets the GPU."""


class Choice(NamedTuple):
    """One answer, and the others that it could have been."""

    value: Value
    usual: Value
    """The answer that is least likely to set a bug off."""
    options: tuple[Value, ...] = ()
    """Empty for a number, which may be any from `least` to `most`."""
    least: int = 0
    most: int = 0
    is_size: bool = False


class Draw:
    """Answers a generator's questions: with what is given, else at random, or without `chance` with the usual."""

    def __init__(self, given: Mapping[str, Value], chance: random.Random | None = None, oddness: float = 0) -> None:
        self._given, self._chance, self._oddness = given, chance, oddness
        self.choices: dict[str, Choice] = {}
        self.elements = self.flops = 0
        """What the call costs, as the generator adds it up."""

    def size(self, name: str, usual: int, least: int = 1, most: int = LONGEST, near: int = 0) -> int:
        """The length of an axis. If `near` is given, half of the draws are that."""
        value = self._given.get(name)
        if value is None and self._chance:
            value = near if near and self._chance.random() < 0.5 else _telling_size(self._chance, most)
        return self._number(name, value, usual, least, most, is_size=True)

    def number(self, name: str, among: Sequence[int], least: int = 1, most: int = LONGEST) -> int:
        """A whole-number argument. The first of `among` is the usual one."""
        value = self._given.get(name)
        if value is None and self._chance:
            value = self._chance.choice(among)
        return self._number(name, value, among[0], least, min(most, max(among)))

    def per_axis(self, name: str, rank: int, among: Sequence[int], most: Sequence[int] = ()) -> list[int]:
        """An argument with a number for each axis of an image. Half of the time they are all the same."""
        names = axis_names(name, rank)
        if names[0] not in self._given and self._chance and self._chance.random() < 0.5:
            self._given = {**self._given, **dict.fromkeys(names, self._chance.choice(among))}
        limits = zip(names, most or [max(among)] * rank, strict=True)
        return [self.number(each, among, min(1, *among), limit) for each, limit in limits]

    def pick(self, name: str, *options: Any) -> Any:
        """One of some numbers or words. The first is the usual one."""
        value = self._given.get(name)
        if value is None and self._chance:
            value = self._chance.choice(options)
        picked: Any = value if value in options else options[0]
        self.choices[name] = Choice(picked, options[0], options)
        return picked

    def seldom(self, name: str, *options: str) -> str:
        """Like `pick`, for what most calls leave as usual. Some calls are odd in many ways at once."""
        if name not in self._given and self._chance and self._chance.random() > self._oddness:
            self.choices[name] = Choice(options[0], options[0], options)
            return options[0]
        return str(self.pick(name, *options))

    def flag(self, name: str, usual: bool = False) -> bool:
        return bool(self.pick(name, str(usual), str(not usual)) == "True")

    def _number(self, name: str, value: Value | None, usual: int, least: int, most: int, is_size: bool = False) -> int:
        most = max(most, least)
        usual = min(max(usual, least), most)
        number = min(max(value, least), most) if isinstance(value, int) else usual
        self.choices[name] = Choice(number, usual, (), least, most, is_size)
        return number


def axis_names(name: str, rank: int) -> list[str]:
    """Names each spatial axis of a quantity, as a failure's description shows it."""
    return [f"{name}'s {axis}" for axis in AXES[-rank:]]


def _telling_size(chance: random.Random, most: int) -> int:
    """A size at which libraries tend to change kernels, or to leave a remainder."""
    while True:
        kind = chance.random()
        if kind < 0.14:
            return 1
        if kind < 0.36:
            size = chance.randint(2, 8)
        elif kind < 0.48:
            size = chance.choice(_PRIMES)
        elif kind < 0.72:
            size = chance.choice(_TILES) + chance.randint(-1, 1)
        elif kind < 0.92:
            size = chance.choice(_IN_MODELS)
        else:
            size = int(2 ** chance.uniform(1, 16))
        if size <= most:
            return size


@dataclass(frozen=True)
class Case(Generic[_Built]):
    """What a generator built, with the choices that it was built from."""

    generator: Callable[[Draw], _Built]
    built: _Built
    choices: dict[str, Choice]
    cost: float
    """In elements. Arithmetic counts too."""

    @classmethod
    def of(cls, generator: Callable[[Draw], _Built], draw: Draw) -> "Case[_Built]":
        built = generator(draw)
        cost = max(draw.elements, draw.flops / _FLOPS_FOR_AN_ELEMENT) if draw.flops <= _MOST_FLOPS else math.inf
        return cls(generator, built, draw.choices, cost)

    @property
    def values(self) -> dict[str, Value]:
        return {name: choice.value for name, choice in self.choices.items()}

    def changed(self, changes: Mapping[str, Value]) -> "Case[_Built]":
        return Case.of(self.generator, Draw({**self.values, **changes}))


def most_after(made: int) -> int:
    """How costly a cell's next case may be. Cheap ones come first, so that a cell with little time keeps to it."""
    return 2**16 if made < 12 else 2**19 if made < 28 else 2**22 if made < 80 else 2**25


def draw_case(generator: Callable[[Draw], _Built], chance: random.Random, most: int) -> Case[_Built]:
    """A new case that costs about `most` elements or fewer."""
    (allowed,) = chance.choices(list(_SHARES_BY_ELEMENTS), list(_SHARES_BY_ELEMENTS.values()))
    allowed = min(allowed, most)
    case = Case.of(generator, Draw({}, chance, chance.choice((0.1, 0.4, 0.8))))
    if allowed < 2**19 or chance.random() < 0.25:
        return _fitted(case, allowed, chance)
    # What is thin in all other ways can be very long in one or two.
    return _stretched(_fitted(case, chance.choice((2**6, 2**9, 2**13)), chance), allowed, chance)


def _fitted(case: Case[_Built], allowed: int, chance: random.Random) -> Case[_Built]:
    """Draws sizes again, smaller, until the case is cheap enough."""
    while case.cost > allowed:
        sizes = {name: int(c.value) for name, c in case.choices.items() if c.is_size and int(c.value) > c.least}
        if not sizes:
            return case
        changes: dict[str, Value] = {}
        excess = min(case.cost, 2**60) / allowed
        for name in chance.sample(list(sizes), len(sizes)):
            if excess > 1:
                changes[name] = smaller = _telling_size(chance, sizes[name] - 1)
                excess *= smaller / sizes[name]
        case = case.changed(changes)
    return case


def _stretched(case: Case[_Built], allowed: int, chance: random.Random) -> Case[_Built]:
    """Lengthens one or two axes as far as is allowed, to about a power of two."""
    sizes = [name for name, choice in case.choices.items() if choice.is_size]
    names = chance.sample(sizes, min(len(sizes), chance.choice((1, 1, 2))))
    beyond = chance.choice((0, 0, 1, 1, -1, chance.randint(2, 99)))
    fits, exceeds = 1, LONGEST.bit_length()
    longest = case
    while exceeds - fits > 1:
        power = (fits + exceeds) // 2
        longer = case.changed({name: max(2**power + beyond, int(case.choices[name].value)) for name in names})
        if longer.cost <= allowed:
            longest, fits = longer, power
        else:
            exceeds = power
    return longest
