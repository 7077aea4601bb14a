"""Judges what a project's requirements would install beside ROCm's torch. It needs no torch, and installs nothing."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.backends import rocm_targets
from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.backends.tables import RELEASES, numbers
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.files import read_text
from pytest_amdgpu.prediction.profile import Effect
from pytest_amdgpu.prediction.rocm import packages

if sys.version_info >= (3, 11):
    import tomllib
else:  # pytest requires it there
    import tomli as tomllib

_FOR_ROCM = re.compile(r"rocm|amd(?!64)|hip\b", re.IGNORECASE)
_FOR_OTHERS = re.compile(r"cuda|nvidia|cu\d\d|cpu|mac|apple|mps|xpu|npu|hpu|tpu|intel|directml|dml", re.IGNORECASE)
_OTHER_BUILD = re.compile(r"(?:\+|/whl/(?:nightly/)?)(cu\d+|cpu|xpu)")
_TORCHS = ("torch", "torchvision", "torchaudio")
_MARKERS = {
    "Linux": {"sys_platform": "linux", "os_name": "posix", "platform_machine": "x86_64"},
    "Windows": {"sys_platform": "win32", "os_name": "nt", "platform_machine": "AMD64"},
}
_UNPIN = "Allow any recent release, as in `torch>=2.4`, and install ROCm's torch first."


@dataclass(frozen=True)
class Remark:
    """Something that stands against one requirement."""

    effect: Effect
    subject: str
    cause: str
    fix: str
    place: str


@dataclass(frozen=True)
class _Entry:
    text: str
    place: str
    index: str = ""
    """The address that the project gives for it in another table."""
    problem: str = ""
    """If it stands for a file that could not be read, why."""


def project_of(start: Path) -> Path | None:
    """The nearest folder that declares requirements, looking no higher than the repository or the working folder."""
    start = start.absolute()
    for folder in (start, *start.parents):
        if _requirement_files(folder) or any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
            return folder
        if (folder / ".git").exists() or folder == Path.cwd():
            break
    return None


def judge_project(folder: Path, target: RocmTarget) -> Iterator[Remark]:
    """Yields a remark for each of a project's requirements that is a problem on the target.

    Only what every user has to install can block. Of the other files, such as requirements-dev.txt, it warns.
    """
    files = _requirement_files(folder)
    for_rocm = [file for file in files if _FOR_ROCM.search(file.stem)]
    usual = [file for file in files if file.name == "requirements.txt"]
    needed = (for_rocm if len(for_rocm) == 1 else []) if for_rocm else usual
    optional = for_rocm or [file for file in files if not _FOR_OTHERS.search(file.stem)]
    seen: set[Path] = set()
    entries = [entry for file in needed for entry in _read_list(file, folder, seen)]
    if not for_rocm:
        entries += _read_pyproject(folder / "pyproject.toml", target)
    for entry in entries:
        yield from _judge(entry, target, "raises")
    for file in optional:
        for entry in _read_list(file, folder, seen):
            yield from _judge(entry, target, "warning")


def _requirement_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("requirements*.txt"))


def _read_list(file: Path, project: Path, seen: set[Path]) -> Iterator[_Entry]:
    if file.resolve() in seen:
        return
    seen.add(file.resolve())
    name = file.relative_to(project).as_posix() if file.is_relative_to(project) else file.name
    try:
        lines = read_text(file, "requirements").splitlines()
    except SetupError as error:
        yield _Entry(name, name, problem=str(error).replace(str(file), name).rstrip("."))
        return
    for number, line in enumerate(lines, 1):
        while line.endswith("\\") and not line.lstrip().startswith("#") and any(lines[number:]):
            following = next(place for place in range(number, len(lines)) if lines[place])
            line, lines[following] = line[:-1] + lines[following], ""
        line = re.sub(r"(^|\s)#.*|\s--[a-z-]+[= ].*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[= ]*(.+)", line):
            yield from _read_list(file.parent / included[1], project, seen)
        elif (line := re.sub(r"^(-e|--editable)\s+", "", line)) and not line.startswith("-"):
            yield _Entry(line, f"{name}:{number}")


def _read_pyproject(file: Path, target: RocmTarget) -> list[_Entry]:
    if not file.is_file():
        return []
    try:
        text = read_text(file, "pyproject")
        document = tomllib.loads(text)
        declared = list(document.get("project", {}).get("dependencies", []))
        declared += _of_poetry(document.get("tool", {}).get("poetry", {}).get("dependencies", {}))
        uv = document.get("tool", {}).get("uv", {})
        return [_Entry(line, _place_in(text, line), _uv_index(uv, _name_in(line), target)) for line in declared]
    except (SetupError, ValueError, TypeError, AttributeError) as error:
        return [_Entry(file.name, file.name, problem=str(error).replace(str(file), file.name).rstrip("."))]


def _name_in(line: str) -> str:
    return re.split(r"[^\w.-]", line.strip())[0]


def _place_in(text: str, requirement: str) -> str:
    lines = text.splitlines()
    found = [number for number, line in enumerate(lines, 1) if requirement in line]
    found += [number for number, line in enumerate(lines, 1) if line.startswith(f"{_name_in(requirement)} ")]
    return f"pyproject.toml:{found[0]}" if found else "pyproject.toml"


def _of_poetry(dependencies: dict[str, Any]) -> Iterator[str]:
    for name, given in dependencies.items():
        table = {"version": given} if isinstance(given, str) else given
        if isinstance(table, dict) and not table.get("optional") and not table.keys() & {"platform", "markers"}:
            version = table.get("version", "*").strip()
            version = re.sub(r"^~(?!=)(\d+\.\d+)$", r"==\1.*", version)
            yield name + re.sub(r"^~(?!=)", "~=", re.sub(r"^(?=\d)", "==", version)).replace("^", ">=").lstrip("*")


def _uv_index(uv: dict[str, Any], name: str, target: RocmTarget) -> str:
    """The index that uv takes a package from when no extra is chosen."""
    sources = uv.get("sources", {}).get(name, [])
    for source in sources if isinstance(sources, list) else [sources]:
        applies = "marker" not in source or _holds(Marker(source["marker"]), target)
        if applies and not source.keys() & {"extra", "group"}:
            addresses = {index.get("name"): index.get("url", "") for index in uv.get("index", [])}
            return str(source.get("url") or addresses.get(source.get("index"), ""))
    return ""


def _holds(marker: Marker, target: RocmTarget) -> bool:
    return marker.evaluate({**_MARKERS[target.system], "platform_system": target.system, "extra": ""})


def _parse(text: str) -> Requirement | None:
    """None for a folder, or an address that tells no name."""
    address, _, marker = text.partition("; ")
    if re.match(r"[\w+]+://|[./]", text) or (address.endswith(".whl") and " @ " not in address):
        named = re.search(r"egg=([\w.-]+)|([\w.]+)-\d[^/]*\.whl|/([\w.-]+?)(?:\.git)?(?:@[^/]*)?/?$", unquote(address))
        if not named or address.startswith("."):
            return None
        text = f"{named[1] or named[2] or named[3]} @ {address.strip()}" + (f" ; {marker}" if marker else "")
    return Requirement(text)


def _judge(entry: _Entry, target: RocmTarget, worst: Effect) -> Iterator[Remark]:
    try:
        requirement = None if entry.problem else _parse(entry.text)
        applies = requirement and (not requirement.marker or _holds(requirement.marker, target))
        problem = entry.problem
    except (InvalidRequirement, ValueError) as error:
        requirement, applies, problem = None, False, str(error).partition("\n")[0]
    if problem:
        effect: Effect = "warning" if worst == "warning" else "unknown"
        yield Remark(effect, entry.text, f"could not be read: {problem}", "Correct it.", entry.place)
    elif requirement and applies:
        name = canonicalize_name(requirement.name)
        judge = _judge_torch if name in _TORCHS else _judge_package
        if found := judge(name, requirement, unquote(requirement.url or entry.index), target):
            effect, cause, fix = found
            subject = f"The requirement {requirement.name}{requirement.specifier}"
            yield Remark(worst if effect == "raises" else effect, subject, cause, fix, entry.place)


_Judged = tuple[Effect, str, str] | None


def _judge_torch(name: str, requirement: Requirement, address: str, target: RocmTarget) -> _Judged:
    source = f"{requirement.specifier} {address}"
    if _FOR_ROCM.search(source):
        return None
    if other := _OTHER_BUILD.search(source):
        fix = f"Leave out the build, {other[1]}, or make it an extra, and install ROCm's torch first."
        return "raises", f"would replace ROCm's torch with the build for {other[1]}", fix
    if _allows(requirement.specifier, name, target.build.torch):
        return None
    oldest = rocm_targets.table().oldest_torch
    current = [series for series in RELEASES.torch if numbers(series) >= numbers(oldest)]
    if fitting := [x for x in current if any(_allows(requirement.specifier, name, f"{x}.{n}") for n in range(3))]:
        fix = f"Install ROCm's build of torch {fitting[0]} first, in a release that it allows."
        return "warning", f"would replace {target.build_name}, though AMD builds a series that it allows", fix
    cause = f"would replace ROCm's torch with one that can't use the card: AMD's current builds start at {oldest}"
    return "raises", cause, _UNPIN


def _allows(specifier: SpecifierSet, name: str, torch: str) -> bool:
    """Whether it allows the release of torch, torchvision or torchaudio that goes with a release of torch."""
    series, _, patch = torch.rpartition(".")
    return specifier.contains(f"{RELEASES.torch[series].torchvision}.{patch}" if name == "torchvision" else torch)


def _judge_package(name: str, requirement: Requirement, address: str, target: RocmTarget) -> _Judged:
    if not (package := packages.by_distribution(name)) or _FOR_ROCM.search(f"{requirement.specifier} {address}"):
        return None
    specifier, support = requirement.specifier, package.support(target)
    if support == "none":
        return "warning" if package.imports else "raises", package.standing(target), package.fix
    if target.system in package.no_wheel_on:
        return "raises", f"can't be installed on {target.system}", package.fix
    if address.endswith(".whl") and re.search(r"cu\d\d", address):
        return "raises", "names a wheel that was built for CUDA", package.fix
    is_capped = any(part.operator in ("==", "===", "~=", "<", "<=") for part in specifier)
    if package.pins_torch == "always" or (package.pins_torch == "when pinned" and is_capped):
        return "raises", "would replace ROCm's torch, since its usual wheel requires a build for CUDA", package.fix
    if (first := package.since.get(target.system)) and not _allows_any(specifier, first, "9999"):
        return "raises", f"allows no release that works on ROCm: the first is {first}", package.fix
    if package.before and not _allows_any(specifier, "0", package.before):
        return "raises", f"allows no release that works on ROCm: those from {package.before} on need CUDA", package.fix
    return None if support == "works" else ("warning", package.standing(target), package.fix)


def _allows_any(specifier: SpecifierSet, lowest: str, above: str) -> bool:
    """Whether it allows a release in a range. One would lie at the range's start, or at or just past a bound."""
    bounds = [lowest, *(part.version.removesuffix(".*") for part in specifier)]
    try:
        tried = [Version(text) for bound in bounds for text in (bound, f"{Version(bound).base_version}.0.0.1")]
    except InvalidVersion:  # `===` takes any text
        return True
    return any(Version(lowest) <= each < Version(above) and specifier.contains(each, True) for each in tried)
