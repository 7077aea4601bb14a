"""What the shipped DirectML profile says of an op. It needs no torch."""

from pytest_amdgpu.prediction.profile import Profile, Rule, directml

_EFFECTS = {"crash": "ends the process", "mismatch": "silently goes wrong", "timeout": "hangs"}


def describe(query: str) -> list[str]:
    """Takes an overload, or a name that stands for all of its overloads. Empty if the profile has no such op."""
    profile = directml()
    name = query.strip().removeprefix("torch.").removeprefix("ops.").replace("aten.", "aten::").removesuffix(".default")
    name = name if "::" in name else f"aten::{name.rpartition('.')[2]}"
    known = sorted({*profile.kernels, *profile.fallbacks, *profile.missing, *profile.composites})
    ops = [op for op in known if op == name or ("." not in name and op.partition(".")[0] == name)]
    lines = [line for op in ops for line in _describe(op, profile)]
    return [*lines, f"From the routing of {profile.name}, not measured on AMD hardware."] if lines else []


def _describe(op: str, profile: Profile) -> list[str]:
    if op in profile.kernels:
        verdict = "has a DirectML kernel"
    elif op in profile.fallbacks:
        verdict = "CPU fallback on DirectML"
    elif op in profile.missing:
        verdict = "unsupported on DirectML: it has neither a DirectML nor a CPU kernel"
    elif op in profile.composite_fallbacks:
        verdict = f"CPU fallback on DirectML, through {', '.join(profile.composite_fallbacks[op])}"
    else:
        verdict = "made of other ops, which decide where it runs"
    return [f"{op}: {verdict}", *(f"    {_exception(rule)}" for rule in profile.rules if rule.op == op)]


def _exception(rule: Rule) -> str:
    if rule.effect == "fallback":
        return f"falls back to {', '.join(rule.fallback_ops)}{rule.condition}"
    return f"{_EFFECTS.get(rule.effect, 'raises')}{rule.condition}: {rule.message}"
