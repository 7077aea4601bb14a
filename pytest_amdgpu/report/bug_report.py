"""A finding as a bug report in Markdown, ready to paste."""

import re

from pytest_amdgpu.report.finding_text import facts
from pytest_amdgpu.report.text import counted, markdown_text
from pytest_amdgpu.report.wording import caveats
from pytest_amdgpu.results.document import Matrix
from pytest_amdgpu.results.findings.finding import Finding

_PYTORCH = "https://github.com/pytorch/pytorch/issues"
_TRACKERS = {
    "rocm": "https://github.com/ROCm/TheRock/issues",
    "directml": "https://github.com/microsoft/DirectML/issues",
    "opencl": "https://github.com/artyom-beilis/pytorch_dlprim/issues",
    "vulkan": "https://github.com/zainsharief/torchvulkan/issues",
    "cuda": _PYTORCH,
    "cpu": _PYTORCH,
}
_EXPECTED = {
    "mismatch": "The result that the CPU gives, within rounding.",
    "leak": "Memory stays level from step to step.",
    "slow": "A time near what this device's own matrix throughput and bandwidth allow.",
    "pass": "The op runs on the device.",
}
_LONGEST_SCRIPT = 60_000
"""GitHub takes 65,536 characters."""


def tracker(finding: Finding, matrix: Matrix) -> str:
    """A sentence."""
    if finding.origin == "tool":
        return "It belongs in no tracker: it is a false alarm of an older pytest-amdgpu, and has been fixed."
    if finding.link:
        return f"It is already reported, so add to {finding.link}"
    if finding.origin == "pytorch":
        return f"It belongs in PyTorch's tracker: {_PYTORCH}"
    if matrix.evidence in ("simulated", "predicted"):
        return "It belongs in no tracker yet, since the device was simulated. Measure a real one first."
    backend = matrix.environment.backend
    if backend == "rocm" and finding.status == "unsupported":  # PyTorch's own code decides what has a kernel
        return f"It belongs in PyTorch's tracker, with [ROCm] in the title: {_PYTORCH}"
    if backend in _TRACKERS:
        return f"It belongs in this tracker: {_TRACKERS[backend]}"
    return "It belongs in the tracker of the package that gives this backend."


def bug_report(finding: Finding, matrix: Matrix) -> list[str]:
    """Returns the lines of an issue about a finding, with its example and the versions that showed it."""
    example, environment = finding.example, matrix.environment
    about = {label: text for label, text in facts(finding).items() if label not in ("Example", "Report")}
    about["Workaround"] = about.pop("What to do", "")
    about["Kernels"] = ", ".join(finding.kernels[:20])
    versions = {
        "Device": " ".join(filter(None, [environment.device_name, environment.arch])),
        "Backend": environment.backend,
        "torch": environment.torch,
        **environment.versions,
        "Driver": environment.driver,
        "OS": environment.os,
        "Python": environment.python,
    }
    if example.script and len(example.script) <= _LONGEST_SCRIPT:
        steps = _fenced(example.script, "python")
    else:
        repeat = f"pytest-amdgpu run --amd-backend={environment.backend} --amd-rerun={finding.id}"
        steps = ["With the run's report in amd-report:", "", *_fenced(repeat, "sh")]
    found_by = f"Found by pytest-amdgpu {matrix.run.tool_version}".strip()
    return [
        f"<!-- {tracker(finding, matrix)} -->",
        f"# {markdown_text(finding.title)}",
        "",
        *(line for caveat in caveats(matrix) for line in (f"**{caveat}**", "")),
        *_list(about),
        *("", "## To reproduce", "", *steps),
        *("", "## Expected", "", _EXPECTED.get(finding.status, "The call succeeds, as it does on the CPU.")),
        *("", "## Actual", "", *_fenced(example.detail, "text")),
        *("", "## Versions", "", *_list(versions)),
        "",
        markdown_text(f"{found_by}, in {counted(len(finding.cells), 'cell')}, such as {example.cell}."),
    ]


def _list(said: dict[str, str]) -> list[str]:
    return [f"- {markdown_text(label)}: {markdown_text(text)}" for label, text in said.items() if text]


def _fenced(text: str, language: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return [fence + language, *text.strip().splitlines(), fence]
