"""The supervisor, against processes that really die."""

import importlib

import psutil
import pytest

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.process.child import NO_FORK_VARIABLE
from pytest_amdgpu.process.deaths import describe_exit
from pytest_amdgpu.process.device import Device
from pytest_amdgpu.process.messages import Open

TASK = """
import os
from pytest_amdgpu.results.outcomes import Outcome
from pytest_amdgpu.process.steps import Step, Task

class RunOps(Task, frozen=True):
    ops: list[str]

    def plan(self, context):
        return plan(context, self.ops)

def plan(context, ops):
    import torch

    def run(op):
        if op == "rubbish":
            for descriptor in range(3, 6):
                try: os.write(descriptor, b"\\xff{rubbish\\n")
                except OSError: pass
        else:
            getattr(torch, op)(torch.ones(3).to(context.backend.device)).cpu()
        return Outcome(status="pass")
    for op in ops:
        yield Step(lambda op=op: run(op), "family", op, prepare=os.abort if op == "host" else lambda op=op: op)
"""


@pytest.fixture
def detect(tmp_path, monkeypatch):
    (tmp_path / "task.py").write_text(TASK)
    monkeypatch.syspath_prepend(tmp_path)
    devices = []

    def detect(faults, timeout=30, backend="sim"):
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        devices.append(Device.detect(Open(backend, None, False), timeout, []))
        return devices[-1]

    others = psutil.Process().children(recursive=True)  # such as multiprocessing's tracker, from an earlier test
    yield detect
    for device in devices:
        device.close()
    assert not [x for x in psutil.Process().children(recursive=True) if x not in others and x.status() != "zombie"]


def run(device, *ops, confirm=True):
    return device.supervisor.run(importlib.import_module("task").RunOps(ops), confirm)


def statuses(result):
    return [(outcome.kind, outcome.status) for outcome in result.outcomes if outcome.status]


@pytest.mark.end_to_end
@pytest.mark.parametrize("fork", [True, False])
def test_a_death_costs_its_own_step_and_is_named(detect, monkeypatch, fork):
    monkeypatch.setenv(NO_FORK_VARIABLE, "" if fork else "1")
    result = run(detect("abort@sin; segfault@cos"), "exp", "sin", "cos", "tanh")
    assert statuses(result) == [("exp", "pass"), ("sin", "crash"), ("cos", "crash"), ("tanh", "pass")]
    assert "SIGABRT" in result.outcomes[1].detail
    assert "planted abort in aten::sin" in result.outcomes[1].detail
    assert "SIGSEGV" in result.outcomes[2].detail
    assert not result.flaky


@pytest.mark.end_to_end
def test_a_hang_that_holds_the_gil_is_a_timeout_but_compilation_is_not(detect):
    device = detect("hang@sin; compile=2@cos", timeout=1)
    assert statuses(run(device, "sin")) == [("sin", "timeout")]
    slow = run(device, "cos", "exp")
    assert statuses(slow) == [("cos", "pass"), ("exp", "pass")]
    assert "Slow, not hung" in slow.outcomes[-1].notes[0]


def test_a_lost_device_is_charged_to_the_step_that_lost_it(detect):
    device = detect("lose_device@sin; lose_device=afterwards@cos")
    assert statuses(run(device, "exp", "sin", "tanh")) == [("exp", "pass"), ("sin", "error"), ("tanh", "pass")]
    assert statuses(run(device, "exp", "cos", "tanh")) == [("exp", "pass"), ("cos", "error"), ("tanh", "pass")]
    assert statuses(run(device, "cos")) == [("cos", "error")]
    assert statuses(run(device, "exp")) == [("exp", "pass")]


def test_a_crash_that_does_not_recur_is_flaky(detect, tmp_path):
    result = run(detect(f"abort@sin if once={tmp_path / 'struck'}"), "sin")
    assert statuses(result) == [("sin", "pass")]
    assert result.flaky
    assert "SIGABRT" in result.outcomes[-1].notes[0]


def test_floods_rubbish_and_deaths_on_the_host(detect):
    device = detect("flood=80@sin")
    assert statuses(run(device, "sin", "host", "exp")) == [("sin", "pass"), ("exp", "pass")]
    result = run(device, "exp", "rubbish", "tanh")
    assert statuses(result) == [("exp", "pass"), ("rubbish", "crash"), ("tanh", "pass")]
    assert "no message" in result.outcomes[1].detail


def test_when_fresh_workers_keep_failing_the_rest_is_not_run(detect, tmp_path):
    (tmp_path / "doomed.py").write_text(
        "import os, pathlib\n"
        "from pytest_amdgpu.backends.sim import open_device\n"
        "if pathlib.Path(__file__).with_name('broken').exists(): os.abort()\n"
        "open_device()\n"
    )
    device = detect("abort@sin", backend="doomed:sim")
    (tmp_path / "broken").touch()
    first = run(device, "sin").outcomes[-1]
    assert first.status == "not_run"
    assert "SIGABRT" in first.detail
    assert [outcome.status for outcome in run(device, "exp").outcomes] == ["not_run"]


def test_a_half_broken_device_is_usable(detect):
    device = detect("abort@mm; zeros@add; raise@sum")
    assert device.detection.health == {
        "copy": "pass",
        "elementwise": "mismatch",
        "reduction": "error",
        "matmul": "crash",
    }


@pytest.mark.parametrize(
    ("faults", "message"),
    [("zeros@copy", "a copy to it and back failed"), ("abort@mm; raise@add,sum", "every computation failed")],
)
def test_a_useless_device_is_refused(detect, faults, message):
    with pytest.raises(SetupError, match=message):
        detect(faults)


@pytest.mark.parametrize(
    ("code", "windows", "text"),
    [
        (-11, False, "SIGSEGV"),
        (3, False, "exit code 3"),
        (3, True, "exit code 3 (abort)"),
        (0xC0000005, True, "0xC0000005 (STATUS_ACCESS_VIOLATION)"),
        (-1073741819, True, "0xC0000005 (STATUS_ACCESS_VIOLATION)"),
    ],
)
def test_exit_codes_are_named(code, windows, text):
    assert describe_exit(code, windows) == text


def test_a_worker_that_cannot_be_killed_is_named_and_left_behind(detect, monkeypatch):
    device = detect("hang@sin", timeout=0.5)
    with monkeypatch.context() as stuck:
        stuck.setattr("pytest_amdgpu.process.worker.KILL_SECONDS", 0.2)
        stuck.setattr("pytest_amdgpu.process.launching.KILL_SECONDS", 0.2)
        stuck.setattr("pytest_amdgpu.process.lifetime.kill_tree", lambda pid: None)
        stuck.setattr("pytest_amdgpu.process.lifetime.Leash.release", lambda leash: None)
        ours = psutil.Process().children(recursive=True)
        [outcome] = run(device, "sin", confirm=False).outcomes
    for process in ours:
        process.kill()
    psutil.wait_procs(ours, timeout=10)
    assert (outcome.status, "can't be killed" in outcome.detail) == ("timeout", True)
    assert statuses(run(device, "cos")) == [("cos", "pass")]
