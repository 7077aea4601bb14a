"""The one module that imports OpInfo, PyTorch's private table of ops and sample inputs."""

import inspect
import itertools
import random
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import numpy
import torch

from pytest_amdgpu.base.dtypes import TESTED
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.trees import leaves
from pytest_amdgpu.suites.ops import traits
from pytest_amdgpu.suites.ops.case import DEVICE, Case, Operand, from_tensors
from pytest_amdgpu.suites.ops.entry import Entry

try:
    from torch.testing._internal import common_methods_invocations as _tables

    _OP_DB = _tables.op_db
except (ImportError, AttributeError) as error:
    raise SetupError(
        f"the ops suite needs torch's own table of ops, OpInfo, which does not load from torch {torch.__version__} "
        f"({error}). Install what it asks for, or upgrade pytest-amdgpu."
    ) from error

# The import freezes torch.backends' flags, which the suites have to set.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
# Random ops come wrapped in a fixed seed, which would hide both their distribution and their seeding.
_tables.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def entries() -> Iterator[Entry]:
    """Yields each of OpInfo's ops, with the dtypes that the CPU supports."""
    for info in _OP_DB:
        name = f"{info.name}.{info.variant_test_name}" if info.variant_test_name else info.name
        forward = [dtype for dtype in TESTED if getattr(torch, dtype) in info.supported_dtypes("cpu")]
        if traits.is_for_the_cpu_only(name):
            forward = []
        differentiable = info.supported_backward_dtypes("cpu") if info.supports_autograd else ()
        yield Entry(
            name,
            info.op,
            partial(_samples, info, name),
            forward,
            [dtype for dtype in forward if "float" in dtype and getattr(torch, dtype) in differentiable],
            inplace=info.inplace_variant or _with_inplace_flag(info.op),
            supports_out=info.supports_out,
            public_name=info.name,
            aten_name=info.aten_name or "",
            group=type(info).__name__,
        )


def _with_inplace_flag(function: Any) -> Any:
    takes_flag = inspect.isfunction(function) and "inplace" in inspect.signature(function).parameters
    return partial(function, inplace=True) if takes_flag else None


def _hidden(gpus: ModuleType) -> AbstractContextManager[object]:
    return mock.patch.object(gpus, "is_available", lambda: False, create=True)  # noqa: PT008 (a Mock is slow)


def _samples(info: Any, name: str, dtype: torch.dtype, backward: bool, limit: int | None) -> list[Case]:
    seed = zlib.crc32(name.encode())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    # OpInfo adds samples for the GPUs that it sees, which would make the cases depend on the machine.
    with _hidden(torch.cuda), _hidden(torch.mps):
        # Not `sample_inputs`, which inspects the stack and seeds every device again for each sample.
        samples = list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, backward), limit))
    keep_storage = traits.reads_storage(name)
    cases = [from_tensors((one.input, *one.args), dict(one.kwargs), backward, keep_storage) for one in samples]
    return [_for_any_device(case, name) for case in cases]


def _for_any_device(case: Case, name: str) -> Case:
    """Undoes what the samples assume because they were made for the CPU."""
    if "driver" in case.kwargs:  # the only least-squares driver that GPUs have
        case = replace(case, kwargs={**case.kwargs, "driver": "gels"})
    if traits.converges_despite_randomness(name):  # subtracting M raises the rank, and then they no longer do
        case = replace(case, kwargs={key: value for key, value in case.kwargs.items() if key != "M"})
    position = traits.HOST_ARGUMENTS.get(name)
    if position is not None and isinstance(operand := case.args[position], Operand):
        case = case.swap({operand: replace(operand, on_host=True)})
    if name == "byte" and case.operands[0].base.is_floating_point():  # see traits.casts_to_integer
        case = case.swap({case.operands[0]: case.operands[0].holding(case.operands[0].value.abs())})
    if not case.operands and DEVICE not in leaves((case.args, case.kwargs)):
        case = replace(case, kwargs={**case.kwargs, "device": DEVICE})
    return case
