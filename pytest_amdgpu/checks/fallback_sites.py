"""Where in a model its fallbacks are, and what they cost."""

from collections import Counter, defaultdict
from typing import TypedDict

from pytest_amdgpu.checks.fallback import Fallbacks, generic_fallbacks, kernel_name
from pytest_amdgpu.checks.modules import RANGE_PREFIX, ModuleTracker
from pytest_amdgpu.checks.profiling import Span

UNNAMED = "(not named by the backend)"


class Site(TypedDict):
    op: str
    module: str
    calls: int
    seconds: float


def fallback_sites(found: Fallbacks, tracker: ModuleTracker) -> list[Site]:
    """The most costly first. On a GPU a fallback's time includes waiting for the work queued before it."""
    ops: Counter[str] = Counter()
    for (op, _), calls in found.calls.items():
        ops[op] += calls
    unnamed = ops.pop("", 0)
    by_kernel: dict[str, list[Span]] = defaultdict(list)
    for span in generic_fallbacks(found.spans):
        by_kernel[kernel_name(span.name)].append(span)
    # A fallback inside a kernel leaves no trace but its warning, so every call of that op is taken to be one.
    only_warned = {kernel_name(op) for op in ops} - by_kernel.keys()
    for span in found.spans:
        kernel = kernel_name(span.name)
        if kernel in only_warned and all(kernel_name(outer.name) != kernel for outer in span.ancestors()):
            by_kernel[kernel].append(span)
    sites: dict[tuple[str, str], Site] = {}
    for op, calls in ops.items():
        name, spans = op.removesuffix(".*"), by_kernel.pop(kernel_name(op), [])
        for span in spans:
            module = _module_of(span, tracker)
            site = sites.setdefault((name, module), Site(op=name, module=module, calls=0, seconds=0.0))
            site["calls"] += 1
            site["seconds"] += span.seconds
        if not spans:
            sites[name, ""] = Site(op=name, module="", calls=calls, seconds=0.0)
    if unnamed:
        sites[UNNAMED, ""] = Site(op=UNNAMED, module="", calls=unnamed, seconds=0.0)
    return sorted(sites.values(), key=lambda site: -site["seconds"])


def _module_of(span: Span, tracker: ModuleTracker) -> str:
    for outer in span.ancestors():
        if outer.name.startswith(RANGE_PREFIX):
            return outer.name.removeprefix(RANGE_PREFIX)
        if outer.parent and outer.parent.name.startswith("autograd::engine::evaluate_function"):
            return tracker.owner_of_node(outer.start.sequence_nr())
        if outer.name.startswith("Optimizer.step#"):
            return outer.name.partition("#")[2]
    return ""
