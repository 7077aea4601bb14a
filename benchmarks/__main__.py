"""Runs the named benchmarks and prints their figures. It exits 1 if a figure misses its target."""

import argparse
import compileall
import pkgutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from benchmarks.measuring import ROOT, Bench, CommandFailed

# They are imported on demand, since some need torch, a browser or a rig.
BENCHMARKS = {
    "interfaces": ("interfaces:interfaces", "every command, suite and `amd` method, on a small and a large input"),
    "peer": ("speed:peer", "cases a second, against PyTorch's own harness"),
    "everyday": ("speed:everyday", "15 everyday ops, against release 0.2.0"),
    "check": ("speed:check", "`check` on 20 training steps"),
    "matches-cpu": ("speed:matches_cpu", "`assert_matches_cpu(backward=True)`"),
    "weights": ("speed:weights", "the checks' host memory for each weight, at two sizes"),
    "exec": ("speed:workarounds", "what `exec` adds to an op and to a training step"),
    "start-up": ("speed:start_up", "an idle plugin, one op, and a worker's restart"),
    "growth": ("speed:growth", "memory in long runs"),
    "workers": ("speed:workers", "the speed-up from a second worker"),
    "depths": ("speed:depths", "standard depth, against all of OpInfo's samples"),
    "directml": ("speed:directml", "the null adapter against `sim`; DIRECTML_PYTHON names an interpreter for it"),
    "shares": ("profiles:shares", "where the ops suite's time goes, and its largest case"),
    "transfers": ("transfers:transfers", "the copies and waits for each case, and for each checked op"),
    "suite-times": ("profiles:suite_times", "the kernels and compile suites, against the ops suite"),
    "search": ("profiles:search", "the search's time to make a call, against checking it"),
    "throughput": ("profiles:throughput", "the reported throughput, against a bare loop's"),
    "mutations": ("detection:mutations", "the share of planted bugs that the suites find"),
    "grouping": ("detection:grouping", "how well `findings` groups the failures of 30 planted bugs"),
    "budget": ("detection:budget", "a default run's idle tail, and what a tenth of its time finds"),
    "healthy-memory": ("detection:healthy_memory", "false alarms in twenty runs of the memory suite"),
    "prediction-real": ("prediction:measure_real", "records the real torch-directml, in its own environment"),
    "prediction": ("prediction:agreement", "how often sim-directml agrees with that record"),
    "prediction-time": ("prediction:step_time", "a training step on sim-directml, against the CPU"),
    "matrices": ("matrices:growth", "`findings` and `report` on ten times the input"),
    "browser": ("matrices:browser", "filtering the site in Chromium, with 20 matrices against two"),
}


def main() -> int:
    """Runs each benchmark in a folder and a process of its own, since a process can open only one simulated device."""
    listing = "\n".join(f"  {name:18}{text}" for name, (_, text) in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="NAME")
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="GLOB", help="such as 'check/*' or '*/small'")
    parser.add_argument("--rounds", type=int, default=1, help="the two sides take turns, and the fastest run counts")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="the time that targets apply to")
    parser.add_argument("--every", type=int, default=12, help="where ops are sampled, take one in this many")
    parser.add_argument("--seed", type=int, default=0, help="draws the planted bugs")
    options = vars(parser.parse_args())
    name, *others = names = options.pop("names")
    if not others:
        return _run(name, options)
    flags = ["--rows", *options.pop("rows"), *(f"--{key}={value}" for key, value in options.items())]
    statuses = [subprocess.call([sys.executable, "-m", "benchmarks", name, *flags]) for name in names]
    return int(any(statuses))


def _run(name: str, options: dict[str, Any]) -> int:
    warnings.simplefilter("ignore")
    compileall.compile_dir(ROOT / "pytest_amdgpu", quiet=1)  # as an installer would
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="amdgpu-benchmark-") as folder:
        bench = Bench(Path(folder), **options)
        try:
            pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name][0]}")(bench)
        except CommandFailed as error:
            bench.fail(str(error))
    if not bench.verdicts:
        bench.fail(f"Nothing was measured. --rows may match any of: {' '.join(bench.offered)}")
    return int(not all(bench.verdicts))


if __name__ == "__main__":
    sys.exit(main())
