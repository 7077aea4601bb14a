"""A diagnosis for the terminal, for a bug report and for programs."""

import itertools
import json
import re
import shutil
import textwrap
from collections.abc import Iterator

import msgspec

from pytest_amdgpu.backends.protocol import DeviceInfo
from pytest_amdgpu.doctor.diagnosis import Diagnosis
from pytest_amdgpu.doctor.facts import STAGES, Facts, Gpu, Probe
from pytest_amdgpu.doctor.findings import COMMAND_INDENT, Finding, with_commands
from pytest_amdgpu.report.text import markdown_text, printable

_LABEL_WIDTH = 11


def as_json(document: object) -> str:
    """Writes a report as JSON in ASCII, which survives any code page and any shell's redirection."""
    return json.dumps(msgspec.to_builtins(document), indent=1)


def as_text(diagnosis: Diagnosis) -> str:
    """The findings come last, where the eye is when the command ends."""
    rows, previous = [], ""
    for label, value in _rows(diagnosis.facts):
        rows.append(_wrapped(value, printable(label if label != previous else "").ljust(_LABEL_WIDTH - 1) + " "))
        previous = label
    parts = ["\n".join(rows), findings_as_text(diagnosis.findings), _indented(_advice(diagnosis), "")]
    return "\n\n".join(filter(None, [*parts, _verdict(diagnosis)]))


def findings_as_text(findings: list[Finding]) -> str:
    """Words each finding and its fix for a terminal."""
    return "\n\n".join(
        f"{finding.severity.upper()} {finding.id}\n{_wrapped(finding.message, '  ')}\n"
        + _indented(f"Fix: {finding.fix}", "  ")
        for finding in findings
    )


def as_markdown(diagnosis: Diagnosis) -> str:
    """Words a diagnosis for a bug report, with the facts that `doctor --from` reads back."""
    rows = [f"| {_inline(label)} | {_inline(value)} |" for label, value in _rows(diagnosis.facts)]
    saved = {"format_version": diagnosis.format_version, "kind": diagnosis.kind, "facts": diagnosis.facts}
    parts = [
        "### pytest-amdgpu doctor",
        _inline(_verdict(diagnosis)),
        findings_as_markdown(diagnosis.findings),
        _markdown_block(_advice(diagnosis)),
        "\n".join(["| Fact | Value |", "|---|---|", *rows]),
        "<details><summary>The facts, for <code>pytest-amdgpu doctor --from FILE</code></summary>",
        _fenced(json.dumps(msgspec.to_builtins(saved)), "json"),
        "</details>",
    ]
    return "\n\n".join(filter(None, parts))


def findings_as_markdown(findings: list[Finding]) -> str:
    """Words each finding and its fix for a bug report."""
    return "\n\n".join(
        f"**{finding.severity} `{finding.id}`**: {_inline(finding.message)}\n\n{_markdown_block(f'Fix: {finding.fix}')}"
        for finding in findings
    )


def _verdict(diagnosis: Diagnosis) -> str:
    if not diagnosis.usable:
        return "No AMD backend is usable."
    stand_in = any(finding.id == "not-amd-hardware" for finding in diagnosis.findings)
    usable = ", ".join(map(printable, diagnosis.usable))
    return f"Usable: {usable}, on a stand-in for AMD hardware." if stand_in else f"Usable: {usable}."


def _advice(diagnosis: Diagnosis) -> str:
    if not (best := diagnosis.recommendation):
        return ""
    sentence = f"Recommended: {best.backend}, because {best.reason}."
    if best.backend in diagnosis.usable:
        return with_commands(f"{sentence} To test it:", f"pytest-amdgpu run --amd-backend={best.backend}")
    if best.commands and any(
        all(command in finding.fix for command in best.commands) for finding in diagnosis.findings
    ):
        return f"{sentence} The commands are above."
    return f"{sentence} It is installed." if best.installed else with_commands(sentence, *best.commands)


def _rows(facts: Facts) -> Iterator[tuple[str, str]]:
    system = facts.system
    container = system.container and f"in a {system.container} container"
    yield (
        "System",
        _listed(f"{system.os} ({system.release})" if system.release else system.os, system.machine, container),
    )
    yield "Python", _listed(system.python, system.shell and f"started from {system.shell}")
    for line in [_gpu(gpu) for gpu in facts.gpus] or ["none listed"]:
        yield "GPU", line
    nodes = ("/dev/dxg",) if system.os == "WSL2" else ("/dev/kfd", "/dev/dri")
    if states := [f"{node} {system.nodes[node]}" for node in nodes if node in system.nodes]:
        yield "Access", _listed(*states)
    for answer in facts.hip:
        cards = [f"{index}: {_listed(card.name, card.target)}" for index, card in enumerate(answer.cards)]
        for line in cards or [answer.failure.detail if answer.failure else "lists no GPU"]:
            yield "HIP", f"{line} ({answer.whose})"
    for device in facts.opencl.devices if facts.opencl else []:
        yield "OpenCL", _device(device)
    if facts.opencl and facts.opencl.failure:
        yield "OpenCL", facts.opencl.failure.detail
    if build := facts.torch:
        runtime = f"HIP {build.hip}" if build.hip else build.cuda and f"CUDA {build.cuda}"
        yield "torch", _listed(build.version, runtime or "CPU build", " ".join(build.targets))
    elif "torch" in facts.packages:
        yield "torch", _listed(facts.packages["torch"].version, "does not import")
    else:
        yield "torch", "not installed"
    for line in facts.torch_failure.detail.splitlines() if facts.torch_failure else []:
        yield "torch", line
    if packages := [f"{name} {package.version}".strip() for name, package in facts.packages.items() if name != "torch"]:
        yield "Packages", _listed(*packages)
    for name, value in facts.variables.items():
        yield "Variables", f"{name}={value}"
    for backend, probe in facts.probes.items():
        yield from ((backend, line) for line in _probe(probe))


def _probe(probe: Probe) -> Iterator[str]:
    for device in probe.devices:
        yield _device(device) + (" <- probed" if device.index == probe.chosen and len(probe.devices) > 1 else "")
    if probe.cudnn:
        yield "cuDNN " + _listed(*(f"{key} {version}" for key, version in probe.cudnn.items()))
    if passed := [name for name in STAGES if probe.passed(name)]:
        yield f"passed: {_listed(*passed)}"
    failed = [step for step in probe.steps if step.status != "pass"]
    for (status, detail), steps in itertools.groupby(failed, lambda step: (step.status, step.detail)):
        first, *log = detail.splitlines() or [""]
        yield f"{status} in {_listed(*(step.name for step in steps))}: {first}"
        yield from log
    if probe.devices and (missed := [name for name in STAGES if all(step.name != name for step in probe.steps)]):
        yield f"not run: {_listed(*missed)}"


def _gpu(gpu: Gpu) -> str:
    kind = "integrated" if gpu.integrated else ""
    driver = gpu.driver and f"driver {gpu.driver}"
    return _listed(gpu.name, gpu.target, kind, _memory(gpu.memory_bytes), driver, gpu.problem)


def _device(device: DeviceInfo) -> str:
    kind = "software" if device.software else "integrated" if device.integrated else ""
    return f"{device.index}: {_listed(device.name, device.arch, kind, _memory(device.memory_bytes))}"


def _memory(size: int | None) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size and size.bit_length() < 64 else ""


def _listed(*items: str) -> str:
    return ", ".join(filter(None, items))


def _wrapped(text: str, start: str) -> str:
    width = min(max(shutil.get_terminal_size((110, 0)).columns, 60), 120) - 1
    whole_words = textwrap.TextWrapper(width, start, " " * len(start), break_long_words=False, break_on_hyphens=False)
    return whole_words.fill(printable(text))


def _indented(block: str, start: str) -> str:
    """Commands are never wrapped, so that they can be pasted."""
    return "\n".join(
        start + printable(line) if line.startswith(COMMAND_INDENT) else _wrapped(line, start)
        for line in block.splitlines()
    )


def _markdown_block(block: str) -> str:
    groups = itertools.groupby(block.splitlines(), lambda line: line.startswith(COMMAND_INDENT))
    return "\n\n".join(
        _fenced("\n".join(printable(line.strip()) for line in lines)) if commands else _inline(" ".join(lines))
        for commands, lines in groups
    )


def _inline(text: str) -> str:
    """Keeps plain code spans and the addresses in fixes, and escapes all else."""
    parts = re.split(r"(`[\w =./:()\"',-]+`|https://(?:github\.com|www\.amd\.com)/[\w./-]*\w)", printable(text))
    return "".join(part if index % 2 else markdown_text(f"x{part}x")[1:-1] for index, part in enumerate(parts))


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
