"""Says what would block a function on a device, with no test written."""

import argparse
import inspect
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from pytest_amdgpu.backends import registry
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.prediction.from_matrix import profile_from_file
from pytest_amdgpu.prediction.imitation import Imitation
from pytest_amdgpu.prediction.ledger import Ledger, keeping
from pytest_amdgpu.prediction.stand_in import offer_torch_directml
from pytest_amdgpu.report import predictions
from pytest_amdgpu.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `pytest-amdgpu predict`."""
    help_text = "package.module:function, which runs the model; it is given the device if it takes an argument"
    parser.add_argument("targets", metavar="FUNCTION", nargs="+", help=help_text)
    parser.add_argument("--profile", metavar="MATRIX", type=Path, help="a measured matrix.json, in place of DirectML")


def run(arguments: argparse.Namespace) -> int:
    """Calls each function on the simulated device, prints its prediction, and returns the exit status."""
    backend = Imitation(msgspec.json.encode(profile_from_file(arguments.profile)).decode() if arguments.profile else "")
    registry.require_packages("sim")
    [info] = backend.describe()
    device = backend.open(0)
    if info.imitates == "directml":
        offer_torch_directml(lambda: device)
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    sys.argv[1:] = []  # the function may parse them, as transformers' own parser does
    functions = {target: _find(target) for target in arguments.targets}
    warnings.filterwarnings("ignore", backend.profile.warning.partition("{op}")[0])
    rows = [_predict(target, function, device) for target, function in functions.items()]
    print(*map(printable, predictions.lines([row for row, _ in rows], info.profile)), sep="\n")
    print("Not AMD hardware: predicted, not measured.")
    return int(not all(fine for _, fine in rows))


def _find(target: str) -> Callable[..., object]:
    module, colon, name = target.rpartition(":")
    if not colon:
        raise SetupError(f"{target!r} is not package.module:function. An example is my_model.train:step.")
    try:
        function: Callable[..., object] = pkgutil.resolve_name(
            f"{'.'.join(Path(module.removesuffix('.py')).parts)}:{name}"
        )
    except Exception as error:
        raise SetupError(
            f"cannot load {target} ({type(error).__name__}: {error}). Run this in the folder that holds the package."
        ) from None
    if _takes(function, None):
        return function
    if _takes(function):
        return partial(_with_default_device, function)
    raise SetupError(f"{target} has to be a function that takes the device to run on, or nothing.")


def _takes(function: Callable[..., object], *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


def _with_default_device(function: Callable[[], object], device: Any) -> None:
    with device:
        function()


def _predict(target: str, function: Callable[..., object], device: Any) -> tuple[predictions.Row, bool]:
    """The row, and whether the function ran to its end with no blocker."""
    finished = stopped = False
    with keeping(Ledger(carrying_on=True)) as ledger:
        try:
            function(device)
            finished = True
        except Exception as error:
            if not (stopped := ledger.stopped_by_blocker(error)):
                traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    if finished and not ledger.used_device:
        raise SetupError(f"{target} ran nothing on the device. Move the model and its inputs to it.")
    found = ledger.outcome(stopped, finished).metrics
    return (target, found["prediction"], found["reasons"]), finished and not found["blockers"]
