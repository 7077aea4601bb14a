"""The functions and classes of torch's private API that we use, but for OpInfo, which `suites/ops/opinfo.py` has.

Each is looked up on first use, so one that a new torch has moved breaks only what needs it, and says so.
"""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from pytest_amdgpu.base.errors import SetupError

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

PLACES = {
    "OpOverload": "torch._ops:OpOverload",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "decompositions": "torch._decomp:decomposition_table",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "innermost_function_mode": "torch.overrides:_get_current_function_mode",
    "innermost_dispatch_mode": "torch.utils._python_dispatch:_get_current_dispatch_mode",
    "push_dispatch_mode": "torch.utils._python_dispatch:_push_mode",
    "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dispatch_module": "torch.utils:_python_dispatch",
    "InductorCompiler": "torch:_TorchCompileInductorWrapper",
    "OtherCompiler": "torch:_TorchCompileWrapper",
    "uses_onednn": "torch._C:_get_mkldnn_enabled",
    "use_onednn": "torch._C:_set_mkldnn_enabled",
    "uses_nnpack": "torch._C:_get_nnpack_enabled",
    "use_nnpack": "torch._C:_set_nnpack_enabled",
    # Mapping CUDA
    "DeviceContext": "torch.utils._device:DeviceContext",
    "device_constructors": "torch.utils._device:_device_constructors",
    "bindings": "torch:_C",
    "work_from_future": "torch._C._distributed_c10d:_create_work_from_future",
    "swap_contents": "torch._C:_swap_tensor_impl",
    "when_cuda_starts": "torch.cuda:_lazy_call",
    "storage_restorers": "torch.serialization:_package_registry",
    "find_script_builtin": "torch.jit._builtins:_find_builtin",
    "register_script_builtin": "torch.jit._builtins:_register_builtin",
    # The dispatcher
    "all_schemas": "torch._C:_jit_get_all_schemas",
    "include_key": "torch._C:_dispatch_tls_set_dispatch_key_included",
    "key_for_device": "torch._C:_dispatch_key_for_device",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    "has_any_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "describe_kernels": "torch._C:_dispatch_dump",
    "custom_ops": "torch._library.custom_ops:OPDEFS",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
    "parse_key": "torch._C:_dispatch_key_parse",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "keys_after": "torch._C:_dispatch_keyset_full_after",
    "excluding_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "without_autocast": "torch._C:_DisableAutocast",
    "scoped_library": "torch.library:_scoped_library",
    "extension_backend_name": "torch._C:_get_privateuse1_backend_name",
    # Autograd and the profiler
    "current_autograd_node": "torch._C:_current_autograd_node",
    "next_node_number": "torch._C._autograd:_get_sequence_nr",
    "start_profiler": "torch._C._autograd:_enable_profiler_legacy",
    "stop_profiler": "torch._C._autograd:_disable_profiler_legacy",
    "is_profiling": "torch._C._autograd:_profiler_enabled",
    "prepare_users_profiler": "torch.autograd.profiler:_prepare_profiler",
    "ProfilerConfig": "torch._C._profiler:ProfilerConfig",
    "ProfilerState": "torch._C._profiler:ProfilerState",
    "ExperimentalConfig": "torch._C._profiler:_ExperimentalConfig",
    "record_functions": "torch._C._autograd:_enable_record_function",
    "HashStore": "torch._C._distributed_c10d:HashStore",
    # The simulated device
    "set_up_python_backend": "torch.utils.backend_registration:_setup_privateuseone_for_python_backend",
    "DeviceGuard": "torch._C:_acc.DeviceGuard",
    "DeviceType": "torch._C._autograd:DeviceType",
    "run_backward": "torch.autograd:_engine_run_backward",
    "empty_device_tensor": "torch._C:_acc.create_empty_tensor",
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    "takes_numbers_as_tensors": "torch._C:_should_allow_numbers_as_tensors",
    "get_tracing_state": "torch._C:_get_tracing_state",
    "set_tracing_state": "torch._C:_set_tracing_state",
    "restore_location": "torch._utils:_get_restore_location",
    "rebuild_from_array": "torch._utils:_rebuild_device_tensor_from_numpy",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
}
DISTRIBUTED_CORE = "torch._C._distributed_c10d"
"""The module that a build without torch.distributed fails to import."""


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    import torch

    try:
        globals()[name] = found = pkgutil.resolve_name(PLACES[name])
    except (ImportError, AttributeError):
        raise SetupError(
            f"torch {torch.__version__} has no {PLACES[name].replace(':', '.')}, which this release relies on. "
            "Upgrade pytest-amdgpu, or use torch 2.4 to 2.16."
        ) from None
    return found


def call_op(op: "OpOverload", args: Any, kwargs: Any) -> Any:
    """Runs an op from inside a dispatch mode, without losing what it writes.

    Some in-place and `out=` kernels of torch-directml 0.2.5, such as `masked_fill_`, hand back a new tensor in place of
    their argument. Under a mode the caller keeps the old one, so the values are copied into it.
    """
    return keep_writes(op, args, kwargs, op(*args, **kwargs))


def keep_writes(op: "OpOverload", args: Any, kwargs: Any, result: Any) -> Any:
    """The second half of `call_op`, for a kernel that was reached in another way."""
    if not (writes := _returned_writes(op)):
        return result
    is_single = len(op._schema.returns) == 1
    results = [result] if is_single else list(result)
    for number, position, argument in writes:
        target = args[position] if position < len(args) else kwargs[argument.name]
        if results[number] is not target:
            if argument.is_out:
                target.resize_(results[number].shape)
            results[number] = target.copy_(results[number])
    return results[0] if is_single else tuple(results)


@functools.cache
def _returned_writes(op: "OpOverload") -> list[tuple[int, int, Any]]:
    """Each result that should be a written argument: its number, the argument's position, and the argument."""
    import torch

    if torch.Tag.inplace_view in op.tags:  # they change the shape or the storage, and write no values
        return []
    return [
        (number, position, argument)
        for number, result in enumerate(op._schema.returns)
        if result.alias_info and result.alias_info.is_write and str(result.type) == "Tensor"
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set
    ]


def never_compile(function: Any) -> None:
    """Keeps `torch.compile` from compiling the function when it is called between two graphs. It is still inlined."""
    import torch

    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
