"""Makes a plain `cuda` mean the selected GPU, and not the first. Triton, too, launches on the current device."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def as_current_device(device: torch.device) -> Iterator[None]:
    """Makes this the current CUDA device within the block.

    That holds for this thread and for those that start meanwhile, since each new thread begins on device 0.
    """
    if device.type != "cuda" or not device.index:
        yield
        return
    start, process = threading.Thread.start, os.getpid()

    def start_on_device(thread: threading.Thread) -> None:
        run = thread.run

        def run_on_device() -> None:
            vars(thread).pop("run", None)  # a reference cycle
            torch.cuda.set_device(device)
            run()

        if os.getpid() == process:  # a forked child, such as a DataLoader's worker, may not use the GPU
            vars(thread)["run"] = run_on_device
        start(thread)

    with torch.cuda.device(device), mock.patch.object(threading.Thread, "start", start_on_device):
        yield
