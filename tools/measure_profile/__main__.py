"""Regenerates the DirectML profile from the installed torch-directml, or checks that the shipped one still fits it."""

import argparse
import sys

import msgspec
import torch

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import write_atomically
from pytest_amdgpu.prediction.profile import DIRECTML, Profile, directml, encode
from tools.measure_profile.induction import induce
from tools.measure_profile.sweep import Observations, sweep
from tools.measure_profile.table import read_table
from tools.measure_profile.wrong_values import WRONG_VALUES


def measured_profile(table: Profile, seen: Observations) -> Profile:
    fallbacks = set(table.fallbacks)
    reached = {op: sorted(ops & fallbacks) for op, ops in sorted(seen.reached.items()) if ops & fallbacks}
    rules = [*induce(seen.results), *(wrong.rule for wrong in WRONG_VALUES)]
    return msgspec.structs.replace(table, rules=rules, composite_fallbacks=reached)


def drift(shipped: Profile, fresh: Profile, seen: Observations) -> list[str]:
    """Rules are compared by what they say of the calls that were seen, since several conditions may fit those."""
    exact = [name for name in Profile.__struct_fields__ if name not in ("rules", "composite_fallbacks")]
    differences = {f"{name} differs" for name in exact if getattr(shipped, name) != getattr(fresh, name)}
    for op, features in seen.results:
        old, new = (
            [r for r in profile.rules if r.op == op and features.issuperset(r.when)] for profile in (shipped, fresh)
        )
        if bool(old) != bool(new):
            rule = (old or new)[0]
            differences.add(f"{'no longer' if old else 'now'}: {op}{rule.condition}: {rule.effect} {rule.message}")
    return sorted(differences)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the profile would change")
    check = parser.parse_args().check
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    try:
        table = read_table()
    except SetupError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return 4
    seen = sweep(table)
    fresh = measured_profile(table, seen)
    print(f"{len(fresh.kernels)} kernels, {len(fresh.rules)} rules, from {len(seen.results):,} kinds of call")
    if not check:
        write_atomically(DIRECTML, encode(fresh))
        return 0
    differences = drift(directml(), fresh, seen)
    print("\n".join(differences) or "The shipped profile matches the plugin.")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
