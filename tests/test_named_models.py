"""`pytest-amdgpu model`, on models that need no download. tests/pretrained has the others."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.suites.workloads.named import defining, hub
from pytest_amdgpu.suites.workloads.named.example import Example
from pytest_amdgpu.suites.workloads.named.names import NamedModel
from pytest_amdgpu.suites.workloads.named.repository import Weights, find_weights
from pytest_amdgpu.suites.workloads.runner import Runner

pytestmark = pytest.mark.end_to_end

MODELS = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Dropout(), nn.Flatten(), nn.Linear(3600, 2))

class Loud(nn.Linear):
    def forward(self, x, gain):
        return {"scores": super().forward(x * gain)}

def loud():
    return Loud(4, 4), {"x": torch.full((2, 4), 300.0), "gain": torch.full((4,), 300.0)}

class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.side = nn.Linear(8, 4), nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Softplus())
    def forward(self, x):
        return self.plain(x), {"side": self.side(x)}

def heads():
    return Heads(), torch.randn(2, 8)

class Rigid(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(2, 4).float()).detach()

def rigid():
    return Rigid(4, 4), torch.randn(2, 4)

def odd():
    return nn.Bilinear(2, 3, 4)
"""


@pytest.fixture
def model(pytester, monkeypatch):
    def run(*args, faults=""):
        pytester.makepyfile(mine=MODELS)
        monkeypatch.setenv("PYTEST_AMDGPU_SIM_FAULTS", faults)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        return pytester.run(sys.executable, "-m", "pytest_amdgpu", "model", "--amd-backend=sim", *args)

    return run


def test_it_ends_with_a_line_for_each_model(model, read_matrix):
    result = model("mine:build", "--amd-depth=quick", "mine:loud", faults="fall_back@gelu_backward")
    assert result.ret == 1
    first, second = sorted(result.outlines[-2:])
    assert first.startswith("mine:build: runs in float32, float16 and bfloat16; trains; training falls back on 1 op;")
    assert second.startswith("mine:loud: runs in float32 and bfloat16; overflows in float16; trains")
    assert {cell["suite"] for cell in read_matrix()["cells"]} == {"fallback", "fp16", "memory", "throughput"}


def causes(result):
    return [line.partition(". ")[2] for line in result.outlines if line[:3].strip().isdigit()]


def test_a_wrong_op_is_named_though_only_a_later_output_has_it(model):
    result = model("mine.py:heads", "--amd-suite=fp16", "--amd-dtypes=fp32", faults="scale=1.01@gelu_backward")
    assert (result.ret, result.outlines[-1]) == (1, "mine.py:heads: runs in float32; training gets gelu_backward wrong")
    assert causes(result) == ["Training in float32: aten::gelu_backward, in module side.1, gives wrong values."]


def test_a_model_that_cannot_run_fails_with_each_blocker_once_unless_the_baseline_has_it(model):
    args, faults = ("mine:heads", "--amd-depth=quick"), "unsupported@gelu; unsupported@softplus"
    result = model(*args, faults=faults)
    assert result.ret == 1
    assert [cause.partition(": ")[2] for cause in causes(result)] == [
        "aten::gelu, in module side.1, is not supported.",
        "aten::softplus, in module side.2, is not supported.",
    ]
    args = (*args, "--amd-suite=fp16", "--amd-baseline=known.json")
    assert [model(*args, *more, faults=faults).ret for more in (["--amd-update-baseline"], [])] == [0, 0]


@pytest.mark.parametrize(("dtypes", "status"), [("fp32,bf16", 0), ("bf16", 1)])
def test_a_missing_half_dtype_fails_only_where_float32_is_not_tried(model, dtypes, status):
    result = model(
        "mine:heads", "--amd-suite=fp16", f"--amd-dtypes={dtypes}", faults="unsupported@gelu if dtype=bfloat16"
    )
    assert (result.ret, "is not supported in bfloat16" in result.outlines[-1]) == (status, True)


@pytest.mark.parametrize("size", [1, 7])
def test_other_batch_sizes_are_tried(model, size):
    result = model("mine:heads", "--amd-suite=fp16", "--amd-dtypes=fp32", faults=f"zeros@gelu if size={size}")
    assert result.ret == 1
    [cause] = causes(result)
    assert cause.startswith(f"Inference and training in float32, only with a batch of {size}: aten::gelu")


def test_what_the_cpu_cannot_do_either_is_no_fault_and_is_not_passed_off_as_checked(model):
    result = model("mine:rigid", "mine:heads", "--amd-depth=quick")
    assert (result.ret, causes(result)) == (0, [])
    heads, rigid = sorted(result.outlines[-2:])
    assert heads.startswith("mine:heads: runs in float32, float16 and bfloat16; trains;")
    assert rigid.startswith("mine:rigid: runs in float32; training was not checked;")
    for words in ("no output has a gradient", "A batch of 7 was not checked", "not run in float16 on the CPU either"):
        assert words in result.stdout.str()


def test_training_whose_values_were_not_compared_is_not_said_to_work(model):
    result = model("mine:heads", "--amd-suite=fallback", faults="scale=1.01@gelu_backward")
    assert result.outlines[-1] == "mine:heads: runs in float32; training runs, but its gradients were not checked"


@dataclass
class Outputs:
    first: torch.Tensor
    rest: object


class Branches(nn.ModuleList):
    def forward(self, x):
        a, b, c = (layer(x) for layer in self)
        return a.argmax(1), Outputs(a, {"b": [b], "c": torch.complex(c, c), "count": 3})


def test_every_output_is_compared_and_trained():
    branches = Branches(nn.Linear(2, 2) for _ in range(3))
    workload = defining._workload(Example(branches, [torch.ones(2, 2)]), is_trained=True)
    runner = Runner(workload, torch.device("cpu"))
    runner.backward(runner.forward(workload.batch()))
    assert all(weight.grad.any() for weight in runner.model.parameters())
    assert len(runner.outputs(workload.batch())) == 4


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "tiny/config.json",
        "tiny/best.safetensors",
        "old/config.json",
        "old/model.bin",
        "resnet18/log",
        "a.py",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("gpt2", "auto:gpt2"),
        ("resnet18", "auto:resnet18"),
        ("timm/resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"),
        ("timm:hf_hub:timm/resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"),
        ("https://huggingface.co/openai/whisper-tiny/tree/main", "hf:openai/whisper-tiny"),
        ("tiny", "hf:tiny"),
        ("tiny/config.json", "hf:tiny"),
        ("tiny/best.safetensors", "hf:tiny/best.safetensors"),
        ("a.py:build", "a.py:build"),
    ],
)
def test_a_name_needs_no_prefix(files, text, label):
    assert NamedModel.parse(text, None, False).label == label


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("./tinny", "Did you mean 'tiny'"),
        ("tiny/bst.safetensors", "best.safetensors'"),
        ("old/model.bin", "is a pickle"),
        ("a.py", "as in a.py:build"),
        (":build", "names no model"),
    ],
)
def test_a_bad_name_gets_its_fix(files, text, message):
    with pytest.raises(SetupError, match=message):
        NamedModel.parse(text, None, False)


def test_pickled_weights_are_loaded_only_if_they_are_trusted(files):
    with pytest.raises(SetupError, match="--trust-remote-code"):
        find_weights(NamedModel("hf", "old"), "model")
    assert find_weights(NamedModel("hf", "old", trusts_remote_code=True), "model") == Weights()
    assert find_weights(NamedModel("hf", "tiny"), "model").file == Path("tiny/best.safetensors")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["torchvision:resnet19"], "Did you mean 'resnet18'"),
        (["mine:odd"], "can't be derived"),
        (["mine:build", "--layers=2"], "only an hf: model"),
    ],
)
def test_bad_input_gets_its_cause(model, args, message):
    result = model(*args)
    assert (result.ret, message in result.stderr.str(), "Traceback" in result.stderr.str()) == (4, True, False)


def test_a_bare_name_is_torchvisions_first(monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "torchvision")  # so the hub is not asked
    assert hub.from_bare_name(NamedModel("", "resnet18")).notes == ["It is torchvision:resnet18."]
    with pytest.raises(SetupError, match=r"Did you mean 'resnet18'.*pip install timm transformers"):
        hub.from_bare_name(NamedModel("", "resnet19"))
