"""The command-line options, each of which is also an ini key."""

from typing import Any

import pytest

from pytest_amdgpu.base.errors import unknown_name
from pytest_amdgpu.results.suites import SUITES

_VALUES = {
    "backend": (
        "NAME",
        "use this backend, and exit 4 if its device is missing: directml, rocm, opencl, vulkan, auto, cuda, cpu, "
        "sim, sim-directml, sim-rocm, or MODULE:DEVICE",
    ),
    "target": (
        "LIST",
        'the cards that sim-rocm predicts for, such as gfx1100, gfx1151-windows or "RX 7900 XTX" (the default), or all',
    ),
    "device": ("INDEX", "which of the backend's devices; by default the best AMD one"),
    "suite": ("LIST", f"run the curated suites: {', '.join(SUITES)}, or all, which is all but search"),
    "calls": ("FILE", "replay the calls that `pytest-amdgpu record` saved in this file, as the calls suite"),
    "ops": ("LIST", "only the suites' tests with these names or globs"),
    "dtypes": ("LIST", "only the suites' tests in these dtypes"),
    "cases": ("LIST", "only these case families; opinfo is OpInfo's own samples"),
    "depth": ("DEPTH", "quick, standard (the default: every family) or full (every case)"),
    "timeout": (
        "SECONDS",
        "how long without progress counts as hung (default 60 for a case; 600 for an isolated test or a program)",
    ),
    "budget": ("TIME", "measure the most useful tests that fit in this time, as 90s, 5m or 1h; --amd-resume goes on"),
    "seed": ("N", "which calls --amd-suite=search makes (default 0); the same seed gives the same calls"),
    "report": ("DIR", "the folder for matrix.json and matrix.html (default amd-report)"),
    "data": ("DIR", "a folder with the real MNIST or CIFAR-10, in place of synthetic data"),
    "baseline": ("FILE", "the tolerated results; with it, only regressions fail"),
    "throughput_baseline": ("MATRIX", "fail what is slower, beyond the noise, than in this run on the same device"),
    "allow_fallback": ("LIST", "the ops that --amd-no-cpu-fallback lets run on the CPU"),
    "shard": ("I/N", "run one part of N, counted from 1; join the parts with `pytest-amdgpu merge`"),
    "rerun": ("IDS", "measure these tests or findings again, or `failed`, and update the report in place"),
    "layers": ("N", "make each hf: model from its configuration, with this many layers and random weights"),
    "workarounds": ("FILE", "apply this file from `pytest-amdgpu fix` and the built-in workarounds; or only `builtin`"),
    "profile": ("MATRIX", "a measured matrix.json for the simulated device to imitate"),
}
_REPEATED = {
    "model": ("NAME", "a hub id, a folder, a safetensors file, a torchvision or timm name, or MODULE:FUNCTION"),
    "variant": (
        "NAME=VALUE",
        "time each workload again with this environment variable, cudnn.benchmark or matmul_precision; may be repeated",
    ),
}
_SWITCHES = {
    "max_batch": "also find the largest batch that fits, which exhausts the device's memory on purpose",
    "trust_remote_code": "let an hf: model run the code in its own repository",
    "any_vendor": "let the AMD backends use another vendor's or a software device",
    "strict": "fail the tests that meet only known issues of PyTorch itself, which are otherwise xfails",
    "update_baseline": "write this run's results into the baseline (default amd-baseline.json)",
    "skip_known_crashes": "leave out the tests that the baseline has as crashes or hangs",
    "no_cpu_fallback": "fail each of your tests in which an op runs on the CPU",
    "as_cuda": "in your tests, `cuda` means the selected device, so tests that were written for CUDA run on it",
    "isolate": "run your tests in a second process, so that one that kills it costs only that test",
    "resume": "carry on the run that was cut off in the report folder",
}
_FOR_OWN_TESTS = ("allow_fallback", "no_cpu_fallback", "as_cuda", "isolate")
_FOR_NAMED_MODELS = ("model", "layers", "trust_remote_code")
_KEYS = [f"amd_{name}" for name in (*_VALUES, *_REPEATED, *_SWITCHES)]
FOR_SUITES = [name for name in (*_VALUES, *_REPEATED, *_SWITCHES) if name not in _FOR_OWN_TESTS + _FOR_NAMED_MODELS]


def _flag(name: str) -> str:
    return f"--amd-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    """Registers every `--amd-` option and its ini key with pytest."""
    group = parser.getgroup("amdgpu", "PyTorch on AMD GPUs")

    def add(name: str, text: str, ini: dict[str, Any], **option: Any) -> None:
        group.addoption(_flag(name), help=text, **option)
        parser.addini(f"amd_{name}", text, **ini)

    for name, (metavar, text) in _VALUES.items():
        add(name, text, {}, metavar=metavar)
    for name, (metavar, text) in _REPEATED.items():
        add(name, text, {"type": "linelist"}, metavar=metavar, action="append")
    for name, text in _SWITCHES.items():
        add(name, text, {"type": "bool", "default": False}, action="store_true")


def described(name: str) -> tuple[str, str, str]:
    """An option's flag, the name of its value and its help."""
    return _flag(name), *(_VALUES | _REPEATED).get(name, ("", _SWITCHES.get(name, "")))


def wants_cuda_mapped(config: pytest.Config) -> bool:
    """Whether `--amd-as-cuda` applies, asked before the options are parsed in full.

    If it is set in an ini file, it applies only to runs that also select a backend.
    """
    given = config.known_args_namespace
    try:
        in_ini = config.getini("amd_as_cuda") and (given.amd_backend or config.getini("amd_backend"))
    except (ValueError, TypeError, pytest.UsageError):  # reading the settings will word it
        return False
    return bool(given.amd_as_cuda or in_ini or predicts_rocm(config)) and not given.help


def predicts_rocm(config: pytest.Config) -> bool:
    """Whether the backend is sim-rocm, which --amd-target implies. It works before the options are parsed in full."""
    given = config.known_args_namespace
    try:
        backend = str(given.amd_backend or config.getini("amd_backend") or "auto").strip().lower()
    except (ValueError, TypeError, pytest.UsageError):  # reading the settings will word it
        return False
    return backend == "sim-rocm" or (given.amd_target is not None and (given.amd_backend or "auto") == "auto")


def refuse_unknown_ini_keys(config: pytest.Config) -> None:
    """Stops the run if an ini key looks like a misspelling of one of ours.

    pytest only warns of them, and a misspelt key would turn a gate off. Another plugin may have `amd_` keys too.
    """
    for key in sorted(config._get_unknown_ini_keys()):
        spelt = key.lower().lstrip("-").replace("-", "_")
        if spelt.startswith(("amd_", "amdgpu_")):
            error = unknown_name("ini key", spelt.replace("amdgpu_", "amd_"), _KEYS)
            advice = str(error).partition(". ")[2] or "`pytest --help` lists the keys."
            raise pytest.UsageError(f"{config.inipath or '-o'}: unknown ini key {key!r}. {advice}")


def any_given(config: pytest.Config) -> bool:
    """Whether the command line or the ini file sets any of this plugin's options."""
    try:
        return any(config.getoption(key) not in (None, False) or config.getini(key) for key in _KEYS)
    except (ValueError, TypeError, pytest.UsageError):  # reading the settings will word it
        return True
