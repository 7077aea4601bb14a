"""Cases are valid by the op's contract, the same on every host, about their own cell, and able to show something."""

import pytest
import torch

from benchmarks import in_process
from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.suites.ops import tasks
from pytest_amdgpu.suites.ops.case import Case, Operand
from pytest_amdgpu.suites.ops.cell import OpCell
from pytest_amdgpu.suites.ops.contract import Contract
from pytest_amdgpu.suites.ops.depth import FAMILIES
from pytest_amdgpu.suites.ops.entry import Entry
from pytest_amdgpu.suites.ops.execution import CPU, call, observe, place
from pytest_amdgpu.suites.ops.families import cases_for
from pytest_amdgpu.suites.ops.verdict import Trial

pytestmark = pytest.mark.filterwarnings("ignore")
F = "nn.functional."


def accepted(name, dtype="float32", families=FAMILIES, depth="standard"):
    """The op, and the kind of each case that would reach a device, with the case."""
    seeds = tasks.seeds_for(OpCell(name, dtype, False, depth=depth))
    cases = [(kind, case) for _, kind, case in cases_for(seeds, families) if Trial(seeds.entry, case).prepare()]
    assert cases
    return seeds.entry, cases


@pytest.mark.parametrize("name", ["zeros_like", "new_full", "randint_like", "to"])
def test_a_gpu_in_the_host_adds_no_samples(monkeypatch, name):
    def samples():
        seeds = tasks.seeds_for(OpCell(name, "float32", False))
        return [(case.describe(name), case.operands[0].value.sum().item()) for case in seeds.samples]

    without = samples()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert samples() == without != []
    assert torch.cuda.is_available()


def test_the_reference_does_without_onednn_and_puts_it_back():
    def reports_onednn(x):
        return x * torch.backends.mkldnn.enabled

    entry = Entry("test", reports_onednn, None, ["float32"])
    assert observe(entry, Case((Operand(torch.ones(())),)), CPU).values["output"] == 0
    assert torch.backends.mkldnn.enabled


def test_shape_rules_refuse_what_a_kernel_lets_through():
    def careless_product(left, right):
        return left @ right if left.is_meta else left.sum(1, keepdim=True) * right[0]

    def case(inner):
        return Case((Operand(torch.ones(2, 3)), Operand(torch.ones(inner, 4))))

    contract = Contract(Entry("test", careless_product, None, ["float32"]), [case(3)])
    assert not contract.allows(case(5))
    assert contract.allows(Case((Operand(torch.ones(7, 5)), Operand(torch.ones(5, 4)))))


@pytest.mark.parametrize("name", ["nn.LSTM", "nn.GRUCell"])
def test_a_recurrent_layers_weights_fit_its_input(name):
    for _, case in accepted(name, families=["shapes"], depth="full")[1]:
        x, (from_input, from_hidden, *_) = case.args[:2]
        assert from_input.value.shape == (from_hidden.value.shape[0], x.value.shape[-1])


@pytest.mark.parametrize("name", ["conv_transpose1d", "fractional_max_pool2d", "pad.replicate_negative"])
def test_no_window_shrinks_its_output_to_nothing(name):
    entry, cases = accepted(F + name, "bfloat16", ["shapes", "arguments"])
    for _, case in cases:
        if all(x.value.numel() for x in case.operands):
            assert call(entry, case, place(case, CPU))[0].numel(), case.describe(name)


@pytest.mark.parametrize("name", ["native_dropout_backward", "masked_fill"])
def test_a_mask_is_never_recast(name):
    assert {case.args[1].base.dtype for _, case in accepted(name, "bool")[1]} == {torch.bool}


def test_no_nan_goes_to_an_op_that_reads_bit_patterns():
    assert not any(case.operands[0].value.isnan().any() for _, case in accepted("hash_tensor", "float16")[1])


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_a_forced_kernel_gets_only_the_layouts_that_it_takes(kernel):
    _, cases = accepted(f"{F}scaled_dot_product_attention.{kernel}", "float16", ["layout"])
    assert {x.value.stride(-1) for _, case in cases for x in case.operands} == {1}
    assert {"heads swapped", "offset", "expanded"} <= {kind for kind, _ in cases}


@pytest.mark.parametrize(
    ("name", "dtype", "argument"),
    [
        ("scatter_reduce.sum", "bool", "reduce"),
        ("index_reduce.mean", "float32", "reduce"),
        (f"{F}pad.reflect", "float32", "mode"),
        (f"{F}interpolate.bilinear", "float32", "mode"),
    ],
)
def test_the_argument_that_names_a_variant_is_not_varied(name, dtype, argument):
    entry, cases = accepted(name, dtype, ["opinfo", "arguments"])
    assert {entry.signatures.arguments(case)[argument] for _, case in cases} == {name.rpartition(".")[2]}


@pytest.mark.parametrize(
    ("name", "kernel", "argument"),
    [
        (f"{F}avg_pool2d", "avg_pool2d", "count_include_pad"),
        (f"{F}avg_pool2d", "avg_pool2d", "ceil_mode"),
        (f"{F}avg_pool2d", "avg_pool2d", "divisor_override"),
        (f"{F}avg_pool3d", "avg_pool3d", "count_include_pad"),
        (f"{F}max_pool2d", "max_pool2d_with_indices", "ceil_mode"),
        (f"{F}softplus", "softplus", "threshold"),
        ("bucketize", "bucketize", "right"),
        ("nan_to_num", "nan_to_num", "posinf"),
    ],
)
def test_an_argument_is_varied_where_it_changes_the_result(name, kernel, argument):
    cell = OpCell(name, "float32", False, ("arguments",))
    assert in_process.first_failure(cell) is None
    open_device(f"ignore={argument}@{kernel}")
    try:
        assert in_process.first_failure(cell)
    finally:
        open_device("")


@pytest.mark.parametrize("name", ["avg_pool1d", "avg_pool2d", "avg_pool3d"])
def test_the_gradient_of_a_pool_that_counts_its_padding_is_found(name):
    def always_counting(op, args, kwargs, run):
        return run([*args[:6], True, *args[7:]] if op._opname.endswith("d_backward") else args, kwargs)

    kernels.hooks.append(always_counting)
    try:
        assert in_process.first_failure(OpCell(F + name, "float32", True, ("arguments",)))
    finally:
        kernels.hooks.remove(always_counting)
