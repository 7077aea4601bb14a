"""What code does with tensors besides running kernels: all of Tensor's other attributes, copying, saving, loading."""

import copy
import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import dlpack

from pytest_amdgpu.base import torch_private

Probe = Callable[[torch.device], object]

_SPECIAL = ("__array__", "__contains__", "__dlpack__", "__dlpack_device__", "__format__", "__iter__", "__len__")
_OPS_ON_STORAGE = ("set_", "is_set_to", "to_sparse", "to_sparse_csr", "to_dense", "storage_offset", "is_pinned")
_FOR_OTHER_DEVICES = ("cuda", "xpu", "ipu", "mtia", "bfloat16", "cfloat", "cdouble", "chalf")
"""The dtypes among them are measured as dtypes."""
_ARGUMENTS: dict[str, Callable[[Tensor], tuple[Any, ...]]] = {
    **dict.fromkeys(("set_", "is_set_to", "module_load"), lambda x: (x.clone(),)),
    **dict.fromkeys(("new_tensor", "new"), lambda x: ([1.0],)),
    "apply_": lambda x: (abs,),
    "map_": lambda x: (x.clone(), max),
    "as_subclass": lambda x: (Tensor,),
    "__contains__": lambda x: (1.0,),
    "__format__": lambda x: ("",),
}


def _tensor(device: torch.device) -> Tensor:
    return torch.ones(2, 2).to(device)


def _attribute(name: str, device: torch.device) -> None:
    found = getattr(tensor := _tensor(device), name)
    if callable(found):
        found(*_ARGUMENTS.get(name, lambda x: ())(tensor))


def _reloaded(value: object, **options: Any) -> object:
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def _with_sparse_buffer(device: torch.device) -> object:
    module = nn.Module()
    module.register_buffer("graph", torch.eye(2).to_sparse())
    return module.to(device)


_USES: dict[str, Probe] = {
    "a sparse tensor": lambda device: torch.eye(2).to_sparse().to(device),
    "a sparse buffer": _with_sparse_buffer,
    "a new sparse tensor": lambda device: torch.sparse_coo_tensor(torch.zeros(2, 1), [1.0], (2, 2), device=device),
    "a CSR tensor": lambda device: torch.eye(2).to_sparse_csr().to(device),
    "a sparse gradient": lambda device: (
        nn.Embedding(4, 2, sparse=True).to(device)(torch.tensor([1]).to(device)).sum().backward()
    ),
    "a view as another dtype": lambda device: _tensor(device).view(torch.int32).cpu(),
    "a view as bytes": lambda device: _tensor(device).view(torch.uint8).cpu(),
    "a view of bytes as floats": lambda device: torch.zeros(8, dtype=torch.uint8).to(device).view(torch.float).cpu(),
    "to_dlpack": lambda device: vars(dlpack)["to_dlpack"](_tensor(device)),
    "torch.from_dlpack": lambda device: dlpack.from_dlpack(_tensor(device)),
    "torch.asarray": lambda device: torch.asarray(_tensor(device)),
    "Tensor._typed_storage": lambda device: _tensor(device)._typed_storage(),
    "sending to another process": lambda device: ForkingPickler.dumps(_tensor(device)),
    "Tensor.to(non_blocking=True)": lambda device: _tensor(device).to("cpu", non_blocking=True),
    "torch.utils.swap_tensors": lambda device: torch.utils.swap_tensors(_tensor(device), _tensor(device)),
    "torch.Generator(DEVICE)": lambda device: torch.Generator(device),
    "copy.copy": lambda device: copy.copy(_tensor(device)),
    "copy.deepcopy": lambda device: copy.deepcopy(nn.Linear(2, 2).to(device)),
    "pickle": lambda device: pickle.loads(pickle.dumps(_tensor(device))),
    "Module.share_memory": lambda device: nn.Linear(2, 2).to(device).share_memory(),
    "Module.load_state_dict": lambda device: nn.Linear(2, 2).to(device).load_state_dict(nn.Linear(2, 2).state_dict()),
    "torch.load": lambda device: _reloaded(_tensor(device), weights_only=False),
    "torch.load(map_location='cpu')": lambda device: _reloaded(_tensor(device), weights_only=False, map_location="cpu"),
    "torch.load(map_location=DEVICE)": lambda device: _reloaded(torch.ones(2), weights_only=False, map_location=device),
    "torch.load(weights_only=True)": lambda device: _reloaded(_tensor(device), weights_only=True),
}


def probes() -> Iterator[tuple[str, Probe]]:
    """The attributes that work on the CPU, with no argument or an obvious one, and then the other uses."""
    names = [name for name in dir(Tensor) if not name.startswith("_") and not _is_a_kernel(name)]
    for name in sorted({*names, *_SPECIAL, *_OPS_ON_STORAGE}.difference(_FOR_OTHER_DEVICES)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _attribute(name, torch.device("cpu"))
        except Exception:
            continue
        yield f"Tensor.{name}", partial(_attribute, name)
    yield from _USES.items()


def _is_a_kernel(name: str) -> bool:
    overloads = (f"{schema.name}.{schema.overload_name}" for schema in torch_private.schemas_of(f"aten::{name}"))
    return any(torch_private.has_any_kernel(overload.rstrip(".")) for overload in overloads)
