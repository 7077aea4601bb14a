"""What a user can do about a fault."""

import re

from pytest_amdgpu.base.advice import advice_for, likeliest, table
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.findings.symptoms import FALLBACK, MISSING, Fault
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.triggers import ORDINARY

ON_THE_CPU = "Run this op on the CPU: move its inputs with .cpu(), and its result back."
IN_FLOAT32 = "Compute it in float32, and cast the result."
MEASURE_AGAIN = "Measure again with this release, which no longer raises this alarm."
_NO_OUT = "Leave out= out, and use the result that the op returns."
_BY_THEME = {
    "layout": "Call .contiguous() on the op's inputs.",
    "in-place": "Use the form that returns a new tensor.",
    "into-view": "Compute into a new tensor, and copy_() that into the view.",
    "out": _NO_OUT,
    "out-resized": _NO_OUT,
    "aliasing": "Pass or keep a .clone().",
    "dtypes": "Cast the operands to one dtype first.",
    "dtypes-in-place": "Cast the operands to one dtype first.",
    "scalar": "Make the number a tensor of the same dtype, on the device.",
    "empty": "Skip the call when an input is empty.",
    "0-d": "Give the input one dimension, with .reshape(1).",
    "rank": "Merge dimensions first.",
    "size": "Split the input into smaller pieces, and check them against the CPU.",
    "one-gradient": "Let all of the op's inputs require a gradient.",
}
_BY_KIND = {
    "cast": "Make the cast on the CPU, and move its result back.",
    "dtype argument": "Cast the input with .to() first, and leave dtype= out.",
    "float32 parameters": "Give the layer's parameters the dtype of its input.",
}
"""Kinds of the theme `dtypes` in which no two operands differ."""
_OF_OPTIMIZERS = re.compile(r"lerp|addcdiv|addcmul|_foreach_\w+|_fused_(adam|sgd|adagrad)\w*")
_BY_CAUSE = {
    Cause.WRONG_WHEN_COMPILED.code: "Keep the lines that the example names out of compiled code.",
    Cause.WRONG_ON_REPLAY.code: 'Do not capture graphs, nor compile with mode="reduce-overhead".',
    Cause.WRONG_COPY.code: "Copy through the CPU. On Linux, try booting with iommu=pt.",
    Cause.WRONG_COLLECTIVE.code: "Try NCCL_P2P_DISABLE=1, or on Linux booting with iommu=pt, and measure again.",
    Cause.WRONG_DISTRIBUTED_STEP.code: "Train on one card. The tests of the collectives may name the call behind this.",
}
_BY_NATURE = {
    FALLBACK: "Each call waits for a copy to the CPU and back. Keep it out of hot loops.",
    "leak": "Restart long jobs from a checkpoint before memory runs out.",
    "not-run": "Measure them with --amd-rerun=failed.",
}


def advice(fault: Fault, working_dtypes: list[str]) -> str:
    """Words the best workaround for a fault, a verified one first, and any release of torch that fixes it."""
    known = KNOWN_ISSUES.get(fault.site) if fault.scope == "known" else None
    upgrade = f"It is fixed in torch {known.fixed_in}." if known and known.fixed_in else ""
    remedy = verified(fault) or _particular(fault) or _general(fault, working_dtypes)
    return " ".join(filter(None, [_caller(fault), remedy, upgrade]))


def verified(fault: Fault) -> str:
    """A workaround that was tried on the device and helped, or "" if there is none."""
    # A slow kernel's hint is the layout that was measured to be faster. A cell's workaround is for what stops it.
    tried = (
        s.cell.hint if s.nature == "slow" else s.cell.metrics.get("workaround")
        for s in fault.symptoms
        if s.nature != FALLBACK or s.cell.status == "pass"
    )
    return str(next(filter(None, tried), ""))


def _caller(fault: Fault) -> str:
    """Advice about an op is of no use to a reader who can't find it in their code."""
    if fault.scope not in ("kernel", "op") or not _OF_OPTIMIZERS.fullmatch(fault.site):
        return ""
    return f"The optimizer calls `{fault.site}` in every step, so it may not be in your own code."


def _particular(fault: Fault) -> str:
    if fault.scope == "known":
        return ""
    if fault.title and fault.site in table():
        return table()[fault.site].fix
    row = advice_for(f"aten::{fault.site}")
    if fault.nature == FALLBACK or (row and fault.nature == MISSING and fault.broad_dtypes):
        return row.fix if row else ""
    for symptom in fault.symptoms[:20]:
        decides, cell = any(problem.decides for problem in symptom.problems), symptom.cell
        if decides and (found := likeliest(cell.detail, " ".join(cell.aten_ops))):
            return found.fix
    return ""


def _general(fault: Fault, working_dtypes: list[str]) -> str:
    if fault.nature in _BY_NATURE:
        return _BY_NATURE[fault.nature]
    if codes := sorted(fault.codes & _BY_CAUSE.keys()):
        return _BY_CAUSE[codes[0]]
    kinds = {problem.kind for symptom in fault.symptoms for problem in symptom.problems}
    if fault.theme == "dtypes" and "mixed dtypes" not in kinds and (own := sorted(kinds & _BY_KIND.keys())):
        return _BY_KIND[own[0]]
    if fault.theme != ORDINARY and fault.theme in _BY_THEME:
        return _BY_THEME[fault.theme]
    if "float32" in working_dtypes:
        return IN_FLOAT32
    if all(not symptom.cell.traits.is_catalogue for symptom in fault.symptoms) and not fault.kernels:
        return "" if fault.symptoms[0].cell.traits.is_users else "The ops suite may name the op behind this."
    return ON_THE_CPU
