"""Keeps the names of people and machines out of a diagnosis, which gets pasted into bug reports."""

import contextlib
import getpass
import os
import re
import socket

import msgspec

from pytest_amdgpu.doctor.facts import Facts, Probe, Step
from pytest_amdgpu.matrix.privacy import without_paths

# These identify nobody, and error texts can't be recognised without them.
_COMMON_NAMES = {"root", "user", "amd", "amdgpu", "rocm", "hip", "cuda", "torch", "pytorch", "gpu", "python"}
_COMMON_NAMES |= {"ubuntu", "debian", "fedora", "arch", "linux", "wsl", "wsl2", "docker", "localhost", "kernel"}


def anonymous(text: str) -> str:
    home = os.path.expanduser("~")
    text = without_paths(text)
    if len(home) > len("/root"):
        text = text.replace(home, "~")
    for name, stand_in in _names().items():
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text.encode(errors="replace").decode()  # undecodable bytes in a variable can't be written as JSON


def anonymous_facts(facts: Facts) -> Facts:
    """Cleans the fields that hold free text."""
    replace = msgspec.structs.replace
    return replace(
        facts,
        system=replace(facts.system, release=anonymous(facts.system.release)),
        variables={name: anonymous(value) for name, value in facts.variables.items()},
        torch_failure=facts.torch_failure and _step(facts.torch_failure),
        opencl=facts.opencl and _probe(facts.opencl),
        probes={name: _probe(probe) for name, probe in facts.probes.items()},
    )


def _probe(probe: Probe) -> Probe:
    return msgspec.structs.replace(probe, steps=[_step(step) for step in probe.steps])


def _step(step: Step) -> Step:
    return msgspec.structs.replace(step, detail=anonymous(step.detail))


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST", os.environ.get("SUDO_USER", ""): "USER"}
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    telling = [name for name in names if len(name) > 1 and not name.isdigit() and name.lower() not in _COMMON_NAMES]
    return {name: names[name] for name in sorted(telling, key=len, reverse=True)}
