"""The calls suite and its corpus."""

import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch.utils.flop_counter import FlopCounterMode

from pytest_amdgpu.base.errors import SetupError
from pytest_amdgpu.numerics.call import Call, Items, Opaque, Scalar, TensorSpec
from pytest_amdgpu.numerics.recording import RecordedCall, Recording, read_recording, write_recording
from pytest_amdgpu.suites.calls import corpus
from pytest_amdgpu.suites.calls.cells import Key, cells_of, chosen
from pytest_amdgpu.suites.calls.cost import cost_of
from pytest_amdgpu.suites.kernels.call_limits import why_unsafe
from pytest_amdgpu.suites.kernels.floor import Speed
from pytest_amdgpu.suites.kernels.layers import layers
from pytest_amdgpu.suites.kernels.setting import Setting
from tools.record_corpus.kernel_layers import named_layers
from tools.record_corpus.selection import select, users_of

SAMPLE = Path(__file__).with_name("samples") / "recording-v1.json"


def tensor(*shape, dtype="float32"):
    return TensorSpec(dtype, shape, torch.empty(shape, device="meta").stride())


def mm(rows, inner=64):
    return Call("aten::mm", (tensor(rows, inner), tensor(inner, 64)))


def test_the_corpus_is_small_and_from_many_architectures():
    assert corpus.PATH.stat().st_size < 1_000_000
    models = {model for entry in corpus.corpus() for model in entry.models if "/" in model}
    assert len(models) >= 200
    assert {model.partition("/")[0] for model in models} == {"transformers", "timm", "torchvision", "diffusers"}
    assert {"transformers/whisper", "torchvision/r3d_18"} <= models


def test_near_duplicates_are_dropped_and_the_most_used_calls_come_first():
    recorded = {"a": [mm(1), mm(512)], "b": [mm(520)], "c": [mm(520), mm(513)]}
    kept = [(entry.call, entry.models) for entry in select(users_of(recorded))]
    assert kept == [(mm(520), ("b", "c")), (mm(1), ("a",)), (mm(513), ("c",))]


def test_the_kernels_suite_gets_its_named_layers_and_more_from_the_corpus():
    named = {f"{layer.shape.op}.{name}": layer for name, layer in named_layers().items()}
    assert {name: replace(layers()[name], models=()) for name in named} == named
    assert "linear.qwen3_4b.up_prefill" in named
    assert any(len(layer.models) > 5 for name, layer in layers().items() if name not in named)


def test_a_deeper_run_replays_more():
    calls = cells_of(None)[Key("convolution", "float16", "forward")]
    assert 0 < len(chosen(calls, "quick")) < len(chosen(calls, "standard")) < len(chosen(calls, "full"))


def test_the_estimated_arithmetic_is_near_torchs_own_count():
    products = ("convolution", "convolution_backward", "mm", "addmm", "bmm")
    for call in [entry.call for entry in corpus.corpus() if entry.call.path[1] in products][::40]:
        tensors = [torch.empty_strided(spec.shape, spec.strides, device="meta") for spec in call.specs]
        args, kwargs = call.filled(tensors, None, None)
        with FlopCounterMode(display=False) as counter:
            call.op(*args, **kwargs)
        is_grouped_gradient = call.name.endswith("backward") and args[9] > 1  # torch overcounts those
        assert is_grouped_gradient or 0.7 < cost_of(call).flops / counter.get_total_flops() < 2.1, str(call)


def test_what_could_reset_a_gpu_or_fill_its_memory_is_held_back():
    radeon = Setting(2**31, on_host=False, speed=Speed(2e13, 2e13, 5e11), naive_kernel="searched")
    ones = Items((1, 1))
    options = ones, ones, ones, Scalar("False"), Items((0, 0)), 1
    large = Call("aten::convolution", (tensor(1, 512, 128, 128), tensor(512, 512, 3, 3), None, *options))
    assert "MIOpen" in why_unsafe(large, radeon, "full")
    assert "MIOpen" in why_unsafe(large, replace(radeon, naive_kernel="fallback"), "standard")
    assert not why_unsafe(large, replace(radeon, naive_kernel="fallback"), "full")
    assert not why_unsafe(mm(4096, 4096), radeon, "standard")
    assert "resets" in why_unsafe(mm(4096, 4096), replace(radeon, speed=Speed(1e9, 1e9, 1e9)), "standard")
    assert "device's memory" in why_unsafe(mm(4096, 4096), replace(radeon, memory_bytes=2**20), "standard")


def test_a_failing_cell_names_the_models_that_make_the_failing_calls(run_pytest, read_matrix):
    options = "--amd-suite=calls", "--amd-depth=quick", "--amd-dtypes=fp32", "--amd-ops=convolution,relu"
    assert run_pytest("--amd-backend=sim", *options, faults="scale=1.1@convolution if groups=1").ret == 1
    cells = read_matrix()["by_id"]
    failed = cells.pop("calls/convolution/float32/forward")
    tried = chosen(cells_of(None)[Key("convolution", "float32", "forward")], "quick")
    grouped = [entry for entry in tried if entry.call.args[8] > 1]
    assert failed["cases"] == {"mismatch": len(grouped), "pass": len(tried) - len(grouped)}
    assert set(failed["metrics"]["models"]) == {model for entry in grouped for model in entry.models}
    assert {cell["status"] for cell in cells.values()} == {"pass"}
    assert not any("models" in cell.get("metrics", {}) for cell in cells.values())


def test_no_call_of_a_recording_is_passed_over_in_silence(pytester, run_pytest, read_matrix):
    calls = [
        Call("aten::sin", (tensor(4),)),
        Call("aten::neg", (tensor(4, dtype="int32"),)),
        mm(4),
        mm(10**6, 10**6),
        Call("aten::zeros", (Items((10**6, 10**6)),)),
        Call("other::op", (tensor(4),)),
        Call("aten::cos", (Opaque("sparse"),)),
    ]
    write_recording(pytester.path / "mine.json", Recording(calls=list(map(RecordedCall, calls))))
    assert run_pytest("--amd-backend=sim", "--amd-calls=mine.json", faults="segfault@sin").ret != 0
    cells = {cell["name"].removeprefix("mine:"): cell for cell in read_matrix()["cells"]}
    statuses = {name: cell["status"] for name, cell in cells.items()}
    assert statuses == {"sin": "crash", "neg": "pass"} | dict.fromkeys(("mm", "zeros", "other.op", "cos"), "not_run")
    assert cells["mm"]["cases"] == {"pass": 1, "not_run": 1}
    assert "too large" in cells["mm"]["detail"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_recording_is_read_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "calls.json"
    path.write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_recording(path).encode() == SAMPLE.read_bytes().replace(b"\r\n", b"\n")
    assert Key("calls:scaled_dot_product_attention", "float32", "backward") in cells_of(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:300], "cut short"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "Upgrade"),
        (lambda text: text.replace("aten::", "os.system "), "not a valid recording"),
        (lambda text: text.partition("\n")[0] + "]}", "has no calls"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, change, message):
    (path := tmp_path / "calls.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(SetupError, match=message):
        cells_of(path)


def test_another_kind_of_file_is_a_usage_error(pytester, run_pytest):
    shutil.copy(SAMPLE.with_name("matrix-v1.json"), pytester.path)
    result = run_pytest("--amd-backend=sim", "--amd-calls=matrix-v1.json")
    assert result.ret == 4
    result.stderr.fnmatch_lines(["*--amd-calls: * is a matrix, not a recording*"])
