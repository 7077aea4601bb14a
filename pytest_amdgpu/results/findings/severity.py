"""How serious a fault is: by what goes wrong, by how much, and by how common the call is."""

from typing import Literal, get_args

from pytest_amdgpu.results.catalogue import catalogue
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.findings.kernels import is_a_layer, is_in_models
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, WRONG, Fault, Symptom

Severity = Literal["critical", "high", "medium", "low", "gap"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
MEANINGS: dict[Severity, str] = {
    "critical": "A wrong result, with no error, in a common call",
    "high": "A crash or a hang, or a wrong result in a call that models seldom make",
    "medium": "An error, a leak, slowness, or a missing kernel that a model needs",
    "low": "An edge case, or an error only a little beyond rounding",
    "gap": "The backend says that it lacks this",
}
_SLIGHT = {"float64": 1e-6, "float32": 1e-4, "any": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""Relative errors up to these are beyond the tolerance, yet leave most of the digits that a model relies on."""
_MEASURED = (Cause.WRONG_VALUES.code, Cause.WRONG_OP.code)


def severity_of(fault: Fault, is_edge: bool, meets_a_model: bool) -> Severity:
    """Ranks a fault, from `critical` down to a feature that is merely missing.

    `is_edge` says that only unusual inputs set it off.
    """
    is_needed = meets_a_model or any(symptom.cell.traits.is_users for symptom in fault.all_symptoms)
    if fault.nature == MISSING:
        return "medium" if is_needed else "gap"
    if fault.nature == FALLBACK:
        return "medium" if is_needed else "low"
    if is_edge or slight_error(fault):
        return "low"
    if fault.nature == WRONG:
        return "critical" if is_needed or any(map(_is_common, fault.all_symptoms)) else "high"
    return "high" if fault.nature in ("crash", "hang") else "medium"


def slight_error(fault: Fault) -> float:
    """Returns a fault's largest relative error, if that was measured and is slight in every case, or else 0."""
    errors = [(error, s.cell.dtype) for s in fault.all_symptoms for error in _errors(s)]
    is_slight = fault.nature == WRONG and all(0 < error <= _SLIGHT.get(dtype, 0) for error, dtype in errors)
    return max(error for error, _ in errors) if is_slight else 0.0


def _errors(symptom: Symptom) -> list[float]:
    # An older matrix has only the largest error of the whole cell, which is at least each problem's.
    of_cell = symptom.cell.metrics.get("max_rel_error")
    bound = of_cell if isinstance(of_cell, float) else 0.0
    return [(problem.max_rel_error or bound) if problem.code in _MEASURED else 0.0 for problem in symptom.problems]


def _is_common(symptom: Symptom) -> bool:
    """Models call the op, or it is wrong for anyone who calls it at all."""
    cell = symptom.cell
    if not cell.traits.is_catalogue or cell.name not in catalogue():
        return True
    return cell.dtype != "float64" and (symptom.is_broad or is_in_models(cell.name) or is_a_layer(cell.name))
