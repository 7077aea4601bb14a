"""The operating system, the container, the shell and the variables."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import psutil

from pytest_amdgpu.backends.kfd import names_in, read
from pytest_amdgpu.doctor import sysfs
from pytest_amdgpu.doctor.facts import Access, System
from pytest_amdgpu.doctor.variables import VARIABLES

_SHELLS = ("bash", "zsh", "sh", "dash", "ksh", "fish", "csh", "tcsh", "cmd", "powershell", "pwsh")
_ROCDXG_FOLDERS = ("opt/rocm*/lib", "opt/rocm*/core*/lib", "usr/lib", "usr/lib64", "usr/lib/*-linux-gnu")


def describe_system(root: Path, environment: Mapping[str, str]) -> System:
    """Collects the facts about the operating system that the doctor runs on.

    `root` is the folder that holds /proc, /sys and /dev.
    """
    python, shell = platform.python_version(), _shell(environment)
    uv = not find_spec("pip") and re.search(r"(?m)^uv ?=", read(Path(sys.prefix, "pyvenv.cfg")))
    if sys.platform != "linux":
        release = platform.version() if sys.platform == "win32" else platform.release()
        return System(platform.system(), python, release, platform.machine(), "", shell, "uv" if uv else "pip")
    kernel = read(root / "proc/sys/kernel/osrelease")
    distribution = re.search(r'(?m)^PRETTY_NAME="?([^"\n]+)', read(root / "etc/os-release"))
    render_nodes = sysfs.amd_render_nodes(root)
    nodes = {"/dev/kfd": [root / "dev/kfd"], "/dev/dri": render_nodes, "/dev/dxg": [root / "dev/dxg"]}
    access = {name: _access(paths) for name, paths in nodes.items()}
    denied = [path for path in (root / "dev/kfd", *render_nodes, root / "dev/dxg") if _access([path]) == "denied"]
    name = _linux_kind(root, kernel)
    return System(
        name,
        python,
        f"{distribution[1]}, kernel {kernel}" if distribution else f"kernel {kernel}",
        platform.machine(),
        _container(root, environment),
        shell,
        "uv" if uv else "pip",
        access,
        sorted({path.stat().st_gid for path in denied if os.path.exists(path)}),
        name == "WSL2" and _has_rocdxg(root, environment),
    )


def relevant_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Picks by whole names, since a prefix such as ROCM_ could take in someone's token."""
    wanted = re.compile("|".join([*VARIABLES.collected, *VARIABLES.invented]))
    chosen = {name: environment[name] for name in sorted(environment) if wanted.fullmatch(name)}
    folders = environment.get("LD_LIBRARY_PATH", "").split(":")
    if libraries := [folder for folder in folders if re.search(r"(?i)cuda|cudnn|rocm|/wsl/", folder)]:
        chosen["LD_LIBRARY_PATH"] = ":".join(libraries)
    return chosen


def _linux_kind(root: Path, kernel: str) -> str:
    if kernel.endswith("-Microsoft"):
        return "WSL1"
    # A kernel that the user has built need not have Microsoft's name.
    return "WSL2" if "microsoft" in kernel.lower() or os.path.exists(root / "dev/dxg") else "Linux"


def _container(root: Path, environment: Mapping[str, str]) -> str:
    groups = read(root / "proc/1/cgroup")
    signs = {
        "Kubernetes": "KUBERNETES_SERVICE_HOST" in environment or "kubepods" in groups,
        "Podman": os.path.exists(root / "run/.containerenv"),
        "Apptainer": os.path.exists(root / ".singularity.d"),
        "Docker": os.path.exists(root / ".dockerenv") or "/docker" in groups,
        "LXC": read(root / "run/systemd/container").startswith("lxc"),
    }
    return next((name for name, seen in signs.items() if seen), "")


def _access(paths: list[Path]) -> Access:
    """Access itself is tested, not group names: an ACL can grant it, and a container's rules withhold it."""
    if any(os.access(path, os.R_OK | os.W_OK) for path in paths):
        return "ok"
    return "denied" if any(map(os.path.exists, paths)) else "missing"


def _has_rocdxg(root: Path, environment: Mapping[str, str]) -> bool:
    folders = [folder for pattern in _ROCDXG_FOLDERS for folder in root.glob(pattern)]
    folders += [Path(folder) for folder in environment.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [Path(entry, sdk, "lib") for entry in sys.path for sdk in ("_rocm_sdk_core", "_rocm_sdk_devel")]
    return any(name.startswith("librocdxg.so") for folder in folders for name in names_in(folder))


def _shell(environment: Mapping[str, str]) -> str:
    """The shell that started us, which need not be the login shell."""
    names: list[str] = []
    with contextlib.suppress(psutil.Error, OSError):
        process: psutil.Process | None = psutil.Process()
        while process and len(names) < 6:
            names.append(process.name().lower().removesuffix(".exe"))
            process = process.parent()
    names.append(Path(environment.get("SHELL", "")).stem)
    return next((name for name in names if name in _SHELLS), "powershell" if sys.platform == "win32" else "sh")
