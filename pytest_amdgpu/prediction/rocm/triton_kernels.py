"""Compiles a program's Triton launches for the target, with Triton's own compiler, checks and autotuner.

Only Triton's driver is replaced. The values come from its interpreter, except where that is known to be wrong.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from packaging.version import Version

from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.backends.sim.memory import to_host
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.prediction.ledger import Finding, note, open_ledgers
from pytest_amdgpu.prediction.rocm.ledger import open_ledger

__tracebackhide__ = True

_OLDEST = "3.4"  # before it, linking needs a program of ROCm's
_MOST_THREADS = 1024
_PTX_REGISTER = re.compile(r'tt\.elementwise_inline_asm .*constraints = "(?:[^"]*,)?[=&+]*([fdlh])[,"]')
_BFLOAT16 = re.compile(r"[<x ]bf16[>, ]")
_FIXES = {
    r"shared memory": "Use smaller blocks, or a lower num_stages.",
    r"threads": "Use a lower num_warps: a block has at most 1,024 threads, and an Instinct's warp has 64.",
    r"PTX|[Ii]nline as|ld\.lld|[Ll]ink": "Where torch.version.hip is set, use triton.language in place of the PTX.",
    r"__nv_|libdevice": "Import libdevice from triton.language.extra, not from its `cuda` package.",
    r"input_precision": 'Leave input_precision out, or pass "ieee".',
    r"fp8|float8": "Use a float8 type that the target has, or convert before the launch.",
    r"Keyword argument|num_ctas": "Where torch.version.hip is set, leave out the options that are NVIDIA's.",
}
_ANY_FIX = "Where torch.version.hip is set, use another kernel, or plain torch."
_interpreting = threading.RLock()


def install(target: RocmTarget) -> None:
    """Points Triton at the target. Call it once in a process, since Triton remembers the target and its limits."""
    launch = triton.JITFunction.run
    if Version(triton.__version__).release < Version(_OLDEST).release:
        triton.JITFunction.run = _refuse_old_triton
        return
    driver = _Driver(target)
    triton.runtime.driver.set_active(driver)
    # Its timings are made up, and must not reach the cache of a real card.
    triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "pytest-amdgpu"))
    compiler = triton.backends.backends["amd"].compiler
    compiler.make_llir = staticmethod(partial(_lower_without_ptx, compiler.make_llir))

    @wraps(launch)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        ledger = open_ledger()
        ledger.triton, ledger.used_device = triton.__version__, True
        if target.system == "Windows":
            cause = "does not come with ROCm's torch for Windows"
            note(Finding("warning", "triton", "Triton", cause, "Install triton-windows."))
        try:
            return launch(kernel, *args, **kwargs)
        except (triton.TritonError, RuntimeError, KeyError, ValueError, AssertionError) as error:
            skipped = (triton.OutOfResources, triton.compiler.errors.CompileTimeAssertionFailure)
            if isinstance(error, ToolLimit) or not open_ledgers or (driver.is_tuning and isinstance(error, skipped)):
                raise  # the autotuner goes on to its next configuration
            note(finding := _refusal(kernel, error, target))
            open_ledgers[-1].meet(finding, error)
        if not (driver.is_tuning or kwargs["warmup"]):
            ledger.has_unknown_values = True
            parameters = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
            with contextlib.suppress(Exception):  # only so that later blockers can be found
                _interpret(kernel, kwargs["grid"], args, parameters)
        return None

    triton.JITFunction.run = run


def _refuse_old_triton(*args: Any, **kwargs: Any) -> None:
    raise ToolLimit(f"Triton {triton.__version__} can't compile without ROCm.", f"Install Triton {_OLDEST} or newer.")


def _lower_without_ptx(lower: Callable[..., Any], module: Any, *args: Any) -> Any:
    """Triton 3.8 would only print this error, and then launch the kernel."""
    if found := _PTX_REGISTER.search(str(module)):
        raise RuntimeError(f"PTX inline assembly: could not allocate output register for constraint '{found[1]}'")
    return lower(module, *args)


def _refusal(kernel: Any, error: BaseException, target: RocmTarget) -> Finding:
    innermost = error
    while innermost.__cause__:
        innermost = innermost.__cause__
    lines = str(getattr(innermost, "error_message", None) or innermost).strip().splitlines() or [""]
    text = f"{type(error).__name__}: {lines[-1].partition('. Reducing')[0].rstrip('.')[:200]}"
    fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, text)), _ANY_FIX)
    cause = f"does not build for {target.arch} with Triton {triton.__version__}: {text}"
    return Finding("raises", kernel.__name__, f"The Triton kernel {kernel.__name__}", cause, fix)


class _Driver:
    """What Triton asks of a GPU's driver."""

    def __init__(self, target: RocmTarget) -> None:
        architecture = target.architecture
        self._target = triton.backends.compiler.GPUTarget("hip", target.arch, architecture.warp_size)
        self.is_tuning = False
        properties = {
            "arch": target.arch,
            "max_shared_mem": architecture.shared_kib << 10,
            "warpSize": architecture.warp_size,
            "multiprocessor_count": target.card.compute_units,
            "max_num_regs": 65536,
            "max_threads_per_sm": 2048,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: dict(properties),
            # The module, the function, its registers, its spills, and the most threads.
            load_binary=lambda *_: (None, None, 32, 0, _MOST_THREADS),
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: object) -> None:
        pass

    def get_benchmarker(self) -> Callable[..., Any]:
        def benchmark(call: Callable[[], None], quantiles: Sequence[float] | None = None, **_: Any) -> Any:
            """Every configuration that builds takes the same time, so the first of them wins."""
            with mock.patch.object(self, "is_tuning", True):
                call()
            return [1.0] * len(quantiles) if quantiles else 1.0

        return benchmark

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        file = triton.runtime.cache.get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ttir")
        has_bfloat16 = bool(file and _BFLOAT16.search(Path(file).read_text(encoding="utf-8")))

        def launch(x: int, y: int, z: int, *arguments: Any) -> None:
            if self.is_tuning:
                return
            if has_bfloat16:
                return _note_unknown_values(source.name, "Triton's interpreter is wrong in bfloat16")
            try:
                # Before the kernel's own come the stream, the function, two kinds of metadata and two hooks.
                _interpret(source.fn, (x, y, z), arguments[6:], {})
            except Exception as error:
                _note_unknown_values(source.name, f"Triton's interpreter fails on it with {type(error).__name__}")

        return launch


def _note_unknown_values(kernel: str, why: str) -> None:
    open_ledger().has_unknown_values = True
    note(Finding("unknown", kernel, f"The Triton kernel {kernel}", f"builds, but its results are unknown, since {why}"))


def _interpret(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    from triton.runtime import interpreter

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        """A jit function inside a kernel, such as `tl.sum`. The interpreter's own call never undoes this patch."""
        with contextlib.ExitStack() as stack:
            stack.callback(interpreter._patch_lang(helper.fn).restore)
            return interpreter.InterpretedFunction(helper.fn).rewrite()(*args, **kwargs)

    def bind(helper: Any, tensor: Any, owner: Any = None) -> Any:
        """The same as a method, as in `x.sum()`."""
        return helper if tensor is None else MethodType(helper, tensor)

    def on_host(value: Any) -> Any:
        return to_host(value) if isinstance(value, torch.Tensor) and not value.is_cpu else value

    named = {name: on_host(value) for name, value in kwargs.items()}
    with _interpreting, mock.patch.multiple(triton.JITFunction, __call__=call, __get__=bind, create=True):
        interpreter.InterpretedFunction(kernel.fn).run(*map(on_host, args), grid=grid, warmup=False, **named)
