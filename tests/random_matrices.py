"""Random matrices of ops, built from random cases as a run builds them."""

import random

from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.document import CellKey
from pytest_amdgpu.results.outcomes import Outcome, to_cell
from pytest_amdgpu.results.support import as_working, ordinary_cases_pass
from tests.browser.pages import matrix_of

OPS = ("add", "cumsum", "flip", "lerp", "mm", "nn.functional.gelu", "sort", "tril")
KINDS = [("opinfo", "")] * 4 + [("layout", "transposed"), ("shapes", "empty"), ("forms", "out=")]
CAUSES = {
    "mismatch": Cause.WRONG_VALUES,
    "unsupported": Cause.UNSUPPORTED,
    "error": Cause.RAISED,
    "crash": Cause.PROCESS_DIED,
}
DEVICES = [
    {"evidence": "amd-hardware"},
    {"evidence": "predicted"},
    {"evidence": "software", "backend": "directml", "computes_nothing": True},
]


def random_matrix(seed):
    chance, cells = random.Random(seed), []
    for op in chance.sample(OPS, chance.randint(4, len(OPS))):
        habit = chance.choice([*CAUSES, "pass", "fallback", "not_applicable"]), chance.choice([0.1, 0.5, 1])
        keys = [
            CellKey("ops", op, dtype, phase) for dtype in ("float32", "float16") for phase in ("forward", "backward")
        ]
        cells += [_random_cell(chance, key, *habit) for key in chance.sample(keys, chance.randint(1, 4))]
    return matrix_of(*cells, **DEVICES[seed % len(DEVICES)])


def _random_cell(chance, key, trouble, rate):
    def case(family, kind):
        plain = Outcome(status="pass", family=family, kind=kind, placement="device", options=None if kind else 0)
        if trouble == "pass" or chance.random() >= rate:
            return plain
        if trouble == "fallback":
            return Outcome(status="pass", family=family, placement="fallback", fallback_ops=[f"aten::{key.name}"])
        if trouble == "not_applicable":
            return Outcome(status="not_applicable", family=family)
        return plain.failed(CAUSES[trouble], f"It went wrong in `{key.name}`.", trouble)

    cases = [case(*kind) for kind in KINDS]
    cell = to_cell(key, cases)
    return as_working(cell) if cell.status == "unsupported" and ordinary_cases_pass(cases) else cell
