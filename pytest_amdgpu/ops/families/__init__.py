"""The case families. Each derives cases from an op's samples and schema, and the op's contract sorts them out."""

from collections.abc import Callable, Iterator, Sequence

from pytest_amdgpu.ops.case import Case
from pytest_amdgpu.ops.depth import SAMPLES_RUN
from pytest_amdgpu.ops.families import arguments, autograd, forms, layout, shapes, types, values
from pytest_amdgpu.ops.families.seeds import Cases, Seeds, most_varied

_DERIVED: dict[str, Callable[[Seeds], Cases]] = {
    "layout": layout.cases,
    "forms": forms.cases,
    "types": types.cases,
    "values": values.cases,
    "shapes": shapes.cases,
    "arguments": arguments.cases,
    "gradients": autograd.gradient_cases,
    "modes": autograd.mode_cases,
}


def cases_for(
    seeds: Seeds, families: Sequence[str], starting: Callable[[str], None] = lambda family: None
) -> Iterator[tuple[str, str, Case]]:
    """Each case with its family and kind, in the same order every time."""
    if seeds.entry.source in families:
        for sample in most_varied(seeds.samples, SAMPLES_RUN[seeds.depth]):
            yield seeds.entry.source, "", sample
    for family, derive in _DERIVED.items():
        if family in families:
            starting(family)
            for kind, case in derive(seeds):
                if seeds.contract.allows(case, meant_to_be_empty=kind == "empty"):
                    yield family, kind, case
