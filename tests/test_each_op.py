"""The check of each op: what ops write, their indices, random ops, and what it says about its own gaps."""

import gc
import runpy
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.base.torch_private import call_op
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker, check_each_op, with_op_findings
from pytest_amdgpu.numerics.tracing import PlainDispatchMode
from pytest_amdgpu.results.outcomes import Outcome


@pytest.fixture(autouse=True)
def sound_device_afterwards():
    torch.manual_seed(0)
    hooks = list(kernels.hooks)
    yield
    kernels.hooks[:] = hooks
    open_device("")


def check(work, faults="", dtype=torch.float32, shape=(64, 64)):
    x = torch.randn(shape).to(open_device(faults), dtype)
    with OpChecker(ModuleTracker(None)) as checker:
        work(x)
    return checker


def outcome_of(checker):
    return with_op_findings(Outcome(status="pass"), checker.findings())


def names(checker):
    return [wrong.op.removeprefix("aten::").partition(".")[0] for wrong in checker.wrong_ops]


def change_result(name, position, change):
    def hook(op, args, kwargs, run):
        results = run(args, kwargs)
        if op._opname == name:
            results[position].copy_(change(results[position]))
        return results

    kernels.hooks.append(hook)


def batch_norm(x):
    nn.BatchNorm1d(64).to(x.device, x.dtype)(x).backward(x.flip(0))


def stepping(optimizer, **options):
    def step(x):
        weight = nn.Parameter(x.clone())
        weight.grad = x.flip(0)
        optimizer([weight], **options).step()

    return step


FAULTS = [
    (batch_norm, "skip_update@native_batch_norm", "native_batch_norm"),
    (lambda x: torch.add(x, x, out=torch.empty_like(x)), "scale=1.03@add", "add"),
    (lambda x: torch.var_mean(x, 0), "scale=1.03@var_mean", "var_mean"),
    (lambda x: torch.complex(x.float(), x.float()).exp(), "spoil@exp", "exp"),
    (lambda x: functional.dropout(x, 0.1), "zeros@native_dropout,bernoulli", "native_dropout"),
    (lambda x: functional.dropout(x, 0.1), "scale=1.03@native_dropout", "native_dropout"),
    (lambda x: functional.dropout1d(x, 0.1), "zeros@native_dropout,bernoulli", "bernoulli_"),
    (lambda x: x.bernoulli_(0.9), "ignore=p@bernoulli", "bernoulli_"),
    (lambda x: x.sigmoid().bernoulli(), "zeros@bernoulli", "bernoulli"),
    (lambda x: x.uniform_(-1, 3), "scale=1.03@uniform", "uniform_"),
    (lambda x: torch.rand_like(x), "scale=0.8@uniform", "rand_like"),
    (lambda x: x.normal_(1, 2), "ignore=std@normal", "normal_"),
    (lambda x: torch.randn_like(x), "scale=1.2@normal", "randn_like"),
    (lambda x: x.exponential_(2), "ignore=lambd@exponential", "exponential_"),
    (lambda x: torch.randint(3, 9, (500,), device=x.device), "zeros@random", "randint"),
    (lambda x: torch.randperm(40, device=x.device), "spoil_last@randperm", "randperm"),
    (lambda x: x.abs().multinomial(3), "zeros@multinomial", "multinomial"),
    (lambda x: x.abs().multinomial(9, True), "zeros@multinomial", "multinomial"),
    (lambda x: x.argmax(1), "spoil_last@argmax", "argmax"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("work", "fault", "op"), FAULTS, ids=[row[1] for row in FAULTS])
def test_a_fault_is_named_and_a_sound_op_is_not(work, fault, op, dtype):
    sound = check(work, dtype=dtype)
    assert (sound.wrong_ops, sound.unchecked) == ([], {})
    assert names(check(work, fault, dtype))[:1] == [op]


def test_a_skipped_update_says_which_argument():
    assert str(check(batch_norm, "skip_update@native_batch_norm").wrong).endswith("(forward, float32), in running_mean")


@pytest.mark.parametrize(
    ("work", "fault", "op"),
    [
        (stepping(torch.optim.SGD, lr=5e-5, foreach=True), "scale=1.00005@add", "_foreach_add_"),
        (stepping(torch.optim.Adam, foreach=True), "scale=1.00005@addcdiv", "_foreach_addcdiv_"),
        (stepping(torch.optim.AdamW, fused=True), "skip_update@_fused_adamw", "_fused_adamw_"),
    ],
)
def test_an_optimizers_small_step_must_be_right(work, fault, op):
    sound = check(work)
    assert (sound.wrong_ops, sound.unchecked) == ([], {})
    assert names(check(work, fault)) == [op]


@pytest.mark.parametrize(
    ("work", "op"),
    [
        (lambda x: x.max(1), "max"),
        (lambda x: x.topk(4), "topk"),
        (lambda x: x.sort(), "sort"),
        (lambda x: functional.max_pool2d(x[None], 2, return_indices=True)[1].cpu(), "max_pool2d_with_indices"),
    ],
)
def test_indices_must_point_at_the_values(work, op):
    assert names(check(work)) == []
    change_result(op, 1, lambda indices: indices ^ 1)
    assert names(check(work)) == [op]


def test_a_tie_may_fall_either_way_but_a_sort_repeats_no_index():
    change_result("max", 1, lambda indices: indices + 1)
    change_result("sort", 1, torch.zeros_like)
    assert names(check(lambda x: (torch.ones_like(x).max(1), torch.ones_like(x).sort()))) == ["sort"]


def number_pooling_indices_across_planes():
    """As a backend may whose backward expects that. This one also gives a tie to the last of the equal inputs."""

    def hook(op, args, kwargs, run):
        if "max_pool2d" not in op._opname:
            return run(args, kwargs)
        x = args["backward" in op._opname]
        size = x[0, 0].numel()
        starts = torch.arange(0, x.numel(), size).reshape(*x.shape[:2], 1, 1)
        if "backward" in op._opname:
            return run([*args[:-1], args[-1] - starts], kwargs)
        values, indices = run([x.flip(2, 3), *args[1:]], kwargs)
        return values.flip(2, 3), size - 1 - indices.flip(2, 3) + starts

    kernels.hooks.append(hook)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("pool", "op"),
    [
        (partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1), "max_pool2d_with_indices"),
        (partial(functional.adaptive_max_pool2d, output_size=5), "adaptive_max_pool2d"),
    ],
)
def test_pooling_indices_count_only_if_the_program_uses_them(pool, op, dtype):
    number_pooling_indices_across_planes()
    run = partial(check, dtype=dtype, shape=(2, 3, 15, 15))
    training = backward_of(lambda x: pool((x - 1).relu()) + 1)
    sound = run(training)
    assert (sound.wrong_ops, sound.unchecked) == ([], {})
    assert names(run(training, f"scale=1.03@{op}")) == [op]
    assert names(run(training, f"scale=1.03@{op}_backward")) == [f"{op}_backward"]
    assert names(run(training, f"zeros@{op}_backward")) == [f"{op}_backward"]
    seen = run(lambda x: pool(x, return_indices=True)[1].flatten().cpu())
    assert names(seen) == [op]
    assert str(seen.wrong).endswith("in the indices")


class ReturningNewTensors(PlainDispatchMode):
    """Beneath the checker, it stands for kernels that leave their argument as it was, as some of DirectML's do."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname == "masked_fill_":
            return args[0].masked_fill(*args[1:])
        return func(*args, **(kwargs or {}))


def test_a_write_is_kept_when_the_kernel_returns_a_new_tensor():
    x, hidden = torch.zeros(3, 3), torch.ones(3, 3, dtype=torch.bool).triu(1)
    with ReturningNewTensors():
        x.masked_fill_(hidden, -torch.inf)
    assert not x.any()
    with ReturningNewTensors(), OpChecker(ModuleTracker(None)) as checker:
        x.masked_fill_(hidden, -torch.inf)
    assert torch.equal(x.isneginf(), hidden)
    assert (checker.wrong_ops, checker.checked) == ([], 1)


def test_an_op_that_returns_its_arguments_is_left_alone():
    x, values, indices = torch.randn(3, 4), torch.empty(0), torch.empty(0, dtype=torch.long)
    assert call_op(torch.ops.aten.add_.Tensor, (x, 1), {}) is x
    found = call_op(torch.ops.aten.max.dim_max, (x, 1), {"max": values, "max_values": indices})
    assert list(map(id, found)) == [id(values), id(indices)]
    assert call_op(torch.ops.aten._foreach_add_.Scalar, ([x], 1), {}) is None


IN_ODD_PLACES = """
import atexit, os, sys, threading, torch
from pytest_amdgpu.backends.sim import open_device
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.parity import OpChecker

torch.set_num_threads(1)  # as in a DataLoader's workers: OpenMP's pool does not survive a fork
x = torch.randn(8, 16).to(open_device("scale=1.03@sin,native_layer_norm_backward"))
_, mean, rstd = torch.native_layer_norm(x, [16], None, None, 1e-5)

def work(checker):
    with checker:
        x.sin(), torch.native_layer_norm(x, [16], None, None, 1e-5)
        torch.ops.aten.native_layer_norm_backward(x.cos(), x, [16], mean, rstd, None, None, [True, False, False])
    return checker

def report(place, checker=None):
    found = (checker or work(OpChecker(ModuleTracker(None)))).findings()
    print(place, len({wrong.op for wrong in found.wrong_ops}), found.checked, dict(found.unchecked), flush=True)

with OpChecker(ModuleTracker(None)):
    x.cos()  # no backward, after which torch refuses another in a forked child
if hasattr(os, "fork") and not os.fork():
    report("child"), os._exit(0)
os.wait() if hasattr(os, "fork") else report("child")
shared = OpChecker(ModuleTracker(None))
threads = [threading.Thread(target=lambda: [work(shared) for _ in range(5)]) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
report("threads", shared)
threading.Thread(target=lambda: (threading.main_thread().join(), report("late"))).start()
atexit.register(lambda: (setattr(sys, "is_finalizing", lambda: True), report("last")))
atexit.register(report, "exit")
"""


def test_it_works_in_several_threads_in_a_forked_child_and_while_python_exits():
    done = subprocess.run([sys.executable, "-c", IN_ODD_PLACES], capture_output=True, text=True, timeout=120)
    expected = ["child 2 4 {}", "threads 2 80 {}", "late 2 4 {}", "exit 2 4 {}", "last 2 4 {}"]
    assert (done.stdout.splitlines(), done.returncode) == (expected, 0), done.stderr


def backward_of(function):
    return lambda x: function(x.requires_grad_()).square().sum().backward()


@pytest.mark.parametrize(
    ("work", "forward", "position", "backward"),
    [
        (batch_norm, "native_batch_norm", 2, "native_batch_norm_backward"),
        (backward_of(lambda x: functional.layer_norm(x, [64])), "native_layer_norm", 1, "native_layer_norm_backward"),
        (backward_of(functional.logsigmoid), "log_sigmoid_forward", 1, "log_sigmoid_backward"),
        (
            backward_of(lambda x: functional.nll_loss(x, torch.arange(64, device=x.device))),
            "nll_loss_forward",
            1,
            "nll_loss_backward",
        ),
        (
            backward_of(lambda x: nn.GRUCell(64, 4).to(x.device)(x)),
            "_thnn_fused_gru_cell",
            1,
            "_thnn_fused_gru_cell_backward",
        ),
    ],
)
def test_garbage_that_forward_saves_is_caught_in_the_backward_that_uses_it(work, forward, position, backward):
    assert names(check(work)) == []
    change_result(forward, position, lambda saved: saved + 0.25)
    assert names(check(work)) == [backward]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kernel", [None, "_transformer_encoder_layer_fwd", "_native_multi_head_attention"])
def test_the_fused_encoder_layer_is_checked_though_hooks_turn_it_off(kernel, dtype):
    device = open_device(f"scale=1.03@{kernel}" if kernel else "")
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).to(device, dtype).eval()
    x = torch.randn(2, 8, 32).to(device, dtype)
    with torch.no_grad():
        outcome = with_op_findings(Outcome(status="pass"), check_each_op(layer, lambda: layer(x)))
    assert (outcome.metrics.get("first_wrong_op"), outcome.notes) == (kernel and f"aten::{kernel}", [])


def test_every_wrong_op_is_kept_once_and_the_first_leads():
    checker = check(lambda x: (x.sin(), x.sin(), x.cos(), x.tanh()), "scale=1.03@sin,tanh")
    outcome = outcome_of(checker)
    assert (
        outcome.detail
        == "The first wrong op: aten::sin is 3% off (forward, float32). Also wrong: aten::tanh in 1 place."
    )
    assert [wrong["op"] for wrong in outcome.metrics["wrong_ops"]] == ["aten::sin", "aten::tanh"]
    assert (outcome.status, outcome.origin, outcome.metrics["ops_checked"]) == ("mismatch", "device", 4)


@pytest.mark.parametrize(("faults", "origin"), [("", "pytorch"), ("scale=1.03@sin", "device")])
def test_a_known_fault_is_named_as_pytorchs_and_excuses_no_other(faults, origin):
    def pooled(x):
        image = x.sin().contiguous(memory_format=torch.channels_last).requires_grad_()
        functional.avg_pool2d(image, 3, 1, 1).backward(x)

    imitating = runpy.run_path(Path(__file__).parent / "rigs/faulty_pytorch/pytorch_faults.py")["imitating"]
    with imitating("avg-pool-channels-last-padding"):
        outcome = outcome_of(check(pooled, faults, shape=(2, 3, 8, 8)))
    assert (outcome.status, outcome.origin) == ("mismatch", origin)
    assert outcome.known_fault == ("" if faults else "avg-pool-channels-last-padding")
    assert "aten::avg_pool2d_backward meets a known issue of PyTorch's own" in outcome.detail


def test_what_could_not_be_checked_is_counted_and_named():
    library = torch.library.Library("each_op_test", "DEF")
    library.define("device_only(Tensor x) -> Tensor")
    open_device("")
    library.impl("device_only", torch.clone, "PrivateUse1")

    def work(x):
        torch.ops.each_op_test.device_only(torch.empty_like(x).t()[1:])
        torch.ops.each_op_test.device_only(x)
        x.cauchy_()

    outcome = outcome_of(check(work))
    assert outcome.metrics == {"ops_checked": 0, "ops_unchecked": {"each_op_test::device_only": 2, "aten::cauchy_": 1}}
    assert "each_op_test::device_only, 2 calls (it is a custom op with no kernel" in outcome.notes[0]
    assert outcome.notes[-1] == "No op at all was checked one by one."


def test_nothing_is_kept_beyond_the_check():
    x = torch.randn(3, 4).to(open_device("scale=1.03@_thnn_fused_gru_cell"))
    with OpChecker(ModuleTracker(None)) as checker:
        nn.GRUCell(4, 4).to(x.device)(x)
        (entry,) = checker._forward_inputs._entries.values()
        remembered, before = weakref.ref(entry["hx"]), torch.sim.memory_allocated()
        del entry
    gc.collect()
    assert remembered() is None
    assert torch.sim.memory_allocated() < before


@pytest.mark.parametrize("wrong_one", [None, 0, 2, 4])
def test_every_tensor_of_a_long_list_is_judged_with_its_own_scalar(wrong_one):
    def spoil(op, args, kwargs, run):
        result = run(args, kwargs)
        if op._opname == "addcmul_" and wrong_one is not None and args[0].numel() == sizes[wrong_one]:
            args[0][-1] += 1
        return result

    device, sizes = open_device(""), [300_000, 5, 7, 400_000, 9]
    weights, terms = ([torch.randn(size).to(device) for size in sizes] for _ in range(2))
    kernels.hooks.append(spoil)
    for scalars in ([0.1, 0.2, 0.3, 0.4, 0.5], torch.arange(1, 6) / 10):
        with OpChecker(ModuleTracker(None)) as checker:
            torch._foreach_addcmul_(weights, terms, terms, scalars)
        assert (checker.checked, checker.unchecked) == (1, {})
        assert names(checker) == ([] if wrong_one is None else ["_foreach_addcmul_"])
