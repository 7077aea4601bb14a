"""What the pages' scripts are given to draw: cells, findings, suites, and the figures that cells are compared by."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from pytest_amdgpu.report.finding_text import facts
from pytest_amdgpu.report.text import command_line
from pytest_amdgpu.report.wording import exceptions, is_predicted_speed
from pytest_amdgpu.results.document import FAILING, Cell, Evidence, Problem
from pytest_amdgpu.results.fallbacks import falls_back, ops_on_cpu
from pytest_amdgpu.results.false_alarms import only_false_alarms
from pytest_amdgpu.results.findings.finding import Finding
from pytest_amdgpu.results.known_issues import KNOWN_ISSUES
from pytest_amdgpu.results.origins import fault_ids
from pytest_amdgpu.results.suites import ALL_SUITES
from pytest_amdgpu.results.summary import kind_label, script_path
from pytest_amdgpu.results.support import in_cell, verdict

_SHOWN_APART = ("Example", "What to do", "Report", "Real models", "Models")


def finding_details(finding: Finding, evidence: Evidence) -> dict[str, Any]:
    """What a finding shows once it is opened."""
    relabelled = {"Still works": "No known blocker"} if evidence == "predicted" else {}
    return {
        "id": finding.id,
        "link": finding.link,
        "facts": [
            (relabelled.get(label, label), text) for label, text in facts(finding).items() if label not in _SHOWN_APART
        ],
        "example": {name: getattr(finding.example, name) for name in ("cell", "detail", "script")},
        "issue_command": command_line("pytest-amdgpu", "findings", "matrix.json", "--issue", finding.id),
        "rerun_option": command_line(f"--amd-rerun={finding.id}"),
    }


def introduce_suites(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The title and explanation of each: the known suites in their order, then the others alphabetically."""
    present = set(names)
    known = {name: (suite.title, suite.explanation) for name, suite in ALL_SUITES.items() if name in present}
    return known | {name: (name, "") for name in sorted(present - known.keys())}


_SHAPE_MODES = ("fixed shapes", "changing shapes")


def figures_of(cell: Cell) -> dict[str, float]:
    """Picks the measurements by which a cell is compared across devices."""
    present = (name for name in cell.traits.main_metrics if _is_number(cell.metrics.get(name)))
    main = {name: cell.metrics[name]} if (name := next(present, "")) else {}
    return main | _memory_figures(cell) if cell.traits.measures_memory else main


def _memory_figures(cell: Cell) -> dict[str, float]:
    """Live tensors can be counted even where the backend has no counter, and so no peak."""

    def growth(*gauges: str) -> float | None:
        return _largest(_at(cell.metrics, mode, "growth_per_step", gauge) for mode in _SHAPE_MODES for gauge in gauges)

    samples = _at(cell.metrics, _SHAPE_MODES[0], "bytes", "live tensors")
    found = {
        "tensor_bytes": _largest(samples) if isinstance(samples, list) else None,
        "growth_bytes": growth("device", "live tensors"),
        # The host's memory drifts in healthy runs too.
        "host_growth_bytes": growth("host heap", "host") if cell.status == "leak" else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _largest(values: Iterable[Any]) -> float | None:
    numbers: list[float] = [value for value in values if _is_number(value)]
    return max(numbers, default=None)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def exceptions_of(cell: Cell, evidence: Evidence) -> str:
    """Models have no ordinary samples to go by, but one that fails only under inference_mode ran under no_grad."""
    said = exceptions(cell, evidence)
    if said or not cell.problems or not all(map(is_of_inference_mode, cell.problems)):
        return said
    is_checked = evidence != "predicted" and "routing" not in cell.metrics
    return f"{'works' if is_checked else 'no known blocker'}, except: under inference_mode"


def is_of_inference_mode(problem: Problem) -> bool:
    """Whether a problem comes from the case that runs under `torch.inference_mode`."""
    return (problem.family, problem.kind) == ("modes", "inference_mode")


def is_broken(cell: Cell, evidence: Evidence) -> bool:
    """An op that fails in its ordinary calls, and not just in some kinds of case."""
    return cell.status in FAILING and cell.traits.is_catalogue and in_cell(cell, evidence).level == "fails"


def culprit_of(cell: Cell) -> str:
    """Returns `pytorch` or `tool` for a cell in which nothing is the device's fault, and otherwise ""."""
    if only_false_alarms(cell):
        return "tool"
    is_the_devices = any(x.status in FAILING and not x.known_fault for x in cell.problems)
    return "pytorch" if cell.status in FAILING and fault_ids(cell) and not is_the_devices else ""


def placement_of(cell: Cell) -> str:
    """Where its work ran. A fallback that raised ran nowhere."""
    return "fallback" if falls_back(cell) else "unknown" if cell.placement == "fallback" else cell.placement


def cell_data(cell: Cell, evidence: Evidence) -> dict[str, Any]:
    """Converts a cell to what a page's scripts read, without its empty fields."""
    fields: dict[str, Any] = msgspec.structs.asdict(cell) | {
        "status": verdict(cell, evidence),
        "placement": placement_of(cell),
        "fallback_ops": ops_on_cpu(cell),
        "predicted": evidence == "predicted",
        "problems": [
            msgspec.structs.asdict(problem) | {"label": kind_label(problem.family, problem.kind)}
            for problem in cell.problems
        ],
        "metrics": {} if is_predicted_speed(cell, evidence) else spell_non_finite(cell.metrics),
        "figures": figures_of(cell) if cell.traits.measures_memory else {},
        "exceptions": exceptions_of(cell, evidence),
        "broken": is_broken(cell, evidence),
        "culprit": culprit_of(cell),
        "known_faults": [
            {"summary": fault.summary, "link": fault.link} for fault in map(KNOWN_ISSUES.get, fault_ids(cell)) if fault
        ],
        "script_path": script_path(cell) if cell.script else "",
    }
    # Most fields of most cells are empty; data.js puts them back.
    return {name: value for name, value in fields.items() if value}


def spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and an error of `inf` is worth showing."""
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
