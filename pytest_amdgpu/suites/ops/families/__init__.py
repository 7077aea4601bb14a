"""The case families. Each derives cases from an op's samples and schema, and the op's contract sorts them out."""

import importlib
from collections.abc import Iterator, Sequence

from pytest_amdgpu.suites.ops.case import Case
from pytest_amdgpu.suites.ops.depth import DERIVED_FAMILIES, SAMPLES_RUN
from pytest_amdgpu.suites.ops.families.seeds import Seeds, most_varied


def cases_for(seeds: Seeds, families: Sequence[str]) -> Iterator[tuple[str, str, Case]]:
    """Each case with its family and kind, in the same order every time."""
    if seeds.entry.source in families:
        for sample in most_varied(seeds.samples, SAMPLES_RUN[seeds.depth]):
            yield seeds.entry.source, "", sample
    for family in () if seeds.entry.has_narrow_contract else DERIVED_FAMILIES:
        if family in families:
            seeds.begin(family)
            for kind, case in importlib.import_module(f"{__name__}.{family}").cases(seeds):
                if seeds.contract.allows(case, meant_to_be_empty=kind == "empty"):
                    yield family, kind, case
