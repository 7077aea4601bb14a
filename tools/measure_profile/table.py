"""What the plugin's dispatcher table and a few single calls tell."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import IO

import msgspec
import torch

from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.prediction.composites import composite_key
from pytest_amdgpu.prediction.profile import Profile, Rule
from pytest_amdgpu.process.launching import run_forked
from tools.measure_profile.observer import rule_for
from tools.measure_profile.surface import probes
from tools.measure_profile.sweep import death, open_device

_DTYPES = """
    bfloat16 bool complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float16 float32 float64
    int8 int16 int32 int64 uint8 uint16 uint32 uint64
"""


def read_table() -> Profile:
    status, written, last_words = run_forked(_write_table)
    if status:
        raise SetupError(f"the real torch-directml does not start here: {last_words.strip()}")
    dtypes = {name: _fault(partial(_copy, name)) for name in _DTYPES.split()}
    return msgspec.structs.replace(
        msgspec.json.decode(written, type=Profile),
        fatal_dtypes={name: rule for name, rule in dtypes.items() if rule},
        autocast=_fault(_under_autocast),
        inference_mode=_fault(_view_in_inference_mode),
        surface={name: _fault(probe) for name, probe in probes()},
    )


def _write_table(log: IO[bytes]) -> None:
    device = open_device()
    has = torch_private.has_kernel
    table: dict[str, list[str]] = {"kernels": [], "composites": [], "fallbacks": [], "missing": []}
    for op in sorted(torch_private.all_op_names()):
        if op.startswith(("aten::", "torchvision::")):
            kind = "composites" if composite_key(op) else "fallbacks" if has(op, "CPU") else "missing"
            table["kernels" if has(op, "PrivateUse1") else kind].append(op)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.ones(2).to(device).lgamma()
    warning = str(caught[0].message).partition(" (Triggered")[0].replace("aten::lgamma.out", "{op}")
    version = torch.__version__.partition("+")[0]
    name = f"torch-directml {metadata.version('torch-directml')} with torch {version}"
    log.write(msgspec.json.encode({"name": name, "backend": "directml", "torch": version, "warning": warning, **table}))


def _copy(dtype: str, device: torch.device) -> None:
    torch.zeros(2, dtype=getattr(torch, dtype)).to(device)


def _view_in_inference_mode(device: torch.device) -> None:
    weight = torch.ones(2, 2).to(device)
    with torch.inference_mode():
        weight.t()


def _under_autocast(device: torch.device) -> None:
    x = torch.ones(2, 2).to(device)
    with torch.autocast(device.type):
        x @ x


def _fault(attempt: Callable[[torch.device], object]) -> Rule | None:
    def work(log: IO[bytes]) -> None:
        try:
            attempt(open_device())
        except Exception as error:
            rule = rule_for("*", error)
            log.write(
                msgspec.json.encode(msgspec.structs.replace(rule, message=rule.message.replace("aten::matmul", "{op}")))
            )

    status, written, last_words = run_forked(work)
    return death("*", status, last_words) if status else msgspec.json.decode(written, type=Rule) if written else None
