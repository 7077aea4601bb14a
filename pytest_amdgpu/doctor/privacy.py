"""Keeps secrets and the names of people and machines out of a diagnosis, which gets pasted into bug reports."""

from collections.abc import Callable

import msgspec

from pytest_amdgpu.doctor.facts import Facts, Probe, Step
from pytest_amdgpu.results.privacy import without_paths

_Clean = Callable[[str], str]


def anonymous_facts(facts: Facts, clean: _Clean = without_paths) -> Facts:
    """Cleans the fields that hold free text."""
    replace = msgspec.structs.replace
    return replace(
        facts,
        system=replace(facts.system, release=clean(facts.system.release)),
        variables={name: clean(value) for name, value in facts.variables.items()},
        torch_failure=facts.torch_failure and _step(facts.torch_failure, clean),
        opencl=facts.opencl and _probe(facts.opencl, clean),
        hip=[replace(answer, failure=answer.failure and _step(answer.failure, clean)) for answer in facts.hip],
        probes={name: _probe(probe, clean) for name, probe in facts.probes.items()},
    )


def _probe(probe: Probe, clean: _Clean) -> Probe:
    return msgspec.structs.replace(probe, steps=[_step(step, clean) for step in probe.steps])


def _step(step: Step, clean: _Clean) -> Step:
    return msgspec.structs.replace(step, detail=clean(step.detail))
