"""Makes the profile of a ROCm target, whose rules the router follows as it does DirectML's."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.prediction.profile import Effect, Profile, Rule

_MEASURED: dict[Effect, str] = {
    "raises": "raised an error",
    "unsupported": "was unsupported",
    "crash": "ended the process",
    "timeout": "hung",
    "mismatch": "gave wrong values",
}


class _Row(msgspec.Struct, frozen=True):
    ops: list[str]
    message: str
    fix: str
    source: str
    when: list[tuple[str, ...]] = msgspec.field(default_factory=lambda: [()])
    """It applies to a call that has all the features of any one of these."""
    error: str = "RuntimeError"
    needs: str = ""
    """For a gate: the feature without which a target refuses the call."""
    targets: list[str] = []
    """For a public report: the architectures, perhaps with their system, on which it was seen."""

    def rules(self, effect: Effect, message: str) -> Iterator[Rule]:
        for op in self.ops:
            yield from (Rule(f"aten::{op}", when, effect, message, self.error, fix=self.fix) for when in self.when)


class _Table(msgspec.Struct, frozen=True):
    gates: list[_Row]
    reports: list[_Row]


@cache
def _table() -> _Table:
    return msgspec.json.decode(Path(__file__).with_name("rules.json").read_bytes(), type=_Table)


def profile_for(target: RocmTarget, measured: Profile | None = None) -> Profile:
    """Gates refuse a call. Public reports and the failures in a measured matrix only warn, since builds differ."""
    features = {*target.architecture.features, *(["attention"] if target.attention != "no" else [])}
    names = {target.arch, f"{target.arch}-{target.system.lower()}"}
    gates = [row for row in _table().gates if row.needs not in features]
    reports = [row for row in _table().reports if names.intersection(row.targets)]
    rules = [rule for row in gates for rule in row.rules("raises", row.message)]
    rules += [rule for row in reports for rule in row.rules("warning", f"{row.message} ({row.source})")]
    if measured and is_measured_on(measured, target):
        rules += [
            replace(rule, effect="warning", message=f"{_MEASURED[rule.effect]} in {measured.name}: {rule.message}")
            for rule in measured.rules
            if rule.effect in _MEASURED
        ]
    name = f"{target.label} with {target.build_name}"
    return Profile(name=name, backend="rocm", torch=target.build.torch, arch=target.arch, warning="", rules=rules)


def is_measured_on(measured: Profile, target: RocmTarget) -> bool:
    """Whether a profile comes from a GPU of the target's architecture."""
    return measured.arch.partition(":")[0] == target.arch
