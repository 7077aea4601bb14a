"""The doctor's running time, as a multiple of the time that `import torch` takes in the same environment."""

import argparse
import json
import os
import site
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

import pytest_amdgpu

DOCTOR = (sys.executable, "-S", "-m", "pytest_amdgpu", "doctor")
TORCH = ("torch*", "pytorch*")
BACKENDS = ("torchvulkan*", "torch_directml*", "pytorch_ocl*", "pyopencl*")


def environment_without(folder: Path, patterns: Sequence[str]) -> dict[str, str]:
    """Variables under which `python -S` sees this environment, less some packages. `folder` gets links to the rest."""
    folder.mkdir()
    entries = [Path(pytest_amdgpu.__file__).parent]
    entries += [entry for packages in site.getsitepackages() for entry in Path(packages).glob("*")]
    for entry in entries:
        if not (folder / entry.name).exists() and not any(fnmatch(entry.name, pattern) for pattern in patterns):
            (folder / entry.name).symlink_to(entry)
    return {**os.environ, "PYTHONPATH": str(folder)}


def _timed(command: Sequence[str], environment: dict[str, str]) -> tuple[float, bytes]:
    start = time.perf_counter()
    output = subprocess.run(command, env=environment, stdin=subprocess.PIPE, capture_output=True).stdout
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        cases = {"as installed": ([part for part in DOCTOR if part != "-S"], dict(os.environ))}
        if sys.platform != "win32":  # where links need privileges
            cases["torch alone"] = (list(DOCTOR), environment_without(Path(folder, "alone"), BACKENDS))
            cases["no torch"] = (list(DOCTOR), environment_without(Path(folder, "none"), TORCH))
        ratios: dict[str, list[float]] = {name: [] for name in cases}
        probed = {}
        for _ in range(rounds):
            import_seconds, _ = _timed([sys.executable, "-c", "import torch"], dict(os.environ))
            for name, (command, environment) in cases.items():
                seconds, output = _timed([*command, "--json"], environment)
                ratios[name].append(seconds / import_seconds)
                probed[name] = ", ".join(json.loads(output)["facts"]["probes"]) or "nothing"
    for name, values in ratios.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"{name}: {statistics.median(values):.2f} imports of torch ({spread}); probed {probed[name]}")


if __name__ == "__main__":
    main()
