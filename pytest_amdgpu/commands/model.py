"""Runs the workload suites on models that are given by name."""

from collections.abc import Sequence

from pytest_amdgpu import options
from pytest_amdgpu.commands.pytest_runner import QUIET, add_amd_options, amd_arguments, parser_for, run_pytest
from pytest_amdgpu.results.suites import FOR_NAMED_MODELS

_OPTIONS = (
    *("backend", "device", "any_vendor", "profile", "suite", "dtypes", "depth", "timeout", "report", "variant"),
    *("baseline", "update_baseline", "throughput_baseline", "strict", "resume", "rerun"),
)


def main(argv: Sequence[str]) -> int:
    """Runs `pytest-amdgpu model` on the named models, and returns the exit status."""
    parser = parser_for(
        "model",
        "NAME... [OPTIONS]",
        "Tests models with no code: right values, half precision, fallbacks, memory and speed.",
    )
    parser.add_argument("amd_model", metavar="NAME", nargs="+", help=options.described("model")[2])
    parser.add_argument(
        "--layers", "--amd-layers", dest="amd_layers", metavar="N", action="append", help=options.described("layers")[2]
    )
    trust = options.described("trust_remote_code")
    parser.add_argument(
        "--trust-remote-code", trust[0], dest="amd_trust_remote_code", action="store_true", help=trust[2]
    )
    parser.add_argument("--junitxml", metavar="FILE", help="as pytest's")
    add_amd_options(parser, _OPTIONS)
    given = parser.parse_intermixed_args(argv)
    junit = [f"--junitxml={given.junitxml}"] if given.junitxml else []
    return run_pytest(
        [*QUIET, "--benchmark-quiet", f"--amd-suite={','.join(FOR_NAMED_MODELS)}", *amd_arguments(given), *junit]
    )
