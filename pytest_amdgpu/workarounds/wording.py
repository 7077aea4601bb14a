"""Says what rules do, for the terminal and for a finding's advice."""

from collections.abc import Sequence

from pytest_amdgpu.results.findings.titles import listed
from pytest_amdgpu.workarounds.rules import RouteName, Rule

ROUTE_WORDS: dict[RouteName, str] = {
    "contiguous": "Make its inputs contiguous",
    "channels_last": "Convert its inputs to channels_last",
    "out_of_place": "Compute into a new tensor, and copy that",
    "plain_arguments": "Count its axes from the front, and spell its defaults out",
    "common_dtype": "Cast its operands to one dtype",
    "float32": "Compute it in float32",
    "float64": "Compute it in float64",
    "no_bfloat16": "Make the tensor in float32, in place of bfloat16",
    "pieces": "Compute it in smaller pieces",
    "formula": "Compute it from simpler ops",
    "decomposition": "Use torch's decomposition of it",
    "math_attention": "Use math attention, with sdpa_kernel(SDPBackend.MATH)",
    "without_miopen": "Turn MIOpen off, with torch.backends.cudnn.enabled = False",
    "other_blas": "Use the other BLAS library, with torch.backends.cuda.preferred_blas_library",
    "cpu": "Run it on the CPU",
}
_CHANGE_PRECISION = ("float32", "float64", "no_bfloat16")


def described(rule: Rule) -> str:
    """Words what a rule does, and to which calls."""
    return f"{ROUTE_WORDS[rule.route]}, {rule.when}."


def in_short(rules: Sequence[Rule]) -> list[str]:
    """What a run with these rules does differently. A change of precision comes first."""
    ops: dict[RouteName, dict[str, None]] = {}
    for rule in sorted(rules, key=lambda rule: rule.route not in _CHANGE_PRECISION):
        ops.setdefault(rule.route, {})[rule.ops[0]] = None
    return [
        f"{'Precision: ' * (route in _CHANGE_PRECISION)}{ROUTE_WORDS[route]}: {listed(list(names), 6)}."
        for route, names in ops.items()
    ]
