"""What sets a fault off. Kinds of case that one mistake in a kernel would fail together have one theme."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

EMPTY, ZERO_D, HIGH_RANK, RANK_ABOVE_8, NAN = "empty", "0-d", "high rank", "rank above 8", "NaN"
_FAMILY_OF = dict.fromkeys((EMPTY, ZERO_D, HIGH_RANK, RANK_ABOVE_8), "shapes") | {NAN: "values"}
"""Kinds of case that an op's own samples may be of too."""
ORDINARY = ""
"""The theme of everyday calls, whatever their arguments."""
_MOSTLY = 0.8


class Trigger(NamedTuple):
    """A sort of input that sets a fault off, with the words for it."""

    theme: str
    words: str
    """They follow what goes wrong, in a title."""
    is_edge: bool = False


def _for(theme: str, inputs: str, is_edge: bool = False) -> Trigger:
    return Trigger(theme, f"for {inputs}", is_edge)


_KINDS = {
    ("gradients", "transposed upstream"): _for("layout", "a transposed upstream gradient"),
    ("gradients", "expanded upstream"): _for("layout", "an expanded upstream gradient"),
    ("gradients", "one input"): Trigger("one-gradient", "when only one input needs a gradient"),
    ("layout", "offset"): _for("layout", "a slice with an offset"),
    ("layout", "heads swapped"): _for("layout", "input whose heads and tokens are swapped"),
    ("forms", "in-place"): Trigger("in-place", "in place"),
    ("forms", "in-place into a view"): Trigger("into-view", "in place on a view"),
    ("forms", "out="): Trigger("out", "with out=", True),
    ("forms", "out= to be resized"): Trigger("out-resized", "when out= has to be resized", True),
    ("forms", "out= into a view"): Trigger("into-view", "when out= is a view", True),
    ("forms", "aliasing"): Trigger("aliasing", "when its result is written to"),
    ("forms", "one tensor twice"): Trigger("aliasing", "when one tensor is passed twice", True),
    ("types", "mixed dtypes"): _for("dtypes", "mixed dtypes"),
    ("types", "mixed dtypes in-place"): Trigger("dtypes-in-place", "in place with mixed dtypes"),
    ("types", "Python scalar"): _for("scalar", "a Python number as an operand"),
    ("types", "0-d operand of a wider dtype"): _for("scalar", "a 0-d operand of a wider dtype", True),
    ("types", "cast"): Trigger("dtypes", "in casts"),
    ("types", "dtype argument"): Trigger("dtypes", "with dtype="),
    ("types", "beyond 32 bits"): _for("values", "integers beyond 32 bits", True),
    ("values", NAN): _for("values", "NaN", True),
    ("values", "infinity"): _for("values", "infinity", True),
    ("values", "tiny"): _for("values", "tiny values", True),
    ("values", "large"): _for("values", "large values", True),
    ("values", "far from zero"): _for("values", "values far from zero"),
    ("values", "all negative"): _for("values", "negative values"),
    ("values", "all false"): _for("values", "an all-false mask", True),
    ("values", "all true"): _for("values", "an all-true mask", True),
    ("values", "one true"): _for("values", "a mask with one true element", True),
    ("values", "one false"): _for("values", "a mask with one false element", True),
    ("shapes", EMPTY): _for("empty", "empty input", True),
    ("shapes", ZERO_D): _for("0-d", "0-d input", True),
    ("shapes", "length 1"): _for("length-1", "an axis of length 1", True),
    ("shapes", HIGH_RANK): _for("rank", "a rank above 5", True),
    ("shapes", RANK_ABOVE_8): _for("rank", "a rank above 8", True),
    ("shapes", "lengths"): _for("size", "some lengths"),
    ("shapes", "long"): _for("size", "long input"),
    ("shapes", "realistic"): _for("size", "the sizes of real models"),
    ("shapes", "non-square"): _for("size", "non-square input"),
    ("shapes", "every dim"): Trigger(ORDINARY, "along some dims"),
    ("shapes", "changing"): Trigger("size", "when shapes change"),
    ("arguments", "combinations"): Trigger(ORDINARY, "with some arguments"),
    ("attention", "large values"): _for("values", "large values"),
    ("training", "float32 parameters"): Trigger("dtypes", "with float32 parameters"),
    ("training", "dropout"): Trigger("dropout", "with dropout"),
    ("training", "eval mode"): Trigger("eval", "in eval mode"),
    ("training", "ignored targets"): Trigger("ignored-targets", "with ignored targets"),
    ("compiled", "dynamic shapes"): Trigger("dynamic-shapes", "with dynamic shapes"),
    ("compiled", "one token"): _for("one-token", "one token"),
    ("modes", "grad"): Trigger("modes", "with autograd on"),
    ("modes", "no_grad"): Trigger("modes", "under no_grad"),
    ("modes", "inference_mode"): Trigger("modes", "under inference_mode"),
}
_THEME_WORDS = {
    "layout": "for non-contiguous input",
    "into-view": "when writing into a view",
    "dtypes": "for mixed dtypes",
    "values": "for special values",
    "size": "for larger input",
    "head-size": "for some head sizes",
    "rank": "for a rank above 5",
}
"""For a theme of which several kinds fail."""
_EXPLAINED_BY = {
    "into-view": ("out", "in-place", "layout"),
    "out-resized": ("out", "empty"),
    "dtypes-in-place": ("dtypes", "in-place"),
    "scalar": ("dtypes", "0-d"),
    "length-1": ("0-d",),
    "size": ("values",),  # a large input holds rare values
    "values": ("head-size",),
}
"""A theme's cases also have the traits of these, so a fault that one of these sets off fails them too."""


def trigger_of(family: str, kind: str, circumstance: str = "") -> Trigger:
    """Finds the trigger that a kind of case, or a condition of a sample, stands for."""
    if circumstance and family == "search":  # the search gives a whole clause
        return Trigger("combination", f"when {circumstance}")
    if circumstance:
        words = circumstance.removeprefix("a ") if circumstance.endswith("s") else circumstance
        return _KINDS.get((_FAMILY_OF.get(circumstance, ""), circumstance), Trigger(ORDINARY, f"with {words}"))
    if (family, kind) in _KINDS:
        return _KINDS[family, kind]
    if family == "layout":
        return _for("layout", f"{kind} input")
    if family in ("grids", "limits"):
        return _for("size", kind)
    if family == "attention":
        return _for("head-size" if kind.startswith("heads of ") else kind.replace(" ", "-"), kind)
    if family == "values":
        return _for("values", kind)
    if family == "arguments":
        return Trigger(ORDINARY, f"with some values of {kind.partition(',')[0]}")
    return Trigger(ORDINARY, "")


def leading_theme(theme: str, among: Collection[str]) -> str:
    """Returns the wider theme, among those that fail, that explains this one; or else this one."""
    return next((wider for wider in _EXPLAINED_BY.get(theme, ()) if wider in among), theme)


def in_words(triggers: Iterable[Trigger]) -> str:
    """Words several triggers of one theme as one phrase."""
    counts = Counter(triggers)
    phrases = [trigger.words for trigger, _ in counts.most_common()]
    if (
        len(phrases) == 2
        and "for a rank above 8" not in phrases
        and all(phrase.startswith("for ") for phrase in phrases)
    ):
        return f"{phrases[0]} or {phrases[1].removeprefix('for ')}"
    return _THEME_WORDS.get(next(iter(counts)).theme, phrases[0]) if len(phrases) > 1 else phrases[0]


def conditions_of_failure(failed: Sequence[Collection[str]], passed: Sequence[Collection[str]]) -> list[str]:
    """Finds, for each sample that failed in one way, a condition that the passing ones lack, or else ""."""
    if not passed:
        return [""] * len(failed)
    failing, passing = (Counter(name for names in samples for name in names) for samples in (failed, passed))
    telling = {name for name, count in failing.items() if count >= _MOSTLY * (count + passing[name])}

    def best(names: Collection[str]) -> str:
        # In the order of the arguments, so that a tie is decided in the same way on every run.
        found = [name for name in names if name in telling]
        return max(found, key=lambda name: (failing[name], name in _FAMILY_OF), default="")

    found = [best(names) for names in failed]
    # Where most of them have no explanation, the others' is chance.
    return found if 2 * sum(map(bool, found)) > len(found) else [""] * len(failed)
