"""Gathers the facts. This process reads files; whatever loads a driver runs in a child."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import TypeVar

import msgspec

from pytest_amdgpu.doctor import hip_runtime, listings, sysfs
from pytest_amdgpu.doctor.facts import EXTENSIONS, IMPORT_TORCH, Facts, Gpu, HipAnswer, Probe, Step, System
from pytest_amdgpu.doctor.hip_model import CUDA, HIP, ROCR
from pytest_amdgpu.doctor.overrides import endangers_the_gpu
from pytest_amdgpu.doctor.packages import installed_packages
from pytest_amdgpu.doctor.privacy import anonymous_facts
from pytest_amdgpu.doctor.probing import run_child
from pytest_amdgpu.doctor.system import describe_system, relevant_variables

_T = TypeVar("_T")
_Progress = Callable[[str], None]


def collect(seconds: float, progress: _Progress = lambda doing: None, root: Path = Path("/")) -> Facts:
    """Examines this machine: its system, GPUs and packages, and a probe of each backend.

    `seconds` is the limit for each step of a child.
    """
    opencl = _meanwhile(lambda: run_child("opencl-devices", seconds).probe)
    found = _meanwhile(lambda: machine(seconds, root))
    packages = installed_packages()
    facts = msgspec.structs.replace(found.result(), packages=packages)
    if facts.amd_gpus:
        facts = msgspec.structs.replace(facts, hip=_ask_hip(seconds))
    if "torch" in packages:
        facts = _with_probes(facts, seconds, progress)
    return anonymous_facts(msgspec.structs.replace(facts, opencl=opencl.result()))


def machine(seconds: float, root: Path = Path("/")) -> Facts:
    """The system, its GPUs and its variables. No compute runtime is loaded."""
    system = describe_system(root, os.environ)
    return Facts(system, _gpus(system, root, seconds), relevant_variables(os.environ))


def _ask_hip(seconds: float) -> list[HipAnswer]:
    """A second library is asked only if the first lists nothing."""
    answers = []
    for whose, library in hip_runtime.libraries(os.environ).items():
        result = run_child(f"hip:{library}", seconds)
        answers.append(HipAnswer(whose, result.hip_gpus, result.probe.failure))
        if result.hip_gpus:
            break
    return answers


def _gpus(system: System, root: Path, seconds: float) -> list[Gpu]:
    nvidia = _meanwhile(lambda: listings.nvidia_gpus(seconds))
    if system.os == "Windows" or system.os.startswith("WSL"):
        controllers = _meanwhile(lambda: listings.windows_gpus(seconds))
        adapters = run_child("dxcore-adapters", seconds).adapters
        gpus = listings.merge_adapters(controllers.result(), adapters)
    else:
        gpus = sysfs.linux_gpus(root, (os.environ.get(name, "") for name in (ROCR, HIP, CUDA)))
    # Only nvidia-smi gives the driver's version as CUDA counts it.
    return [gpu for gpu in gpus if not (gpu.vendor == "NVIDIA" and nvidia.result())] + nvidia.result()


def _with_probes(facts: Facts, seconds: float, progress: _Progress) -> Facts:
    """One child at a time, so that a driver's fault in one can't be charged to another."""
    probes: dict[str, Probe] = {}
    build = None
    for task in (*(name for name, package in EXTENSIONS.items() if package in facts.packages), "built-in"):
        has_nvidia = any(gpu.vendor == "NVIDIA" for gpu in facts.gpus)
        if task == "built-in" and build and not (build.hip or (build.cuda and has_nvidia)):
            break  # Linux's default torch is a CUDA build, which says nothing about what the user wants
        progress("torch" if task == "built-in" else task)
        result = run_child(task, seconds, spare_rocm=endangers_the_gpu(facts))
        if not (build := result.build):
            return _with_import_failure(facts, result.probe.failure, seconds)
        if task != "built-in" or build.hip or build.cuda:
            probes[build.kind.lower() if task == "built-in" else task] = result.probe
    return msgspec.structs.replace(facts, torch=build, probes=probes)


def _with_import_failure(facts: Facts, failure: Step | None, seconds: float) -> Facts:
    build = None
    if any(package.autoloads for package in facts.packages.values()):
        build = run_child("build", seconds, variables={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}).build
    failure = failure or Step(IMPORT_TORCH, "error")
    return msgspec.structs.replace(facts, torch=build, torch_failure=failure, imports_without_autoload=bool(build))


def _meanwhile(work: Callable[[], _T]) -> Future[_T]:
    """An executor would keep Ctrl-C waiting for a driver that hangs."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
