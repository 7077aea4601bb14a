"""Adds this torch's ops to the catalogue: `python -m tools.update_catalogue [NAME...]`.

The catalogue is the union over the torch versions that it has been run with.
"""

import sys
import warnings

import msgspec
import torch

from pytest_amdgpu.base.dtypes import TESTED
from pytest_amdgpu.results import catalogue
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.entries import entries
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, observe


def _is_exact(entry: Entry) -> bool:
    """Whether float32 and float64 give the very same results on every sample."""
    if traits.rounds_despite_samples(entry.name) or "float32" not in entry.dtypes:
        return False
    compared = 0
    for case in entry.samples(torch.float32, False, 200):
        try:
            narrow, wide = (observe(entry, case, CPU, wide=wide).values for wide in (False, True))
        except Exception:
            continue
        for name, value in narrow.items():
            compared += 1
            if value.shape != wide[name].shape:
                return False
            if not torch.allclose(value.to(wide[name].dtype), wide[name], rtol=0, atol=0, equal_nan=True):
                return False
    return compared > 0


def main() -> None:
    warnings.simplefilter("ignore")
    listings = dict(catalogue.catalogue())
    for name, entry in entries().items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        old = listings.get(name, catalogue.Listing("", []))
        exact = _is_exact(entry)
        listings[name] = catalogue.Listing(
            category=traits.category(name, entry.group, exact),
            forward=[dtype for dtype in TESTED if dtype in entry.dtypes or dtype in old.forward],
            backward=[dtype for dtype in TESTED if dtype in entry.backward_dtypes or dtype in old.backward],
            exact=exact,
            source=entry.source,
        )
    lines = [msgspec.json.encode({name: listings[name]})[1:-1] for name in sorted(listings)]
    catalogue.PATH.write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")


if __name__ == "__main__":
    main()
