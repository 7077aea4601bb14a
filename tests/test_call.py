"""A call is saved, printed, made again and written as a script."""

import math
import subprocess
import sys

import msgspec
import pytest
import torch

from pytest_amdgpu.backends.sim import FAULTS_VARIABLE, Simulated, open_device
from pytest_amdgpu.numerics.call import Call, NotRepeatable, in_force
from pytest_amdgpu.numerics.scripts import script_for

aten = torch.ops.aten


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def call(op, *args, **kwargs):
    return Call.of(op, args, kwargs, cpu_is_device=True)


ADDMM = call(aten.addmm.default, ones(64).half(), ones(7, 32).half(), ones(64, 32).half().T, beta=2)
CALLS = [
    ADDMM,
    call(aten.add_.Tensor, ones(9, 5)[2:, 1::2], ones(2).expand(7, 2), alpha=0.5),
    call(aten.masked_fill.Scalar, ones(4, 4), ones(4, 4).bool(), -math.inf),
    call(aten.full.default, [2, 3], complex(1, math.inf), dtype=torch.complex64, device=torch.device("cpu")),
    call(aten.clone.default, ones(2, 3, 4, 5), memory_format=torch.channels_last),
    call(aten.index.Tensor, ones(3, 50), [None, ones(40).long()]),
    call(aten.embedding.default, ones(3, 50), ones(40).long()),
    call(aten.index_put_.default, ones(5, 2), [ones(3).long()], ones(3, 2)),
    call(aten.floor_divide.default, ones(5).long(), ones(5).long()),
    call(aten.binary_cross_entropy.default, ones(9), ones(9)),
    call(aten.native_batch_norm.default, ones(4, 3), None, None, ones(3), ones(3), True, 0.1, 1e-5),
    call(aten.bernoulli.default, ones(99), generator=torch.Generator()),
    call(aten.gelu.default, ones(0, 3), approximate="tanh"),
    call(aten._local_scalar_dense.default, ones()),
]


@pytest.fixture
def run(monkeypatch):
    """Runs a call's script here, on the simulated device with the given faults."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        pytest.skip("the simulated device needs torch 2.10")
    backend = Simulated()
    backend.device = open_device("")

    def run(call, faults="", **options):
        monkeypatch.setenv(FAULTS_VARIABLE, faults)
        exec(script_for(call, backend, **options), {})

    yield run
    open_device("")


def test_a_saved_call_prints_without_torch():
    code = (
        "import sys, msgspec; from pytest_amdgpu.numerics.call import Call; "
        "print(msgspec.json.decode(sys.stdin.read(), type=Call), 'torch' in sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], input=msgspec.json.encode(ADDMM)).decode().strip()
    assert shown == "aten::addmm(float16[64], float16[7, 32], float16[32, 64] strides (1, 32), beta=2) False"


@pytest.mark.parametrize("made", CALLS, ids=lambda made: made.name)
def test_a_call_is_saved_made_again_and_passes_on_a_sound_device(made, run):
    assert {msgspec.json.decode(msgspec.json.encode(made), type=Call)} == {made}
    args, kwargs = made.arguments("cpu")
    assert call(made.op, *args, **kwargs).args == made.args
    made.op(*args, **kwargs)
    run(made)


def test_numbers_of_different_types_make_different_calls():
    assert len({call(aten.full.default, [2], value) for value in (1, 1.0, True, math.nan, float("nan"))}) == 4


def test_settings_are_recorded_and_put_back(run):
    with in_force(("inference_mode", "cudnn_benchmark")):
        made = call(aten.neg.default, ones(2))
    assert str(made) == "aten::neg(float32[2]) with inference_mode, cudnn_benchmark"
    assert not call(aten.neg.default, ones(2)).settings
    run(made)


@pytest.mark.parametrize("saved", ['{"name": "os.system(1)"}', '{"name": "a::b", "kwargs": [["x=exit()", 1]]}'])
def test_a_saved_call_can_hold_no_code(saved):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(saved, type=Call)


@pytest.mark.parametrize("made", [Call("absent::op"), call(aten.neg.default, ones(2).to_sparse())], ids=str)
def test_what_cannot_be_repeated_says_so(made):
    with pytest.raises(NotRepeatable):
        made.arguments("cpu")


def test_a_script_fails_while_the_values_are_wrong(run):
    with pytest.raises(AssertionError, match=r"output 0 is [23]\.\d+% off"):
        run(ADDMM, "scale=1.03@addmm")
    run(ADDMM, "scale=1.03@addmm", compares=False)


def test_a_script_uses_the_given_values_and_sends_no_invalid_index(run):
    values = [ones(4, 3).T, torch.tensor([1, 3])]
    with pytest.raises(SystemExit, match="Not run on the device"):
        run(call(aten.embedding.default, *values), values=values)


def test_made_up_counts_that_a_gpu_would_assert_on_are_never_sent(run):
    made = call(aten.repeat_interleave.Tensor, ones(3).long(), output_size=3)
    with pytest.raises(NotRepeatable):
        made.arguments("cpu")
    with pytest.raises(SystemExit, match="Not run on the device"):
        run(made)
    run(made, values=[ones(3).long()])


def test_a_call_that_the_cpu_lacks_is_still_made_on_the_device(run, capsys):
    with pytest.raises(RuntimeError):
        run(call(aten._softmax.default, ones(3).half(), 0, True), "raise@_softmax")
    assert "Nothing is compared" in capsys.readouterr().out
