"""From what single calls did, to rules with the shortest conditions that no other observation contradicts."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from pytest_amdgpu.prediction.profile import Rule

Features = frozenset[str]
_LONGEST_CONDITION = 3
# Of two conditions that fit, the one that a kernel's author is likelier to have overlooked.
_LIKELY_FIRST = (
    "other than dim",
    "more elements",
    "adds a window",
    "is empty",
    "rank above",
    "has rank 0",
    "is a float",
    "is negative",
    "is positive",
    "differ",
    "is bool",
    "is float",
    "is int",
    "is not floating",
)


def induce(results: Mapping[tuple[str, Features], set[Rule | None]]) -> list[Rule]:
    by_op: dict[str, dict[Features, set[Rule | None]]] = defaultdict(dict)
    for (op, features), outcomes in results.items():
        by_op[op][features] = outcomes
    return [rule for op in sorted(by_op) for rule in _rules_of(by_op[op])]


def _rules_of(results: dict[Features, set[Rule | None]]) -> Iterator[Rule]:
    faults = {rule for outcomes in results.values() for rule in outcomes if rule}
    for fault in sorted(faults, key=lambda rule: (rule.effect == "fallback", repr(rule))):
        others = [features for features, outcomes in results.items() if _contradicts(outcomes, fault)]
        uncovered = {features for features, outcomes in results.items() if fault in outcomes} - set(others)
        while uncovered:
            example = min(uncovered, key=lambda features: (len(features), sorted(features)))
            condition = _best_condition(example, uncovered, others)
            covered = {features for features in uncovered if condition is not None and condition <= features}
            uncovered -= {example, *covered}
            if condition is not None:
                yield msgspec.structs.replace(fault, when=tuple(sorted(condition)))


def _contradicts(outcomes: set[Rule | None], fault: Rule) -> bool:
    """A call that failed in another way may have failed before it came to this fault."""
    return any(rule != fault and (rule is None or rule.effect == "fallback") for rule in outcomes)


def _best_condition(example: Features, wanted: set[Features], others: list[Features]) -> Features | None:
    def mask(calls: list[Features], feature: str) -> int:
        return sum(1 << number for number, features in enumerate(calls) if feature in features)

    positives = list(wanted)
    masks = {feature: (mask(positives, feature), mask(others, feature)) for feature in sorted(example, key=_rank)}
    best, most = None, 0
    for length in range(_LONGEST_CONDITION + 1):
        for condition in itertools.combinations(masks, length):
            covered, wrongly = (1 << len(positives)) - 1, (1 << len(others)) - 1
            for feature in condition:
                covered, wrongly = covered & masks[feature][0], wrongly & masks[feature][1]
            if not wrongly and covered.bit_count() > most:
                best, most = frozenset(condition), covered.bit_count()
        if most == len(positives):
            break
    return best


def _rank(feature: str) -> tuple[int, bool, str]:
    likelihood = next((place for place, words in enumerate(_LIKELY_FIRST) if words in feature), len(_LIKELY_FIRST))
    return likelihood, feature.startswith("an input"), feature
