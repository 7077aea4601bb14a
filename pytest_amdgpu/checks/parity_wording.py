"""Words how a model compared with the CPU."""

from msgspec.structs import replace

from pytest_amdgpu.checks.model_parity import Parity
from pytest_amdgpu.checks.op_problems import distinct, kind_of
from pytest_amdgpu.checks.parity import race_note, with_op_findings
from pytest_amdgpu.checks.sensitivity import Gap, Sensitivity
from pytest_amdgpu.results.causes import Cause
from pytest_amdgpu.results.outcomes import Outcome


def parity_outcome(parity: Parity) -> Outcome:
    """Turns a comparison with the CPU into a pass or a failure, or raises the model's own exception again."""
    __tracebackhide__ = True
    if parity.error:
        if lines := [*map(str, parity.ops.raising_ops), *map(str, distinct(parity.ops.wrong_ops))]:
            _add_note(parity.error, "\n".join(["Checked op by op:", *lines]))
        raise parity.error
    outcome = with_op_findings(Outcome(status="pass"), parity.ops)
    if wrong_ops := distinct(parity.ops.wrong_ops):
        outcome = replace(outcome, kind=kind_of(wrong_ops[0]))
    notes = list(outcome.notes)
    for name in parity.uncompiled:
        notes.append(f"Not checked: the compiled code of {name}, since a copy does not keep `compile()`.")
    if parity.draws_random_numbers:
        how = "were compared in eval mode" if parity.outputs_compared else "were not compared"
        notes.append(f"The model draws random numbers, so its outputs {how}.")
    if parity.max_output_error is not None:
        outcome = outcome.with_metrics({"max_output_error": parity.max_output_error})
    if parity.gap and parity.ops.races and not parity.has_wrong_form:
        notes.append(race_note(parity.ops))
    elif parity.gap and parity.sensitivity and not parity.sensitivity.unexplained:
        notes.append(_describe(parity.gap, parity.sensitivity))
    elif difference := _difference(parity):
        cause = Cause.WRONG_OP if wrong_ops else Cause.WRONG_OUTPUT
        detail = f"{outcome.detail}\n{difference} {_why_it_counts(parity)}".strip()
        outcome = outcome.failed(cause, detail, words=outcome.cause)
    return replace(outcome, notes=notes)


def _add_note(error: Exception, note: str) -> None:
    """`add_note` came with Python 3.11; pytest shows the notes on 3.10 too."""
    vars(error).setdefault("__notes__", []).append(note)


def _difference(parity: Parity) -> str:
    if parity.one_sided:
        return f"{parity.one_sided} exists on only one of the CPU and the device."
    return f"Against the CPU, {parity.gap}." if parity.gap else ""


def _why_it_counts(parity: Parity) -> str:
    if error := parity.sensitivity_failure:
        return f"Whether the model is that sensitive to rounding could not be measured: {error!r:.200}"
    if parity.sensitivity and (gap := parity.sensitivity.unexplained):
        movement = _percent(parity.sensitivity.movements[gap.name])
        return f"Rounding does not explain that: {gap}, and rounding moves it by {movement}."
    return ""


def _describe(gap: Gap, sensitivity: Sensitivity) -> str:
    sentences = [f"The model is sensitive to rounding: against the CPU, {gap}, though no op is wrong."]
    if flips := sensitivity.reference.flips:
        function, number = next(iter(flips))
        sentences.append(
            f"Rounding tips {flips.total():,} of its choices, first in call {number} to `{function}`. "
            f"With the device's choices the CPU is within {_percent(sensitivity.errors[gap.name])}."
        )
    if movement := sensitivity.movements.get(gap.name):
        sentences.append(f"On the CPU, rounding alone moves it by {_percent(movement)}.")
    if blurred := sensitivity.blurred:
        sentences.append(f"Rounding moves {blurred[0]} so far that comparing says little; each op's check stands.")
    return " ".join(sentences)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
