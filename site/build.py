"""Builds the project's own site from what can be measured with no GPU, and from the matrices in site/matrices/.

It needs Linux, Python 3.12 or older, and Debian's gcc, directx-headers-dev, libvulkan1 and mesa-vulkan-drivers.
Options that are not listed here go to the suites, as in --amd-depth=standard or --amd-ops=add,lerp.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
TITLE = "PyTorch on AMD GPU backends: op support"
# No throughput: the speed of a CPU or of a software renderer says nothing about a GPU's.
VALUE_SUITES = "--amd-suite=ops,fallback,fp16,memory,export"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=CHECKOUT / "build/site", help="the site (default: build/site)")
    parser.add_argument("--work", type=Path, default=CHECKOUT / "build/site-work", help="environments and raw runs")
    parser.add_argument("--vulkan-python", type=Path, help="a Python with the torch and vulkan extras, to use as it is")
    parser.add_argument("--directml-python", type=Path, help="a Python with the directml extra, to use as it is")
    arguments, options = parser.parse_known_args()
    work = arguments.work.absolute()
    contributed = contributed_matrices(HERE / "matrices")

    call(["bash", CHECKOUT / "tests/rigs/null_adapter/build.sh", work / "null"])
    # torch-directml pins an older torch than torchvulkan takes.
    directml = arguments.directml_python or environment(work / "directml-venv", "directml")
    vulkan = arguments.vulkan_python or environment(work / "vulkan-venv", "torch,vulkan")

    null_options = ["--amd-backend=directml", "--amd-suite=ops,fallback,fp16", *options]
    matrices = [
        measure(directml, work / "directml", null_options, LD_LIBRARY_PATH=str(work / "null"), NULL_ADAPTERS="amd"),
        measure(vulkan, work / "vulkan", ["--amd-backend=vulkan", "--amd-any-vendor", VALUE_SUITES, *options]),
        measure(vulkan, work / "cpu", ["--amd-backend=cpu", VALUE_SUITES, *options]),
    ]
    call([vulkan, "-m", "pytest_amdgpu", "report", *contributed, *matrices, "--out", arguments.out, "--title", TITLE])


def contributed_matrices(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("*.json"))
    for path in paths:
        try:
            evidence = json.loads(path.read_bytes())["evidence"]
        except (ValueError, KeyError, TypeError):
            sys.exit(f"ERROR: {path} is not a matrix. Make it as docs/how-to/contribute-a-matrix.md says.")
        if evidence not in ("amd-hardware", "other-hardware"):
            sys.exit(f"ERROR: {path} has the evidence {evidence!r}. Only runs on a GPU belong there: remove it.")
    return paths


def environment(folder: Path, extras: str) -> Path:
    call([sys.executable, "-m", "venv", folder])
    python = folder / "bin/python"
    call([python, "-m", "pip", "install", "--quiet", "--editable", f"{CHECKOUT}[{extras}]"])
    return python


def measure(python: Path, folder: Path, options: Sequence[str], **variables: str) -> Path:
    matrix = folder / "matrix.json"
    matrix.unlink(missing_ok=True)  # or a run that dies would leave the last one to be published
    quiet = ["-q", "--tb=no", "-rN", "--amd-depth=quick"]
    # Failing cells are results, so exit status 1 is no error.
    call([python, "-m", "pytest_amdgpu", "run", *quiet, *options, f"--amd-report={folder}"], (0, 1), **variables)
    if not matrix.exists():
        sys.exit(f"ERROR: the run wrote no {matrix}. The cause is above.")
    return matrix


def call(command: Sequence[str | Path], accepted: Sequence[int] = (0,), **variables: str) -> None:
    shown = shlex.join(map(str, command))
    print(f"+ {shown}", flush=True)
    try:
        status = subprocess.run(command, env=os.environ | variables).returncode
    except OSError as error:
        sys.exit(f"ERROR: cannot run {command[0]}: {error.strerror}. See --help for what is needed.")
    if status not in accepted:
        sys.exit(f"ERROR: `{shown}` exited with {status}. The cause is above; see --help for what is needed.")


if __name__ == "__main__":
    main()
