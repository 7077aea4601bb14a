"""Keeps the names of people and machines out of a diagnosis, which gets pasted into bug reports."""

import msgspec

from pytest_amdgpu.doctor.facts import Facts, Probe, Step
from pytest_amdgpu.matrix.privacy import without_paths


def anonymous_facts(facts: Facts) -> Facts:
    """Cleans the fields that hold free text."""
    replace = msgspec.structs.replace
    return replace(
        facts,
        system=replace(facts.system, release=without_paths(facts.system.release)),
        variables={name: without_paths(value) for name, value in facts.variables.items()},
        torch_failure=facts.torch_failure and _step(facts.torch_failure),
        opencl=facts.opencl and _probe(facts.opencl),
        hip=[replace(answer, failure=answer.failure and _step(answer.failure)) for answer in facts.hip],
        probes={name: _probe(probe) for name, probe in facts.probes.items()},
    )


def _probe(probe: Probe) -> Probe:
    return msgspec.structs.replace(probe, steps=[_step(step) for step in probe.steps])


def _step(step: Step) -> Step:
    return msgspec.structs.replace(step, detail=without_paths(step.detail))
