"""One rank of `torch.distributed`, whichever backend the code asks for.

With one rank every collective is a copy at most, so a group written in Python does them on any device, and opens no
socket.
"""

import inspect
import os
from functools import partial
from typing import Any
from unittest import mock
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from pytest_amdgpu.as_cuda.mapping import DISGUISE, Function, Mapping, names_cuda, require_one_rank
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.trees import leaves

_BACKEND = "one_rank"
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
_COMPARING_RANKS = ("_verify_param_shape_across_processes", "_sync_module_states")
# The names of a group's methods in torch 2.4 and later. Each of the second kind takes its outputs, then its inputs.
_IN_PLACE = "allreduce allreduce_coalesced broadcast reduce"
_COPYING = """
    allgather allgather_coalesced allgather_into_tensor_coalesced _allgather_base all_gather_single
    all_gather_single_coalesced alltoall alltoall_base all_to_all_single gather scatter reduce_scatter
    reduce_scatter_tensor_coalesced _reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced
"""


def _done(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch_private.work_from_future(future)


def _keep(group: object, tensors: Any, *options: Any, **named: Any) -> Any:
    return _done(list(leaves(tensors)))


def _copy(group: object, outputs: Any, inputs: Any, *options: Any, **named: Any) -> Any:
    with torch.no_grad():
        for output, given in zip(leaves(outputs), leaves(inputs), strict=True):
            output.copy_(given.reshape(output.shape))
    return _keep(group, outputs)


class _OneRank(dist.ProcessGroup):
    def __init__(self, store: object, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.asked_for = "nccl"
        self._name = ""

    def barrier(self, *options: Any, **named: Any) -> Any:
        return _done([])

    def getBackendName(self) -> str:
        return _BACKEND

    # torch keeps a group's name in its backends, and this has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    group_name = property(getGroupName)


for _names, _method in ((_IN_PLACE, _keep), (_COPYING, _copy)):
    for _name in _names.split():
        setattr(_OneRank, _name, _method)


def install(mapping: Mapping) -> None:
    """Lets code that asks for NCCL run as one rank on the selected device."""
    for module in (dist, distributed_c10d):
        mapping.wrap(module, "init_process_group", partial(_initializing, mapping))
        mapping.wrap(module, "new_group", _grouping)
        mapping.answer(module, "is_nccl_available", lambda: True)
    mapping.wrap(dist, "get_backend", _naming)
    mapping.wrap(dist, "monitored_barrier", _barrier_of_gloo)
    mapping.wrap(DistributedDataParallel, "__init__", partial(_data_parallel, mapping))
    mapping.wrap(dist.device_mesh.DeviceMesh, "__init__", partial(_without_meshes, mapping))


def _initializing(mapping: Mapping, original: Function) -> Function:
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        backend = str(given.get("backend") or "nccl").lower()
        rank, ranks = _number(given, "rank"), _number(given, "world_size")
        if "nccl" in backend:
            mapping.note("NCCL")
            require_one_rank(ranks)
        mapping.require_first(given.pop("device_id", None))
        if "nccl" not in backend and ("gloo" not in backend or ranks != 1):
            original(**given)
            return
        if not hasattr(dist.Backend, _BACKEND.upper()):
            dist.Backend.register_backend(_BACKEND, _OneRank, devices=["cpu"])
        from_variables = (given.get("init_method") or "env://").startswith("env://")
        is_complete = not from_variables or all(map(os.environ.get, _RENDEZVOUS_VARIABLES))
        if (rank, ranks) == (0, 1) and is_complete and not given.get("store"):  # else torch says what is missing
            given |= {"store": _store(), "init_method": None, "rank": 0, "world_size": 1}
        original(**given | {"backend": _BACKEND, "pg_options": None})
        _world().asked_for = backend

    return init_process_group


def _store() -> object:
    """Windows has no store in memory, but one rank never reads it."""
    return dist.HashStore() if hasattr(dist, "HashStore") else _UnusedStore()


class _UnusedStore(dist.Store):  # type: ignore[name-defined, misc]
    pass


def _number(given: dict[str, Any], name: str) -> int:
    """The rank or the world's size, from wherever torch would take it, or -1."""
    if given.get(name, -1) != -1:
        return int(given[name])
    in_address = parse_qs(urlparse(given.get("init_method") or "").query).get(name, [""])[0]
    return int(in_address or os.environ.get(name.upper()) or -1)


def _world() -> Any:
    return dist.group.WORLD


def _grouping(original: Function) -> Function:
    def new_group(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(_world(), _OneRank):
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        given.pop("device_id", None)
        group = original(**given | {"backend": _BACKEND, "pg_options": None})
        if isinstance(group, _OneRank):
            group.asked_for = given.get("backend") or _world().asked_for
        return group

    return new_group


def _naming(original: Function) -> Function:
    return lambda group=None: getattr(group or _world(), "asked_for", None) or original(group)


def _barrier_of_gloo(original: Function) -> Function:
    return lambda *args, **kwargs: None if isinstance(_world(), _OneRank) else original(*args, **kwargs)


def _data_parallel(mapping: Mapping, original: Function) -> Function:
    def construct(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments
        indices = given.pop("device_ids", None) or ()
        for device in (*indices, given.pop("output_device", None)):
            mapping.require_first(device)
        if not any(parameter.device in mapping.disguised for parameter in given["module"].parameters()):
            original(**given)
            return
        if dist.is_initialized():
            require_one_rank(dist.get_world_size())
        # torch's reducer needs pinned memory and storages, which backends lack. With one rank it changes no gradient.
        given |= {"find_unused_parameters": False, "static_graph": False}
        skipped: dict[str, Any] = dict.fromkeys(_COMPARING_RANKS, _agree)
        with mock.patch.multiple(DistributedDataParallel.__module__, **skipped):
            original(**given, device_ids=[mapping.device.index or 0] if indices else None)
        wrapper.device, wrapper.use_side_stream_for_tensor_copies = DISGUISE, False
        wrapper._post_forward = _without_reducing

    return construct


def _agree(*args: Any, **kwargs: Any) -> None:
    """One rank agrees with itself, and DirectML can't run the copies by which torch would find that out."""


def _without_reducing(output: Any) -> Any:
    return output


def _without_meshes(mapping: Mapping, original: Function) -> Function:
    def construct(mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if names_cuda(device_type) or device_type == mapping.device_type != "cpu":
            raise ToolLimit(
                "The mapping of `cuda` has no device meshes, which FSDP and tensor parallelism need.",
                "Check the model unsharded, with DistributedDataParallel or without.",
            )
        original(mesh, device_type, *args, **kwargs)

    return construct
