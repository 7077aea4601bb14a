"""The child process: imports torch, opens the device when asked, and serves jobs."""

import contextlib
import faulthandler
import gc
import importlib
import os
import sys
import warnings
from typing import NoReturn

import msgspec
from packaging.version import Version

from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.backends.selection import choose_device, identical_devices
from pytest_amdgpu.base import heap, torch_private
from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.base.text import encodable
from pytest_amdgpu.process import lifetime, stderr
from pytest_amdgpu.process import messages as m
from pytest_amdgpu.process.protocol import Channel, Died

NO_FORK_VARIABLE = "PYTEST_AMDGPU_NO_FORK"


def main() -> NoReturn:
    """Serves the parent's requests until it is told to stop. This is a worker's entry point."""
    parent, preload = int(sys.argv[1]), [name for name in sys.argv[2].split(",") if name]
    del sys.argv[1:]
    channel = Channel[m.Request](m.Request)
    lifetime.become_disposable(parent)
    faulthandler.enable(all_threads=False)
    warnings.simplefilter("ignore")
    try:
        threads = _import_torch(preload)
    except Exception as error:
        channel.send(m.Refused(_reason(error, "torch does not load", "Reinstall the torch build for your backend.")))
        os._exit(0)
    if _can_fork():
        _be_template(channel)
        _serve(channel, threads, forked=True)
    _serve(channel, threads, forked=False)


def _import_torch(preload: list[str]) -> int:
    """Returns torch's usual number of threads, and leaves it at one: OpenMP's pool does not survive a fork."""
    gc.disable()
    import torch

    if Version(torch.__version__).release < (2, 4):
        raise SetupError(f"torch {torch.__version__} is too old. Install torch 2.4 or newer.")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for module in ("pytest_amdgpu.process.jobs", *preload):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return threads


def _can_fork() -> bool:
    import torch

    if sys.platform != "linux" or os.environ.get(NO_FORK_VARIABLE):
        return False
    # No GPU runtime survives a fork. Those built into torch, or loaded with it, may have started already.
    extension_loaded = torch_private.extension_backend_name() != "privateuseone"
    return not (torch.version.hip or extension_loaded or torch.cuda.is_available() or torch.xpu.is_available())


def _be_template(channel: Channel[m.Request]) -> None:
    """Forks a worker whenever one is wanted, which saves importing torch again. Returns only in the workers."""
    template = os.getpid()
    while worker := os.fork():
        _, status = os.waitpid(worker, 0)
        channel.write(b"\n")
        channel.send(Died(os.waitstatus_to_exitcode(status)))
        while True:
            with contextlib.suppress(msgspec.DecodeError):  # what the dead worker left unread
                if isinstance(channel.receive(), m.Fork):
                    break
    lifetime.become_disposable(template)


def _serve(channel: Channel[m.Request], threads: int, forked: bool) -> NoReturn:
    import torch

    from pytest_amdgpu.process.jobs import run_job

    stderr.claim()
    channel.send(m.Started(os.getpid(), forked))
    request = channel.receive()
    assert isinstance(request, m.Open)
    try:
        backend, opened = _open(request)
    except Exception as error:
        fix = "Check that the driver, torch and the backend's package suit one another."
        channel.send(m.Refused(_reason(error, "the backend does not start", fix)))
        os._exit(0)
    channel.send(opened)
    keeps_memory = False
    while isinstance(job := channel.receive(), m.Job):
        if job.reuses_memory != keeps_memory:
            heap.keep_large_blocks(keeps_memory := job.reuses_memory)
        torch.set_num_threads(threads)
        run_job(backend, job, channel.send)
    os._exit(0)


def _open(request: m.Open) -> tuple[Backend, m.Opened]:
    import torch

    backend = registry.create(request.backend, request.profile)
    devices = backend.describe()
    info = choose_device(devices, request.index, backend.amd_only and not request.any_vendor)
    peers = identical_devices(devices, info) if request.index is None else [info]
    info = peers[request.slot % len(peers)]
    backend.device = backend.open(info.index)
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device)
    request.apply_workarounds(info, str(backend.device))
    return backend, m.Opened(str(backend.device), info, str(torch.__version__), backend.deliberate_abort, peers)


def _reason(error: Exception, what: str, fix: str) -> str:
    reason = str(error) if isinstance(error, SetupError) else f"{what} ({type(error).__name__}: {error}). {fix}"
    return encodable(reason)
