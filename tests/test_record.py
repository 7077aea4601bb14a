"""`record`, and the recorder that it shares with the corpus's tool."""

import json
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from pytest_amdgpu import cli
from pytest_amdgpu.backends.cpu import Cpu
from pytest_amdgpu.checks.one_call import check_call
from pytest_amdgpu.checks.recorder import Recorder, RecordingMode
from pytest_amdgpu.numerics.recording import read_recording

TRAIN = """
import itertools, pathlib, torch

model = torch.nn.Linear(7, 3).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
pathlib.Path("notes.txt").write_text("replaced")
for step in itertools.count(1):
    optimizer.param_groups[0]["lr"] = 0.1 + 1 / (step + 1000.5)
    model(torch.full((5, 7), 2.0, device="cuda") * torch.tensor([31337.0] * 7)).sum().backward()
    optimizer.step()
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.memory = nn.LSTM(16, 8, batch_first=True)
        self.bag = nn.EmbeddingBag(5, 8)

    def forward(self, x):
        tokens = self.block(self.stem(x).flatten(2).transpose(1, 2))
        return self.memory(tokens)[0][:, -1] + self.bag(torch.ones(len(x), 2, dtype=torch.int64))


@contextmanager
def recording(**options):
    calls = []
    recorder = Recorder(calls.append, **options)
    with recorder.watching_whole_ops(), RecordingMode(recorder):
        yield calls


def train_step(model, x):
    torch.manual_seed(0)
    model.zero_grad()
    model(x).sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.fixture
def record(pytester):
    def run(source, *options):
        pytester.makepyfile(train=source)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "record", *options, "train.py")

    return run


def test_a_training_step_is_unchanged_and_each_of_its_calls_can_be_judged():
    model, x = Net(), torch.randn(2, 3, 8, 8)
    expected = train_step(model, x)
    with recording() as calls:
        actual = train_step(model, x)
    torch.testing.assert_close(actual, expected)
    assert len(calls) == len(set(calls))
    with_backward = {call.path[1] for call in calls if call.backward}
    assert with_backward >= {"batch_norm", "scaled_dot_product_attention", "lstm", "dropout", "embedding_bag"}
    names = {call.path[1] for call in calls}
    assert "convolution_backward" in names
    assert not names & {"_softmax", "_softmax_backward_data", "mkldnn_rnn_layer_backward", "native_batch_norm", "view"}
    backend = Cpu()
    backend.device = backend.open(0)
    outcomes = [check_call(call, backend) for call in calls]
    assert [(outcome.label, outcome.detail) for outcome in outcomes if outcome.status != "pass"] == []


def test_inference_mode_and_autocast_give_the_calls_that_reach_the_device():
    x, weight = torch.randn(2, 2, 4, 8), torch.randn(8, 8)
    with recording() as calls, torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        F.scaled_dot_product_attention(F.linear(x, weight), x, x)
    assert {call.path[1] for call in calls} == {"_to_copy", "mm", "scaled_dot_product_attention"}
    assert {spec.dtype for spec in calls[-1].specs} == {"bfloat16"}
    assert calls[-1].settings == ("inference_mode",)


def test_fake_values_give_the_same_calls_as_real_ones():
    model, x = Net().to(memory_format=torch.channels_last), torch.randn(40, 3, 24, 24)
    with recording() as real:
        train_step(model, x)
    with recording(fakes_values=True) as fake:
        train_step(model, x)
    assert fake == real


def test_fake_values_compute_only_what_is_small_or_an_integer():
    with recording(fakes_values=True):
        product = torch.randn(8192, 8192) @ torch.randn(8192, 8192)
        assert product[5, 5].item() == 0
        assert torch.ones(3).sum().item() == 3
        assert torch.arange(100_000)[-1].item() == 99_999


@pytest.mark.parametrize("without_data", [FakeTensorMode, lambda: torch.device("meta")])
def test_a_programs_own_tensors_without_data_are_recorded_at_full_size(without_data):
    with recording() as calls, without_data():
        nn.Linear(50_000, 60_000, bias=False)(torch.empty(70_000, 50_000)).sum().backward()
    products = [[spec.shape for spec in call.specs] for call in calls if call.name == "aten::mm"]
    assert products == [[(70_000, 50_000), (50_000, 60_000)], [(60_000, 70_000), (70_000, 50_000)]]
    assert not any(spec.on_host for call in calls for spec in call.specs)


def test_beside_a_gpu_the_hosts_work_is_left_out():
    with recording(cpu_is_device=False) as calls:
        torch.ones(3).sin()
    assert calls == []


def test_a_recording_has_no_data_and_shows_a_fault_on_another_device(record, pytester, run_pytest, read_matrix):
    notes = pytester.makefile(".txt", notes="mine")
    result = record(TRAIN, "--steps=40", "--amd-backend=cpu")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Recorded * distinct calls of * ops on CPU*amd-calls.json."])
    assert notes.read_text() == "mine"
    text = (pytester.path / "amd-calls.json").read_text()
    assert "31337" not in text
    assert len(json.loads(text)["calls"]) < 20  # the learning rate changed at every step

    result = run_pytest("--amd-backend=sim", "--amd-calls=amd-calls.json", faults="scale=1.1@mm")
    assert result.ret == 1
    cells = read_matrix()["cells"]
    assert [cell["id"] for cell in cells if cell["status"] != "pass"] == ["calls/amd-calls:mm/float32/forward"]
    result.stdout.fnmatch_lines(["To repeat it: *--amd-calls=amd-calls.json*"])


def test_what_a_fake_run_writes_is_undone_and_a_failed_run_replaces_no_recording(record, pytester):
    weights = pytester.makefile(".pt", weights="trained")
    earlier = pytester.makefile(".json", **{"amd-calls": '{"format_version": 1, "kind": "recording", "calls": []}'})
    source = "import torch; open('weights.pt', 'w').write('zeros'); torch.ones(9000, 9000).sin(); raise KeyError"
    result = record(source, "--fake")
    assert result.ret == 1
    assert weights.read_text() == "trained"
    assert read_recording(earlier).calls == []
    assert read_recording(pytester.path / "amd-calls-partial.json").calls[-1].call.name == "aten::sin"


def test_a_program_that_computes_nothing_is_no_success(record, pytester):
    result = record("print('hello')", "--amd-backend=cpu")
    assert result.ret == 5
    assert not (pytester.path / "amd-calls.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "train.py"], "exists and is not a recording"),
        (["-o", "missing/calls.json"], "is not a writable folder"),
        (["--fake", "--amd-backend=cuda"], "--fake runs on the CPU"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(pytester, capsys, options, message):
    pytester.makepyfile(train="open('ran', 'w')")
    assert cli.main(["record", *options, "train.py"]) == 4
    assert message in capsys.readouterr().err
    assert not (pytester.path / "ran").exists()
