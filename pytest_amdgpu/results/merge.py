"""Joins the parts of a run into one matrix."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.results.document import SKIPPED_AS_KNOWN, Environment, Matrix, RunInfo

Part = tuple[str, Matrix]
"""With its name."""


def environment_differences(first: Environment, second: Environment) -> list[str]:
    """Words each way in which two runs' devices or software differ."""
    return _differences(environment_facts(first), environment_facts(second))


def environment_facts(environment: Environment) -> dict[str, object]:
    facts = msgspec.structs.asdict(environment)
    # Identical GPUs differ in their index, and a little in the memory that the firmware leaves.
    del facts["device"], facts["computes_nothing"]
    facts["memory (GiB)"] = round((facts.pop("memory_bytes") or 0) / 2**30)
    facts["python"] = ".".join(environment.python.split(".")[:2])
    return {**facts.pop("versions"), **facts.pop("settings"), **facts}


def conditions_of(environment: Environment | None, run: RunInfo) -> dict[str, str]:
    """All that a cell's result depends on."""
    facts = environment_facts(environment) if environment else {}
    facts |= {"pytest-amdgpu": run.tool_version, "--amd-depth": run.depth, "--amd-cases": ",".join(run.families)}
    return {name: str(fact) for name, fact in (facts | run.options).items()}


def changed_conditions(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Returns the old and the new value of each condition that differs between two runs."""
    pairs = {name: (then.get(name) or "not set", now.get(name) or "not set") for name in {**then, **now}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _differences(first: dict[str, object], second: dict[str, object]) -> list[str]:
    names = [name for name in first | second if first.get(name) != second.get(name)]
    return [f"{name} ({first.get(name)!r} and {second.get(name)!r})" for name in names]


def merge(parts: Sequence[Part], allow_incomplete: bool = False) -> Matrix:
    """The order of the parts makes no difference."""
    parts = sorted(parts, key=lambda part: (part[1].run.shard, part[1].run.started, part[0]))
    _check_alike(parts)
    gaps = [*_missing_shards(parts), *(gap for part in parts if (gap := _unfinished(*part)))]
    owners: dict[str, str] = {}
    for name, matrix in parts:
        if twice := [cell.id for cell in matrix.cells if cell.id in owners]:
            raise SetupError(
                f"{owners[twice[0]]} and {name} overlap: both have {_some(twice)}. Give each cell's result once."
            )
        owners.update(dict.fromkeys((cell.id for cell in matrix.cells), name))
    if gaps and not allow_incomplete:
        raise SetupError(f"{'; '.join(gaps)}. Run what is missing, or add --allow-incomplete.")
    matrices = [matrix for _, matrix in parts]
    run = msgspec.structs.replace(
        matrices[0].run,
        started=min(matrix.run.started for matrix in matrices),
        seconds=round(sum(matrix.run.seconds for matrix in matrices), 1),
        shard="",
    )
    return msgspec.structs.replace(
        matrices[0],
        complete=not gaps and all(matrix.complete for matrix in matrices),
        run=run,
        witnessed=any(matrix.witnessed for matrix in matrices),  # the others got their origins when they were read
        uncatalogued_ops=sorted({op for matrix in matrices for op in matrix.uncatalogued_ops}),
        cells=sorted((cell for matrix in matrices for cell in matrix.cells), key=lambda cell: cell.id),
    )


def _check_alike(parts: Sequence[Part]) -> None:
    def facts(matrix: Matrix) -> dict[str, object]:
        run = {name: getattr(matrix.run, name) for name in ("depth", "families", "tool_version", "options")}
        return {**environment_facts(matrix.environment), "evidence": matrix.evidence, **run}

    first_name, first = parts[0]
    for name, matrix in parts[1:]:
        if differences := _differences(facts(first), facts(matrix)):
            raise SetupError(
                f"{first_name} and {name} are from differing environments: {', '.join(differences)}. "
                "To show them side by side, use `pytest-amdgpu report`."
            )


def _missing_shards(parts: Sequence[Part]) -> list[str]:
    runs: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for name, matrix in parts:
        if not matrix.run.shard:
            continue
        label = re.fullmatch(r"([1-9]\d{0,3})/([1-9]\d{0,3})", matrix.run.shard)
        if not label or int(label[1]) > int(label[2]):
            raise SetupError(f"{name}: its shard, {matrix.run.shard!r:.40}, is not I/N. Make the file again.")
        shards = runs[matrix.run.plan, int(label[2])]
        if int(label[1]) in shards:
            raise SetupError(f"{shards[int(label[1])]} and {name} overlap: both are shard {label[0]}. Give it once.")
        shards[int(label[1])] = name
    gaps = []
    for (_, count), shards in runs.items():
        if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in shards]:
            whose = f" from the run of {_some([*shards.values()])}, whose tests or options differ from the others'"
            gaps.append(f"shard {_some(missing)} is missing{whose if len(runs) > 1 else ''}")
    return gaps


def _unfinished(name: str, matrix: Matrix) -> str:
    not_run = [cell for cell in matrix.cells if cell.status == "not_run"]
    if lost := [cell.id for cell in not_run if SKIPPED_AS_KNOWN not in cell.metrics]:
        return f"{name} is incomplete: {_some(lost)} did not run"
    return "" if matrix.complete or not_run else f"{name} is incomplete"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
