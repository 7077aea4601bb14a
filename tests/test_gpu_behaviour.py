"""What a real GPU does and the simulated device does not, imitated: it must neither be harmed nor be blamed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pytest_amdgpu
from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.custom_kernels import has_cpu_kernel
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.overflow import overflowing_peak
from pytest_amdgpu.checks.parity import OpChecker, check_each_op

X = torch.linspace(-1, 1, 32).reshape(4, 8)
launches = []


@pytest.fixture
def device():
    hooks = list(kernels.hooks)
    launches.clear()
    yield open_device("")
    kernels.hooks[:] = hooks
    open_device("")


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def checked(work):
    with OpChecker(ModuleTracker(None), corrects=True) as checker:
        work()
    return checker


# Custom ops


def launch(x: torch.Tensor) -> torch.Tensor:
    launches.append(x.device.type)
    return x * 2


def launch_in_place(x: torch.Tensor) -> None:
    x.copy_(launch(x))


def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 2)


everywhere = torch.library.custom_op("gpu_behaviour::everywhere", launch, mutates_args=())
everywhere.register_autograd(lambda context, grad: everywhere(grad))
in_place = torch.library.custom_op("gpu_behaviour::in_place", launch_in_place, mutates_args=("x",))
on_the_host = torch.library.custom_op("gpu_behaviour::on_the_host", in_numpy, mutates_args=())


class InBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, grad: everywhere(grad))


def test_only_a_kernel_that_was_written_for_the_cpu_counts():
    define = torch.library.custom_op
    both = define("gpu_behaviour::both", launch, mutates_args=(), device_types=("cpu", "cuda"))
    each = define("gpu_behaviour::each", in_numpy, mutates_args=(), device_types="cpu")
    each.register_kernel("cuda", launch)
    with torch_private.scoped_library("gpu_behaviour", "FRAGMENT") as library:
        for name, keys in {"as_aiter": ("CUDA", "CPU"), "cpu_only": ("CPU",), "gpu_only": ("CUDA",)}.items():
            library.define(f"{name}(Tensor x) -> Tensor")
            for key in keys:
                library.impl(name, launch, key)
        names = ("everywhere", "both", "each", "as_aiter", "cpu_only", "gpu_only")
        safe = [name for name in names if has_cpu_kernel(getattr(torch.ops.gpu_behaviour, name).default)]
    assert safe == ["each", "cpu_only"], both


def test_a_custom_op_runs_once_and_is_reported_as_unchecked(device):
    checker = checked(lambda: everywhere(X.to(device)))
    assert launches == ["sim"]
    assert [op for op, _ in checker.unchecked] == ["gpu_behaviour::everywhere"]


def test_the_cpu_does_not_stand_in_for_a_custom_op(device):
    open_device("unsupported@mul")
    assert check_each_op(nn.Identity(), lambda: everywhere(X.to(device))).stopped_by
    assert set(launches) == {"sim"}


@pytest.mark.parametrize(
    ("function", "backward"),
    [(everywhere, True), (InBackward.apply, True), (lambda x: (in_place(x), x)[1], False)],
)
def test_a_models_cpu_copy_runs_custom_ops_on_the_device(device, function, backward):
    model = Calling(lambda x: function(x).tanh())
    pytest_amdgpu.assert_matches_cpu(model, X, backward, device=device)
    pytest_amdgpu.assert_fp16_safe(model, X, device=device)
    assert set(launches) == {"sim"}
    open_device("scale=1.03@tanh")
    with pytest.raises(AssertionError, match=r"(?s)aten::tanh.*Against the CPU"):
        pytest_amdgpu.assert_matches_cpu(model, X, device=device)


def test_a_custom_op_that_the_model_gives_cpu_tensors_keeps_them(device):
    model = Calling(lambda x: on_the_host(x.cpu()).to(x.device))
    pytest_amdgpu.assert_matches_cpu(model, X, device=device)
    pytest_amdgpu.assert_fp16_safe(model, X, device=device)
    open_device("scale=1.03@addmm")
    with pytest.raises(AssertionError, match="Against the CPU"):
        pytest_amdgpu.assert_matches_cpu(model, X, device=device)


@pytest.mark.parametrize("function", [everywhere, InBackward])
def test_a_custom_op_is_not_its_own_reference(device, function):
    with pytest.raises(TypeError, match=r"gpu_behaviour::everywhere has no kernel .* Give reference="):
        pytest_amdgpu.check_op(function, [(X,)], device=device)
    assert not launches


# Streams


def test_nothing_is_copied_to_the_host_during_a_capture(device, monkeypatch):
    x, copies = X.half().to(device), []
    capturing = [True]
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: bool(capturing), raising=False)
    monkeypatch.setattr(WorkQueue, "finish", lambda: copies.extend(capturing))  # each copy to the host calls it

    def work():
        overflowing_peak(torch.ops.aten.exp.default, [x], [x.exp()])
        capturing.clear()
        x.sin()

    checker = checked(work)
    assert not copies
    assert (checker.checked, checker.unchecked) == (1, {("aten::exp", "it was captured in a graph"): 1})


@pytest.fixture
def late_copies(device, monkeypatch):
    """A non-blocking copy to the host holds NaNs until the next blocking one. Gives the copies on their way."""
    pending = []

    def arrive():
        while pending:
            target, values = pending.pop()
            target[...] = values

    def copy(source, target, non_blocking=False):
        arrive()
        kernels._copy(source, target)
        if non_blocking and target.is_cpu:
            memory = target.detach().numpy()
            pending.append((memory, memory.copy()))
            memory[...] = float("nan")
        return target

    def to_copy(source, *, device=None, dtype=None, non_blocking=False, **_):
        target = torch.empty(source.shape, dtype=dtype or source.dtype, device=device or source.device)
        return copy(source, target, non_blocking)

    with torch_private.scoped_library("aten", "IMPL") as library:
        library.impl(
            "copy_", lambda target, source, non_blocking=False: copy(source, target, non_blocking), "PrivateUse1"
        )
        library.impl("_to_copy", to_copy, "PrivateUse1")
        yield pending


def test_a_copy_to_the_host_is_judged_once_it_has_arrived(device, late_copies):
    x = X.to(device)
    on_its_way = x.to("cpu", non_blocking=True)
    assert on_its_way.isnan().all()

    def work():
        on_its_way.to(device)
        x.to("cpu", non_blocking=True)
        torch.empty(X.shape).copy_(x, non_blocking=True)

    checker = checked(work)
    assert (checker.wrong_ops, checker.checked) == ([], 3)
    model = Calling(lambda x: x.to("cpu", non_blocking=True))
    pytest_amdgpu.assert_matches_cpu(model, X, device=device)
    pytest_amdgpu.assert_fp16_safe(model, X, device=device)


# Repeated indices

ROWS = torch.tensor([1, 3, 1, 0])
WRITES = {
    "index_put": lambda x, rows: torch.zeros_like(x).index_put((rows,), x),
    "assignment": lambda x, rows: (y := torch.zeros_like(x), y.__setitem__((slice(None), rows), x[:, :4]))[0],
    "index_copy": lambda x, rows: torch.zeros_like(x).index_copy_(0, rows, x),
    "scatter": lambda x, rows: torch.zeros_like(x).scatter(0, rows[:, None].expand(4, 8), x),
    "put": lambda x, rows: torch.zeros_like(x).put_(rows, x[0, :4]),
    "max_unpool": lambda x, rows: F.max_unpool2d(x[None, :1, :4], rows[None, None], (1, 2)),
}
WRITERS = ("index_put", "_index_put_impl", "index_copy", "scatter", "put", "max_unpool2d")


def race(keep):
    """`keep` makes the device's result from those in which the first and the last writer win."""

    def hook(op, args, kwargs, run):
        if op._opname.removesuffix("_") not in WRITERS:
            return run(args, kwargs)

        def without_the_repeat(value):
            if not isinstance(value, torch.Tensor) or value.dtype != torch.int64:
                return value.clone() if isinstance(value, torch.Tensor) else value
            flat = value.reshape(4, -1).clone()
            flat[2] = 2  # which is otherwise unused
            return flat.reshape(value.shape)

        first = run(torch_private.tree_map(without_the_repeat, args), kwargs)
        last = run(args, kwargs)
        return last.copy_(torch.where((last != 0) & (first != last), keep(first, last), last))

    kernels.hooks.append(hook)


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(
    ("keep", "is_right"),
    [(lambda first, last: first, True), (torch.add, False), (lambda first, last: first * 1.00001, False)],
)
def test_a_repeated_index_may_keep_any_of_its_values_and_no_other(device, name, keep, is_right):
    race(keep)
    x, rows = X.to(device), ROWS.to(device)
    assert not torch.equal(WRITES[name](x, rows).cpu(), WRITES[name](X, ROWS))
    checker = checked(lambda: WRITES[name](x, rows))
    assert not checker.unchecked
    assert [wrong.violation[:10] for wrong in checker.wrong_ops] == ([] if is_right else ["keeps none"])


def test_a_race_does_not_fail_a_models_outputs_or_hide_a_wrong_op(device):
    race(lambda first, last: first)
    model = Calling(lambda x: WRITES["index_copy"](x, ROWS.to(x.device)))
    pytest_amdgpu.assert_matches_cpu(model, X, device=device)
    pytest_amdgpu.assert_fp16_safe(model, X, device=device)
    open_device("scale=1.03@addmm")
    with pytest.raises(AssertionError, match="aten::addmm"):
        pytest_amdgpu.assert_matches_cpu(model, X, device=device)
