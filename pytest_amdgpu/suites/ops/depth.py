"""The case families, and how much of them each depth runs."""

from pytest_amdgpu.results.catalogue import BASE_FAMILIES

DEPTHS = ("quick", "standard", "full")
DERIVED_FAMILIES = (
    *("layout", "forms", "types", "values", "shapes", "arguments", "gradients", "modes"),
    *("attention", "training", "grids"),
)
"""Each is a module of `families/`, with a function `cases(seeds)`."""
FAMILIES = (*BASE_FAMILIES, *DERIVED_FAMILIES, "limits")

SAMPLES_READ = {"quick": 48, "standard": None, "full": None}
"""A few ops have over a thousand samples, and making them all would be most of a quick run."""
LARGEST_SAMPLE = {"quick": 2**16, "standard": 2**17, "full": 2**23}
"""In input elements."""
SAMPLES_RUN = {"quick": 4, "standard": 48, "full": None}


def default_families(depth: str) -> tuple[str, ...]:
    """Returns the case families that a depth runs unless `--amd-cases` is given."""
    return BASE_FAMILIES if depth == "quick" else FAMILIES
