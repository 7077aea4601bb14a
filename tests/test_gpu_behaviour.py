"""What a real GPU does and the simulated device does not, imitated: it must neither be harmed nor be blamed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pytest_amdgpu
from pytest_amdgpu.backends.protocol import Backend
from pytest_amdgpu.backends.sim import kernels, open_device
from pytest_amdgpu.backends.sim.work_queue import WorkQueue
from pytest_amdgpu.base import torch_private
from pytest_amdgpu.checks.modules import ModuleTracker
from pytest_amdgpu.checks.overflow import overflowing_peak
from pytest_amdgpu.checks.parity import OpChecker, check_each_op
from pytest_amdgpu.numerics.custom_kernels import has_cpu_kernel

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
def test_a_custom_op_is_not_its_own_reference(device, function, monkeypatch):
    monkeypatch.setattr(Backend, "runs_triton", True)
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

    monkeypatch.setattr(torch.Tensor, "to", torch._C.TensorBase.to)  # the simulated device's own always blocks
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
def test_a_repeated_index_may_keep_any_of_its_values_and_no_other(device, one_thread, name, keep, is_right):
    """On several threads, the CPU's own kernels would race too."""
    race(keep)
    x, rows = X.to(device), ROWS.to(device)
    assert not torch.equal(WRITES[name](x, rows).cpu(), WRITES[name](X, ROWS))
    checker = checked(lambda: WRITES[name](x, rows))
    assert not checker.unchecked
    assert [wrong.difference.words[:10] for wrong in checker.wrong_ops] == ([] if is_right else ["keeps none"])


def test_a_race_does_not_fail_a_models_outputs_or_hide_a_wrong_op(device):
    race(lambda first, last: first)
    model = Calling(lambda x: WRITES["index_copy"](x, ROWS.to(x.device)))
    pytest_amdgpu.assert_matches_cpu(model, X, device=device)
    pytest_amdgpu.assert_fp16_safe(model, X, device=device)
    open_device("scale=1.03@addmm")
    with pytest.raises(AssertionError, match="aten::addmm"):
        pytest_amdgpu.assert_matches_cpu(model, X, device=device)


# Winograd's convolution

INPUT_TRANSFORM = torch.tensor([[1.0, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
FILTER_TRANSFORM = torch.tensor([[2.0, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
OUTPUT_TRANSFORM = torch.tensor([[1.0, 1, 1, 0], [0, 1, -1, -1]])


def winograd_in_half(x, weight):
    """F(2x2, 3x3) with float16 transforms and totals. A matrix instruction adds 16 channels at a time."""

    def transformed(matrix, tiles):
        return ((matrix @ tiles.float()).half().float() @ matrix.T).half().float()

    tiles = transformed(INPUT_TRANSFORM, F.pad(x, [1] * 4).unfold(2, 4, 2).unfold(3, 4, 2))
    total = torch.zeros(())
    for some, filters in zip(tiles.split(16, 1), transformed(FILTER_TRANSFORM, weight).split(16, 1), strict=True):
        total = (total + torch.einsum("nchwij,kcij->nkhwij", some, filters)).half().float()
    return transformed(OUTPUT_TRANSFORM, total).transpose(3, 4).reshape(len(x), -1, *x.shape[2:])


@pytest.mark.parametrize("channels", [64, 2560])
@pytest.mark.parametrize("scale", [1, 1.01])
def test_float16_winograd_is_within_the_limit_and_a_fault_of_one_percent_is_not(device, channels, scale):
    def hook(op, args, kwargs, run):
        return (winograd_in_half(*args[:2]) * scale).half() if op._opname == "convolution" else run(args, kwargs)

    kernels.hooks.append(hook)
    torch.manual_seed(0)
    x, weight = (torch.randn(shape).half().to(device) for shape in ((1, channels, 8, 8), (16, channels, 3, 3)))
    checker = checked(lambda: F.conv2d(x, weight, padding=1))
    assert (checker.checked, len(checker.wrong_ops)) == (1, int(scale != 1))


# The current device

TWO_GPUS = """
# No rig has a ROCm device. This has the runtime's two habits: it starts lazily, and each thread has a current device.
import contextlib, threading, msgspec, torch
from pytest_amdgpu.backends.cuda import Rocm
from pytest_amdgpu.backends.protocol import DeviceInfo

state, queued = threading.local(), []
def current_device():
    while queued: queued.pop()()
    return getattr(state, "index", 0)
def set_device(device):
    current_device()
    state.index = torch.device(device).index
@contextlib.contextmanager
def device(device):
    before = current_device()
    set_device(device)
    try: yield
    finally: state.index = before
def _lazy_call(call, **seeding):
    if not seeding and call.__module__.startswith("pytest_amdgpu"): queued.append(call)
for function in (current_device, set_device, device, _lazy_call):
    setattr(torch.cuda, function.__name__, function)

from pytest_amdgpu.process import device as finding
def detect(request, *args):
    found = real_detect(msgspec.structs.replace(request, backend="cpu", index=None), *args)
    info = DeviceInfo(request.index, "Pretended card", "simulated", software=True)
    replace = msgspec.structs.replace
    opened = replace(found.detection.opened, device=f"cuda:{request.index}", info=info)
    return finding.Device.adopt(replace(found.detection, request=request, opened=opened), *args)
real_detect, finding.Device.detect = finding.Device.detect, detect
Rocm.describe = lambda self: []

def in_a_thread():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool: return pool.submit(current_device).result()
"""


@pytest.mark.end_to_end
@pytest.mark.parametrize(("options", "elsewhere"), [((), 0), (("--amd-as-cuda",), 1)])
def test_cuda_means_the_selected_gpu(pytester, run_pytest, options, elsewhere):
    pytester.makeconftest(f"import torch\nassert torch.cuda.current_device() == {elsewhere}")
    pytester.makepyfile(
        two_gpus=TWO_GPUS,
        test_mine=f"""
        from two_gpus import current_device, in_a_thread
        def test_with_the_fixture(amd): assert current_device() == in_a_thread() == 1
        def test_without(): assert current_device() == in_a_thread() == {elsewhere}
        """,
    )
    run_pytest("-p", "two_gpus", "--amd-backend=rocm", "--amd-device=1", *options).assert_outcomes(passed=2)
