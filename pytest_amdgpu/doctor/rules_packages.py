"""Findings about torch and its companions."""

import re
from collections.abc import Iterator

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import is_normalized_name
from packaging.version import InvalidVersion, Version

from pytest_amdgpu.backends.rocm_targets import target_for
from pytest_amdgpu.backends.tables import RELEASES, TARGETS, numbers, series
from pytest_amdgpu.base.advice import explanations
from pytest_amdgpu.doctor import shell
from pytest_amdgpu.doctor.advice import directml_commands, install_fix, python_too_new_for_directml, recommend
from pytest_amdgpu.doctor.facts import EXTENSIONS, Facts
from pytest_amdgpu.doctor.findings import Finding, first_line, severity_for, with_commands
from pytest_amdgpu.prediction.rocm.packages import by_distribution

_OLDEST_TORCH = (2, 4)
_KINDS = {"rocm": "ROCm", "cu": "CUDA", "cpu": "CPU"}


def absent_torch(facts: Facts) -> Iterator[Finding]:
    """Reports that torch is not installed, or that the withdrawn pytorch-directml is."""
    best = recommend(facts)
    if "pytorch-directml" in facts.packages:
        message = "pytorch-directml is installed: a withdrawn fork of torch 1.8, which overwrites torch's files."
        fix = with_commands("Replace it with torch-directml:", *directml_commands(facts))
        yield Finding("pytorch-directml-obsolete", "error", message, fix)
    if best and best.backend == "directml" and python_too_new_for_directml(facts) and not facts.usable:
        message = (
            f"This card needs torch-directml, which has no wheel for Python {series(facts.system.python)}: "
            f"its newest is for {RELEASES.directml_newest_python}."
        )
        yield Finding("python-too-new-for-directml", "error", message, install_fix(facts))
    if "torch" in facts.packages or facts.torch:
        return
    fix = install_fix(facts)
    if "torch-directml" in facts.packages and facts.system.os != "Linux":
        fix = with_commands(
            "torch-directml needs the torch that it pins:", shell.install(facts.system, "torch-directml")
        )
    elif not best:
        fix = with_commands("For the simulated device, any build will do:", shell.install(facts.system, "torch"))
    yield Finding("torch-missing", "error", f"torch is not installed in this Python {facts.system.python}.", fix)


def failed_import(facts: Facts) -> Iterator[Finding]:
    """Reports that `import torch` fails, with the likely cause."""
    if not (failure := facts.torch_failure):
        return
    message = f"`import torch` fails: {first_line(failure)}."
    known = next((found for found in explanations(failure.detail) if found.severity == "error"), None)
    loaded = [name for name, package in facts.packages.items() if package.autoloads and is_normalized_name(name)]
    if facts.imports_without_autoload and loaded:
        culprits = [name for name in loaded if name.replace("-", "_") in failure.detail] or loaded
        message += f" It works when {' and '.join(culprits)} is not loaded along with it."
        fix = with_commands("Remove it, or get a release for this torch:", shell.uninstall(facts.system, *culprits))
        yield Finding("backend-breaks-import", "error", message, fix)
    elif known and known.id == "amdsmi-without-library":
        fix = with_commands("torch works without it:", shell.uninstall(facts.system, "amdsmi"))
        yield Finding(known.id, "error", f"{message} {known.cause}", fix)
    elif known:
        yield Finding("torch-import-fails", "error", f"{message} {known.cause}", known.fix)
    elif failure.status == "timeout":
        yield Finding("torch-import-fails", "error", message, "If the disk is slow, give a larger --timeout.")
    else:
        reinstall = shell.install(facts.system, "--force-reinstall", "torch")
        fix = install_fix(facts) if recommend(facts) else with_commands("Install it again:", reinstall)
        yield Finding("torch-import-fails", "error", message, fix)


def wrong_build(facts: Facts) -> Iterator[Finding]:
    """Reports a CPU or CUDA build of torch, which can't use an AMD GPU by itself."""
    build, cuda = facts.torch, facts.probes.get("cuda")
    if not build or build.hip or facts.usable or "torch-directml" in facts.packages:
        return
    if not facts.best_gpu and any(gpu.vendor == "NVIDIA" for gpu in facts.gpus) and build.cuda:
        return
    message = f"torch {build.version} is a {build.kind} build, which can't use an AMD GPU: torch.version.hip is None."
    if facts.has_extension:  # which runs on any build
        message = f"torch {build.version} is a {build.kind} build, so the rocm backend was not tried."
    elif cuda and cuda.device and cuda.device.name.endswith("[ZLUDA]"):
        message = f"torch {build.version} is a CUDA build on ZLUDA, which hides the real card and is no AMD backend."
    yield Finding("torch-wrong-build", "info" if facts.has_extension else "error", message, install_fix(facts))


def not_for_rocm(facts: Facts) -> Iterator[Finding]:
    """Reports the installed packages that don't work with ROCm on this GPU."""
    gpu = facts.best_gpu
    target = gpu and target_for(gpu.target, "Windows" if facts.system.os == "Windows" else "Linux")
    if not target or not (facts.torch and facts.torch.hip):
        return
    for name in facts.packages:
        # One that imports anywhere does no harm until it is used.
        if (package := by_distribution(name)) and package.support(target) == "none" and not package.imports:
            message = f"{name} is installed, but {package.standing(target)}."
            yield Finding("package-not-for-rocm", "warning", message, package.fix)


def mismatches(facts: Facts) -> Iterator[Finding]:
    """Reports the packages that were made for another version or build of torch."""
    for name, needed, specifier, found in _unmet_requirements(facts):
        message = f"{name} {facts.packages[name].version} needs {needed}{specifier}, and {needed} is {found}."
        backend = next((backend for backend, package in EXTENSIONS.items() if package == name), "")
        if backend == "directml":
            fix = with_commands("Let it bring its own versions:", *directml_commands(facts))
            yield Finding("directml-version-mismatch", severity_for(facts, backend), message, fix)
        elif needed.startswith("nvidia-"):
            if "cuda" in facts.probes and any(gpu.vendor == "NVIDIA" for gpu in facts.gpus):
                fix = with_commands("Put torch's own back:", shell.install(facts.system, needed + specifier))
                yield Finding("cuda-runtime-mismatch", severity_for(facts, "cuda"), message, fix)
        elif needed == "python":
            fix = f"Make a new virtual environment, so that pip picks the {name} for its Python."
            yield Finding("package-mismatch", "warning", message, fix)
        elif backend:
            fix = with_commands("Install what it needs:", shell.install(facts.system, needed + specifier))
            yield Finding("package-mismatch", severity_for(facts, backend), message, fix)
        else:
            yield Finding("package-mismatch", "warning", message, _companion_fix(facts, name))
    for name in ("torchvision", "torchaudio"):
        version = facts.packages[name].version if name in facts.packages else ""
        suffix = re.search(r"\+.*?(rocm|cu(?=\d)|cpu)", version)
        kinds = (_KINDS[suffix[1]], facts.torch.kind) if suffix and facts.torch else ("", "")
        if kinds[0] != kinds[1] and kinds != ("CPU", "CUDA"):
            message = f"{name} {version} is a {kinds[0]} build and torch is a {kinds[1]} build, so its ops fail."
            yield Finding("package-mismatch", "warning", message, _companion_fix(facts, name))


def outside_the_tables(facts: Facts) -> Iterator[Finding]:
    """Reports a torch that is too old for the suites, and whatever the shipped tables don't list."""
    if not (build := facts.torch):
        return
    if numbers(build.version) < _OLDEST_TORCH:
        message = f"torch {build.version} is older than the {'.'.join(map(str, _OLDEST_TORCH))} that the suites need."
        fix = install_fix(facts)
        if "torch-directml" in facts.packages:
            fix = with_commands("Install the last torch-directml:", *directml_commands(facts))
        yield Finding("torch-too-old", "warning", message, fix)
    unlisted = [gpu.target for gpu in facts.amd_gpus if gpu.target and gpu.target not in TARGETS]
    torch, python, rocm = f"torch {series(build.version)}", series(facts.system.python), build.rocm or build.hip
    if release := RELEASES.torch.get(series(build.version)):
        oldest, newest = map(numbers, release.python)
        if not oldest <= numbers(python) <= newest:
            unlisted.append(f"{torch} on Python {python}")
        if rocm and series(rocm) not in release.rocm:
            unlisted.append(f"{torch} with ROCm {series(rocm)}")
        if build.cuda and series(build.cuda) not in release.cuda:
            unlisted.append(f"{torch} with CUDA {build.cuda}")
    else:
        unlisted.append(torch)
    if unlisted:
        message = f"Not listed in the doctor's tables: {', '.join(dict.fromkeys(unlisted))}."
        yield Finding("not-listed", "info", message, "None is needed: the probes decide.")


def _unmet_requirements(facts: Facts) -> Iterator[tuple[str, str, str, str]]:
    """Each as the package, what it needs, the specifier and the version found."""
    versions = {name: package.version for name, package in facts.packages.items()}
    versions.update({"python": facts.system.python}, **({"torch": facts.torch.version} if facts.torch else {}))
    for name, package in facts.packages.items():
        for needed, text in {**_listed_needs(name, package.version), **package.requires}.items():
            try:
                specifiers, found = SpecifierSet(text), Version(versions.get(needed, ""))
            except (InvalidSpecifier, InvalidVersion):
                continue
            # A distribution's 2.8.0a0 is its build of 2.8.0.
            met = any(specifiers.contains(form, prereleases=True) for form in (found, found.base_version))
            spellable = is_normalized_name(name) and is_normalized_name(needed) and "===" not in text
            if not met and spellable:
                yield name, needed, str(specifiers), versions[needed]


def _listed_needs(name: str, version: str) -> dict[str, str]:
    """For builds whose metadata pins no torch, such as conda's."""
    if name == "torch-directml" and (pin := RELEASES.directml.get(".".join(map(str, numbers(version)[:3])))):
        return {"torch": f"=={pin}"}
    pairs = [torch for torch, release in RELEASES.torch.items() if release.torchvision == series(version)]
    if name != "torchvision" or not pairs:
        return {}
    oldest = min(pairs, key=numbers)
    is_newest = max(RELEASES.torch, key=numbers) in pairs  # from which on it accepts later releases
    return {"torch": f">={oldest}" if is_newest else f"=={oldest}.*"}


def _companion_fix(facts: Facts, name: str) -> str:
    if "torch-directml" in facts.packages and name == "torchvision":
        return with_commands("Let torch-directml bring its own:", shell.install(facts.system, "torch-directml"))
    release = RELEASES.torch.get(series(facts.torch.version)) if facts.torch else None
    wanted = f"torchvision {release.torchvision}" if release and name == "torchvision" else f"the matching {name}"
    return f"Uninstall {name}, and install {wanted} from the index that torch came from."
