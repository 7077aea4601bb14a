"""Builds a CUDA extension's kernels for the target, through torch's hipify and a stock clang.

Only HIP's core headers are at hand, from Triton's wheel. Other headers are left out, so most errors say nothing about
ROCm. A source is blocked only by an error of a kind that the missing headers can't cause.
"""

import contextlib
import inspect
import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

from pytest_amdgpu.backends.rocm_targets import RocmTarget
from pytest_amdgpu.base.errors import ToolLimit
from pytest_amdgpu.base.files import decode_text
from pytest_amdgpu.prediction.ledger import Finding, note
from pytest_amdgpu.prediction.profile import Effect, Rule
from pytest_amdgpu.prediction.rocm.requirements import Remark
from pytest_amdgpu.prediction.router import Router

__tracebackhide__ = True

_GUARD = "Guard it with `#ifndef USE_ROCM`, and give ROCm a version in plain C++."
_NVIDIA_HEADERS = r"device_launch_parameters\.h|mma\.h|cuda_pipeline\w*\.h|cuda_awbarrier\.h|cuda/(barrier|pipeline)"
_BLOCKING = {
    rf"'({_NVIDIA_HEADERS})' file not found": "Leave the header out where USE_ROCM is defined.",
    r"invalid (output|input) constraint|invalid instruction|could not allocate .* register": f"It is PTX. {_GUARD}",
    r"static assertion failed.*mask must be a 64-bit": "Give the mask 64 bits on ROCm, as in 0xffffffffffffffffULL.",
    r"local memory \(\d+\) exceeds limit": "Use less __shared__ memory.",
}
_NVCC_FLAG = re.compile(r"--?(gencode|arch=sm_|maxrregcount|use_fast_math|expt-|Xptxas|Xcompiler|ptxas-options)")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"]', re.MULTILINE)
_ERROR = re.compile(r"^(?:(.*?):(\d+):\d+: )?(?:fatal )?error: (.*)", re.MULTILINE)
_CLANGS = ("clang++", "clang", *(f"clang++-{version}" for version in range(30, 15, -1)))
"""Debian and Ubuntu keep an old one under the plain name, and give the newer ones their numbers."""
_FOR_THE_DEVICE = ("-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc")
_SECONDS, _MOST_SOURCES = 120, 8

Judged = tuple[Effect, str, str]
"""The effect, the cause and the fix."""


def install(target: RocmTarget, router: Router, patches: contextlib.ExitStack) -> None:
    """Makes `cpp_extension.load` and `load_inline` judge their sources for the target."""
    with contextlib.suppress(ImportError):  # it needs setuptools
        from torch.utils import cpp_extension

        for name in ("load", "load_inline"):
            patches.enter_context(
                mock.patch.object(cpp_extension, name, _judging(getattr(cpp_extension, name), target, router))
            )


def _judging(original: Callable[..., Any], target: RocmTarget, router: Router) -> Callable[..., Any]:
    @wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        files = [Path(file) for file in _as_list(given.get("sources")) if str(file).endswith(".cu")]
        inline = "\n".join(_as_list(given.get("cuda_sources")))
        if not files and not inline:
            return original(*args, **kwargs)
        flags, subject = _as_list(given.get("extra_cuda_cflags")), f"The extension {given['name']}"
        folders = [Path(folder) for folder in _as_list(given.get("extra_include_paths"))]
        sources = [(file.name, decode_text(file.read_bytes()), [file.parent, *folders]) for file in files]
        for name, code, near in sources or [("cuda_sources.cu", inline, folders)]:
            effect, cause, fix = judge_source(name, code, near, flags, target)
            if effect == "raises":
                router.block(Rule(subject, (), effect, f"Error building extension: {cause}"), fix)
            else:
                note(Finding(effect, given["name"], subject, cause, fix))
        return _Unbuilt(given["name"])

    return load


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


class _Unbuilt(ModuleType):
    """Lets the program go on until it calls one of the extension's functions."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> NoReturn:
            raise ToolLimit(f"The extension's function {self.__name__}.{name} can't run on a CPU.")

        return call


def judge_setup_script(project: Path, target: RocmTarget) -> Iterator[Remark]:
    """Judges the CUDA sources that a project's setup.py names. The script itself is only read."""
    script = project / "setup.py"
    if not script.is_file() or "CUDAExtension(" not in (text := decode_text(script.read_bytes())):
        return
    files = [project / name for name in dict.fromkeys(re.findall(r"""["']([\w./-]+\.cu)["']""", text))]
    files = [file for file in files if file.is_file()]
    if not files or len(files) > _MOST_SOURCES or re.search(r"(?i)rocm|\bhip|_hip", text):
        cause = "was not built, since which sources it takes on ROCm is known only by running it"
        yield Remark("warning", "The CUDA extension", cause, "", script.name)
        return
    flags = re.findall(r"""["'](-[^"'\s]+)["']""", text)
    for file in files:
        effect, cause, fix = judge_source(file.name, decode_text(file.read_bytes()), [file.parent], flags, target)
        yield Remark(effect, "The CUDA extension", cause, fix, file.relative_to(project).as_posix())


def clang_for(target: RocmTarget) -> str | None:
    """Finds an installed clang that is new enough for the target's architecture."""
    for clang in filter(None, map(shutil.which, _CLANGS)):
        command = [clang, *_FOR_THE_DEVICE, f"--offload-arch={target.arch}", "-fsyntax-only", os.devnull]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS)
            return clang
    return None


def judge_source(name: str, code: str, folders: Sequence[Path], flags: Sequence[str], target: RocmTarget) -> Judged:
    """`folders` hold the headers of its own."""
    clang, triton = clang_for(target), find_spec("triton")
    headers = triton and triton.origin and Path(triton.origin).parent / "backends" / "amd" / "include"
    if not clang:
        return "unknown", f"was not built, since no clang here knows {target.arch}", "Install a recent clang."
    if not headers or not headers.is_dir():
        return "unknown", "was not built, since HIP's headers are missing", "Install triton, whose wheel has them."
    with tempfile.TemporaryDirectory(prefix="amdgpu-") as temporary:
        source = _hipified(name, code, folders, headers, Path(temporary).resolve())
        command = [
            *(clang, *_FOR_THE_DEVICE, f"--offload-arch={target.arch}", "-std=c++17", "-O1"),
            *("-include", "__clang_hip_runtime_wrapper.h", "-include", "hip/hip_runtime.h"),
            *("-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DHIP_ENABLE_WARP_SYNC_BUILTINS=1", "-ferror-limit=0", "-w"),
            *(flag for flag in flags if re.fullmatch(r"-[DU]\w+(=[\w.]*)?", flag)),
            *(f"-I{headers}", "-fno-gpu-rdc", "-Xclang", "-emit-obj", "-S", "-o", os.devnull, str(source)),
        ]
        try:
            built = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            return "unknown", f"was not built, since clang ended with {type(error).__name__}", ""
    errors = [(_place(file, line, name), text) for file, line, text in _ERROR.findall(built.stderr)]
    for place, text in errors:
        if fix := next((fix for sign, fix in _BLOCKING.items() if re.search(sign, text)), ""):
            return "raises", f"{place} does not compile for {target.arch}: {text[-160:].rstrip('.')}", fix
    if flag := next(filter(_NVCC_FLAG.match, flags), None):
        fix = "Pass it only where torch.version.hip is None."
        return "unknown", f"is built with {flag}, an option of nvcc's that hipcc may refuse", fix
    if built.returncode:
        place, text = errors[0] if errors else (name, "clang failed")
        return (
            "unknown",
            f"can't be built in full without ROCm's own headers ({place}: {text})",
            "",
        )
    return "warning", f"compiles for {target.arch} ({name}), but its kernels were not run", ""


def _place(file: str, line: str, source: str) -> str:
    """An error in one of HIP's headers goes by the source that used it."""
    return f"{Path(file).name}:{line}" if file and not Path(file).is_absolute() else source


def _hipified(name: str, code: str, folders: Sequence[Path], hip_headers: Path, temporary: Path) -> Path:
    """Writes the source as one HIP file, with its own headers inside. hipify writes beside what it reads."""
    from torch.utils.hipify.hipify_python import hipify

    (source := temporary / "source.cu").write_text(_with_own_headers(name, code, folders, set()), encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()):
        results = hipify(
            str(temporary),
            output_directory=str(temporary),
            extra_files=[str(source)],
            show_progress=False,
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
        )
    converted = Path(results[str(source)].hipified_path or source)

    def if_available(include: re.Match[str]) -> str:
        header = include[1]
        is_standard = re.fullmatch(r"\w+|(std\w+|math|float|limits|assert|string)\.h", header)
        return (
            include[0]
            if is_standard or (hip_headers / header).exists() or re.fullmatch(_NVIDIA_HEADERS, header)
            else ""
        )

    converted.write_text(_INCLUDE.sub(if_available, converted.read_text(encoding="utf-8")), encoding="utf-8")
    return converted


def _with_own_headers(name: str, code: str, folders: Sequence[Path], seen: set[Path]) -> str:
    """`#line` keeps the user's own names and numbers in clang's messages."""

    def expand(include: re.Match[str]) -> str:
        header = next((folder / include[1] for folder in folders if (folder / include[1]).is_file()), None)
        if header is None or header.resolve() in seen:
            return "" if header else include[0]
        seen.add(header.resolve())
        inside = _with_own_headers(header.name, decode_text(header.read_bytes()), [header.parent, *folders], seen)
        following = code.count("\n", 0, include.start()) + 2
        return f'{inside}\n#line {following} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(expand, code)}'
