"""Keeps workers from outliving pytest, even when it is killed and they hang."""

import contextlib
import ctypes
import os
import signal
import sys
import time

import psutil

_CLEANERS = ("multiprocessing.resource_tracker", "loky.backend.resource_tracker", "torch_shm_manager")
_CLEANING_SECONDS, _DYING_SECONDS = 3, 10


def is_death(returncode: int, windows: bool = sys.platform == "win32") -> bool:
    """Whether the process was killed or crashed, and did not choose this status."""
    return returncode == 3 or 0x80000000 <= returncode & 0xFFFFFFFF < 0xFFFF0000 if windows else returncode < 0


def is_running(pid: int) -> bool:
    """Whether a process exists and is not a zombie."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(pid: int) -> None:
    """Kills a process and all of its descendants."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def adopt_orphans() -> None:
    """Keeps a process among our descendants when its parent ends, on Linux. On Windows the leash holds it."""
    if sys.platform == "linux":
        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, 1)


def reap_orphans(but: int) -> None:
    """Collects this process's ended children on Linux, and stops at `but`, whose status is wanted elsewhere."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != but:
                os.waitpid(ended.si_pid, 0)


def descendants() -> list[psutil.Process]:
    """Lists the processes below this one that are still running."""
    return [process for process in psutil.Process().children(recursive=True) if is_running(process.pid)]


def end_descendants(leash: "Leash") -> None:
    """Those that free shared memory once all others have gone get the time to do it."""
    began = time.monotonic()
    while (left := descendants()) and (waited := time.monotonic() - began) < _DYING_SECONDS:
        for process in left:
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if waited > _CLEANING_SECONDS or not any(name in command for name in _CLEANERS):
                    process.kill()
        time.sleep(0.01)
    leash.release()


if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = ctypes.c_void_p

    class Leash:
        """Ends a worker, and all that it started, on release or when this process ends."""

        def __init__(self, pid: int) -> None:
            kill_on_close, set_quota_and_terminate = 0x2000, 0x0101
            self._job = ctypes.c_void_p(_kernel32.CreateJobObjectW(None, None))
            self._limit(kill_on_close)
            process = ctypes.c_void_p(_kernel32.OpenProcess(set_quota_and_terminate, False, pid))
            _kernel32.AssignProcessToJobObject(self._job, process)
            _kernel32.CloseHandle(process)

        def release(self) -> None:
            """Returns when they have ended, and so have closed their files."""
            _kernel32.TerminateJobObject(self._job, 1)
            basic_accounting, counts, deadline = 1, (ctypes.c_uint32 * 12)(), time.monotonic() + _DYING_SECONDS
            while _kernel32.QueryInformationJobObject(self._job, basic_accounting, counts, 48, None):
                if not counts[10] or time.monotonic() > deadline:  # ActiveProcesses
                    break
                time.sleep(0.01)
            _kernel32.CloseHandle(self._job)
            self._job = ctypes.c_void_p()

        def let_go(self) -> None:
            self._limit(0)

        def _limit(self, flags: int) -> None:
            extended_limits = 9
            limits = bytes(16) + flags.to_bytes(4, "little") + bytes(124)  # only LimitFlags is set
            _kernel32.SetInformationJobObject(self._job, extended_limits, limits, len(limits))

    def become_disposable(parent: int) -> None:
        crash_quietly()

    def crash_quietly() -> None:
        """Lets this process crash without a dialog that waits for a click."""
        no_error_dialogs = 0x8003
        _kernel32.SetErrorMode(no_error_dialogs)
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL("ucrtbase")._set_abort_behavior(0, 3)

else:
    import resource

    class Leash:
        """Ends a worker's process group on release."""

        def __init__(self, pid: int) -> None:
            self._group = pid

        def release(self) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)

        def let_go(self) -> None:
            """A process group outlives us anyway."""

    def crash_quietly() -> None:
        """Lets this process crash without a core file."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def become_disposable(parent: int) -> None:
        """Lets this process crash quietly, and ends it when its parent ends."""
        crash_quietly()
        if sys.platform == "linux":
            set_parent_death_signal = 1
            ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if not psutil.pid_exists(parent):
            os._exit(0)
