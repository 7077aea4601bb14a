"""Explains a log. Where a text has several causes, the log and this machine say which are likely."""

import re
from collections.abc import Iterator

from pytest_amdgpu.backends.tables import TARGETS
from pytest_amdgpu.base.advice import Explanation, explanations, signs_in, table
from pytest_amdgpu.doctor.facts import Facts
from pytest_amdgpu.doctor.findings import Finding
from pytest_amdgpu.doctor.hip_model import OVERRIDE
from pytest_amdgpu.results.privacy import without_paths

_LONGEST_QUOTE = 200
_SYSTEMS = {
    "WSL2": r"/dev/dxg|/usr/lib/wsl|microsoft-standard|\bWSL",
    "Windows": r"\b[A-Za-z]:\\|WinError",
    "Linux": r"/home/|/usr/|/opt/",
}
_NIGHTLY = r"\.dev20\d{6}\+rocm|\+rocm[\d.]+a20\d{6}"
_SIGNS = {"nightly": _NIGHTLY, "ZLUDA": r"ZLUDA|[Zz]luda"}
_MOST_LISTED_TARGETS = 3
_IN_WORDS = {
    "container": "a container",
    "override": OVERRIDE,
    "integrated": "an integrated GPU",
    "two-kinds": "an integrated GPU beside a discrete one",
    "several": "several cards",
    "nightly": "a nightly build",
    "attention": "fused attention in the program",
    "indexing": "an op that takes indices",
}


def traits_of(facts: Facts) -> set[str]:
    """Lists the properties of a machine that make one cause of an error likelier than another."""
    gpus = facts.amd_gpus
    discrete = sum(not gpu.integrated for gpu in gpus)
    holds = {
        "container": facts.system.container,
        "override": any(name.startswith(OVERRIDE) for name in facts.variables),
        "integrated": gpus and not discrete,
        "two-kinds": 0 < discrete < len(gpus),
        "several": discrete > 1,
        "nightly": facts.torch and re.search(_NIGHTLY, facts.torch.version),
    }
    return {facts.system.os, *(gpu.target for gpu in gpus if gpu.target), *(name for name in holds if holds[name])}


def traits_in(log: str) -> set[str]:
    """A log that names many targets lists a build's, and not the machine's."""
    targets = set(re.findall(r"\bgfx[0-9]{2,3}[0-9a-f]\b", log))
    targets |= {
        t.name for t in TARGETS.values() if t.pattern and re.search(rf"Radeon.{{0,20}}(?:{t.pattern})", log[:1_000_000])
    }
    system = [name for name, pattern in _SYSTEMS.items() if re.search(pattern, log)][:1]
    return {
        *system,
        *signs_in(log),
        *(targets if len(targets) <= _MOST_LISTED_TARGETS else ()),
        *(name for name, pattern in _SIGNS.items() if re.search(pattern, log)),
    }


def explain(log: str, facts: Facts) -> list[Finding]:
    """A machine with no AMD GPU is not the one that the log is from."""
    traits = traits_in(log) | (traits_of(facts) if facts.amd_gpus else set())
    findings = []
    for known in explanations(log):
        cause, fix = worded(known, traits)
        findings.append(
            Finding(known.id, known.severity, f'"{without_paths(known.quote)[:_LONGEST_QUOTE]}": {cause}', fix)
        )
    return findings


def worded(known: Explanation, traits: set[str]) -> tuple[str, str]:
    """The likeliest cause, and its fix followed by the other causes with theirs."""
    (cause, fix, why), *others = _ranked(known, traits)
    lead = f"Likely, given {' and '.join(why)}: {cause}" if why else cause
    return lead, "\n".join([fix, *(f"Or{_only_with(why)}: {cause} {fix}" for cause, fix, why in others)])


def _only_with(traits: list[str]) -> str:
    return f", with {' and '.join(traits)}" if traits else ""


def _ranked(known: Explanation, traits: set[str]) -> Iterator[tuple[str, str, list[str]]]:
    variants = table()[known.id].variants
    likely = [variant for variant in variants if variant["if"] and all(_holds(name, traits) for name in variant["if"])]
    possible = [v for v in variants if v not in likely and not any(_is_ruled_out(n, traits) for n in v["if"])]
    for variant in (
        *sorted(likely, key=lambda variant: -len(variant["if"])),
        {"cause": known.cause, "fix": known.fix, "if": []},
        *possible,
    ):
        yield variant["cause"], variant["fix"], [_IN_WORDS.get(name, name) for name in variant["if"]]


def _holds(name: str, traits: set[str]) -> bool:
    """`gfx11` is a generation and `gfx103` a family, whose targets have two more digits and one."""
    if name.startswith("gfx"):
        return any(name in (trait, trait[:-1], trait[:-2]) for trait in traits if trait.startswith("gfx"))
    return name in traits


def _is_ruled_out(name: str, traits: set[str]) -> bool:
    if name.startswith("gfx"):
        return any(trait.startswith("gfx") for trait in traits) and not _holds(name, traits)
    is_told_apart = {name, *traits} >= {"Windows", "Linux"} or {name, *traits} >= {"Windows", "WSL2"}
    return name in _SYSTEMS and name not in traits and is_told_apart
