"""The options of one run, checked."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import pytest

from pytest_amdgpu.backends.registry import AUTO, PREDICTING_ROCM, backend_name
from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.base.dtypes import TESTED, dtype_name
from pytest_amdgpu.base.errors import SetupError, unknown_name
from pytest_amdgpu.base.version import VERSION
from pytest_amdgpu.results.document import RunInfo
from pytest_amdgpu.results.privacy import without_paths
from pytest_amdgpu.results.suites import FOR_NAMED_MODELS, SUITES
from pytest_amdgpu.session import option_values, targets
from pytest_amdgpu.suites.benchmarking import TORCH_VARIANTS
from pytest_amdgpu.suites.ops.depth import DEPTHS, FAMILIES, default_families
from pytest_amdgpu.suites.protocol import Choices
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.workarounds.rules import BUILT_IN, read_workarounds

_NEED_A_DEVICE = (
    *("baseline", "update_baseline", "throughput_baseline", "no_cpu_fallback", "as_cuda"),
    *("shard", "resume", "rerun", "workarounds"),
)
_FOR_SUITES_ONLY = ("ops", "dtypes", "cases", "data", "variant", "max_batch")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    """The values of all `--amd-` options, parsed and with their defaults."""

    backend: str | None
    device: int | None
    any_vendor: bool
    suites: tuple[str, ...]
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    families: tuple[str, ...]
    depth: str
    timeout: float | None
    report: Path
    data: Path | None
    max_batch: bool
    variants: tuple[tuple[str, str], ...]
    baseline: Path | None
    update_baseline: bool
    skip_known_crashes: bool
    throughput_baseline: Path | None
    no_cpu_fallback: bool
    allowed_fallbacks: tuple[str, ...]
    isolate: bool
    shard: tuple[int, int] | None
    resume: bool
    profile: Path | None
    strict: bool = False
    rerun: str = ""
    as_cuda: bool = False
    models: tuple[NamedModel, ...] = ()
    budget: float = math.inf
    """In seconds."""
    calls: Path | None = None
    seed: int = 0
    target: RocmTarget | None = None
    workarounds: Path | None = None
    """It may be `builtin`, which is no file."""

    @cached_property
    def workarounds_label(self) -> str:
        """With a digest, since results under other rules are not comparable."""
        if not self.workarounds or self.workarounds == Path(BUILT_IN):
            return str(self.workarounds or "")
        with suppress(SetupError):  # on another host, the file need not exist
            return f"{self.workarounds.name} ({read_workarounds(self.workarounds).digest()})"
        return self.workarounds.name

    @property
    def choices(self) -> Choices:
        choices = Choices(self.depth, self.families, self.data, self.max_batch, self.variants, self.models, self.calls)
        return replace(choices, seed=self.seed, names_cells=bool(self.names or self.rerun), report=self.report)

    @property
    def run_info(self) -> RunInfo:
        """As much as is known before the run."""
        options = {
            "--amd-data": self.data.name if self.data else "",
            "--amd-calls": self.calls.name if self.calls else "",
            "--amd-variant": ",".join(without_paths(f"{name}={value}") for name, value in self.variants),
            "--amd-layers": next((str(model.layers) for model in self.models if model.layers), ""),
            "--amd-seed": str(self.seed or ""),
            "--amd-workarounds": self.workarounds_label,
        }
        return RunInfo(
            tool_version=VERSION,
            depth=self.depth,
            families=list(self.families),
            shard="{}/{}".format(*self.shard) if self.shard else "",
            options={flag: value for flag, value in options.items() if value},
        )


def read_settings(config: pytest.Config) -> Settings:
    """Parses the command line and the ini file, and refuses bad values and options that conflict."""

    def read(name: str, parse: Callable[[str], _T], default: _T) -> _T:
        text = option_values.value(config, name)
        try:
            if text is not None and not text.strip(", \n"):
                raise SetupError("the value is empty. Give one, or leave the option out.")
            return default if text is None else parse(text.strip())
        except SetupError as error:
            source = option_values.flag(name) if config.getoption(f"amd_{name}") is not None else f"ini key amd_{name}"
            raise SetupError(f"{source}: {error}") from None

    def path(name: str, text: str) -> Path:
        from_ini = config.getoption(f"amd_{name}") is None and config.inipath
        return (config.rootpath if from_ini else config.invocation_params.dir) / Path(text).expanduser()

    suites: tuple[str, ...] = read("suite", _suites, ())
    calls = read("calls", lambda text: _recording(path("calls", text)), None)
    if config.getoption("amd_calls"):  # in an ini file it waits for its suite
        given = suites if config.getoption("amd_suite") else ()
        suites = tuple(suite for suite in SUITES if suite in (*given, "calls"))
    layers, trust = read("layers", _layers, None), _switch(config, "trust_remote_code")
    names, is_timed = option_values.values(config, "model"), not suites or "throughput" in suites
    models = tuple(dict.fromkeys(NamedModel.parse(name, layers, trust, is_timed) for name in names))
    if models and config.getoption("amd_calls"):
        raise SetupError("--amd-calls and --amd-model are two runs. Leave one of them out.")
    if models:
        suites = tuple(suite for suite in suites or SUITES if suite in FOR_NAMED_MODELS)
        if not suites:
            raise SetupError(f"--amd-suite: only {', '.join(FOR_NAMED_MODELS)} take a model. Choose among those.")
    depth = read("depth", lambda text: _choice("depth", text, DEPTHS), "standard")
    update = _switch(config, "update_baseline")
    profile = read("profile", partial(path, "profile"), None)
    # In an ini file they wait for a backend, so that a plain `pytest` still passes on a machine with no GPU.
    needs_device = suites or any(config.getoption(f"amd_{name}") for name in _NEED_A_DEVICE)
    default_backend = "sim" if config.getoption("amd_profile") else AUTO if needs_device else None
    settings = Settings(
        backend=read("backend", backend_name, default_backend),
        device=read("device", device_index, None),
        any_vendor=_switch(config, "any_vendor"),
        suites=suites,
        names=read("ops", _items, ()),
        dtypes=read("dtypes", lambda text: tuple(dtype_name(item, TESTED) for item in _items(text)), TESTED),
        families=read("cases", lambda text: _choices("case family", text, FAMILIES), default_families(depth)),
        depth=depth,
        timeout=read("timeout", time_limit, None),
        report=read("report", lambda text: path("report", text), config.invocation_params.dir / "amd-report"),
        data=read("data", lambda text: _data_folder(path("data", text)), None),
        max_batch=_switch(config, "max_batch"),
        variants=tuple(map(_variant, option_values.values(config, "variant"))),
        baseline=read("baseline", partial(path, "baseline"), config.rootpath / "amd-baseline.json" if update else None),
        update_baseline=update,
        skip_known_crashes=_switch(config, "skip_known_crashes"),
        throughput_baseline=read("throughput_baseline", partial(path, "throughput_baseline"), None),
        no_cpu_fallback=_switch(config, "no_cpu_fallback"),
        allowed_fallbacks=read("allow_fallback", _items, ()),
        isolate=_switch(config, "isolate"),
        shard=read("shard", _shard, None),
        resume=_switch(config, "resume"),
        profile=profile,
        strict=_switch(config, "strict"),
        rerun=read("rerun", str, ""),
        as_cuda=_switch(config, "as_cuda"),
        models=models,
        budget=read("budget", _duration, math.inf),
        workarounds=read(
            "workarounds", lambda text: Path(text) if text == BUILT_IN else path("workarounds", text), None
        ),
        calls=calls,
        seed=read("seed", _seed, 0),
    )
    if target := config.stash.get(targets.TARGET, None):
        settings = replace(settings, backend=PREDICTING_ROCM, target=target, as_cuda=True)
        if targets.is_one_of_several():
            baseline = settings.baseline and targets.own_file(settings.baseline, target.id)
            settings = replace(settings, report=settings.report / target.id, baseline=baseline)
    elif config.getoption("amd_target") is not None:
        raise SetupError(f"--amd-target is for a prediction, not {settings.backend}. Use --amd-backend=sim-rocm.")
    _refuse_idle_options(config, settings)
    if config.getoption("amd_budget") and not suites:
        raise SetupError("--amd-budget chooses among the curated suites' tests, not your own. Add --amd-suite=all.")
    if settings.rerun and config.getoption("amd_budget"):
        raise SetupError("--amd-rerun measures all the tests that it names. Leave --amd-budget out.")
    if settings.rerun and settings.resume:
        raise SetupError("--amd-rerun and --amd-resume are two runs. Finish with --amd-resume first.")
    if settings.backend and settings.skip_known_crashes and not settings.baseline:
        raise SetupError("--amd-skip-known-crashes learns them from a baseline. Add --amd-baseline=FILE.")
    if profile and settings.backend not in ("sim", PREDICTING_ROCM):
        if config.getoption("amd_profile"):
            raise SetupError(
                f"--amd-profile is for the simulated device, not {settings.backend}. Use --amd-backend=sim."
            )
        return replace(settings, profile=None)
    return settings


def _refuse_idle_options(config: pytest.Config, settings: Settings) -> None:
    """On the command line, an option that would do nothing is a mistake. In an ini file it waits for its use."""
    # A suite's file can be named in place of --amd-suite.
    parts = {part for argument in config.args for part in re.split(r"[\\/.:]", argument)}
    names_a_suite = not parts.isdisjoint(["suites", *(f"test_{suite}" for suite in SUITES)])
    needs = {
        "--amd-model=NAME": (settings.models, ("layers", "trust_remote_code")),
        "--amd-suite=all, or another suite": (settings.suites or names_a_suite or settings.rerun, _FOR_SUITES_ONLY),
        "--amd-suite=search": (
            any(SUITES[s].searches for s in settings.suites) or names_a_suite or settings.rerun,
            ("seed",),
        ),
    }
    for addition, (is_there, names) in needs.items():
        for name in names:
            if config.getoption(f"amd_{name}") and not is_there:
                raise SetupError(f"{option_values.flag(name)} would do nothing in this run. Add {addition}.")


def _switch(config: pytest.Config, name: str) -> bool:
    try:
        return option_values.switch(config, name)
    except (ValueError, TypeError, pytest.UsageError) as error:
        raise SetupError(f"ini key amd_{name}: {error}. Write true or false.") from None


def _items(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _choice(what: str, text: str, known: Sequence[str]) -> str:
    if text.lower() not in known:
        raise unknown_name(what, text, known)
    return text.lower()


def _choices(what: str, text: str, known: Sequence[str]) -> tuple[str, ...]:
    chosen = {_choice(what, item, [*known, "all"]) for item in _items(text)}
    return tuple(name for name in known if chosen & {name, "all"})


def _suites(text: str) -> tuple[str, ...]:
    """`all` leaves out a search, which has no end of its own."""
    named = _items(text.lower())
    return tuple(name for name in _choices("suite", text, list(SUITES)) if name in named or not SUITES[name].searches)


def _seed(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise SetupError(f"{text!r} is not a seed. Give a whole number from 0, of at most 15 digits.")
    return int(text)


def _data_folder(folder: Path) -> Path:
    from pytest_amdgpu.suites.workloads.datasets import check_folder

    check_folder(folder)
    return folder


def _recording(file: Path) -> Path:
    from pytest_amdgpu.suites.calls.cells import cells_of

    cells_of(file)
    return file


def _variant(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    name = name.removeprefix("torch.").removeprefix("backends.").removeprefix("float32_")
    try:
        if name in TORCH_VARIANTS and equals:
            value = {"true": "1", "on": "1", "false": "0", "off": "0"}.get(value.lower(), value)
            return name, _choice(f"value of {name}", value, TORCH_VARIANTS[name])
        if not equals or not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            choices = ", ".join(TORCH_VARIANTS)
            raise SetupError(f"{text!r} is not NAME=VALUE, where NAME is {choices} or an environment variable.")
    except SetupError as error:
        raise SetupError(f"--amd-variant: {error}") from None
    return name, value


def device_index(text: str) -> int:
    """Parses the value of `--amd-device`."""
    if not text.isdecimal():
        raise SetupError(f"{text!r} is not a device index. Give a whole number, counted from 0.")
    return int(text)


def _layers(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise SetupError(f"{text!r} is not a number of layers. Give a whole number above 0.")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"([0-9]{1,4}) */ *([0-9]{1,4})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise SetupError(f"{text!r} is not I/N with I from 1 to N. The first of three shards is 1/3.")
    return int(parts[1]), int(parts[2])


def _duration(text: str) -> float:
    units = {"h": 3600, "m": 60, "s": 1}
    part = r"(\d{1,6}(?:\.\d+)?) *(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
    spelt = text.lower() + "s" * bool(re.fullmatch(r"[\d.]+", text))  # seconds, as for --amd-timeout
    seconds = sum(float(number) * units[unit[0]] for number, unit in re.findall(part, spelt))
    if not seconds or not re.fullmatch(f"(?:{part})+", spelt):
        raise SetupError(f"{text!r} is not a length of time. Give one above 0, such as 90s, 5m or 1h30m.")
    return seconds


def time_limit(text: str) -> float:
    """Parses the value of `--amd-timeout`, in seconds."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise SetupError(f"{text!r} is not a time limit. Give a number of seconds above 0.")
    return seconds
