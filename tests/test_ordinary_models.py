"""Models of the shapes that people really have: each passes on a healthy device, and fails on a broken one."""

import functools
import io
import itertools
import logging
import tempfile
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from pytest_amdgpu.api.amd import Amd
from pytest_amdgpu.api.record import Record
from pytest_amdgpu.backends import registry
from pytest_amdgpu.backends.sim import open_device as plant

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
plant("")  # on collection: autograd learns of no device after the first backward pass
X = torch.linspace(-2, 2, 48).reshape(6, 8).sin()


@pytest.fixture
def record():
    return Record()


@pytest.fixture
def checks(record):
    backend = registry.create("sim")
    backend.device = plant("")
    yield Amd(backend, lambda: None, lambda: record)
    plant("")


class Net(nn.Module):
    def __init__(self, first=None):
        super().__init__()
        self.first, self.norm, self.act = first or nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()

    def forward(self, x):
        return self.act(self.norm(self.first(x)))


@torch.library.custom_op("ordinary_models::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_autograd(lambda context, grad: grad * 2)
SHAPES = {}


def shape(change):
    """`change` gets a Net, and changes it or returns another model."""

    def make():
        model = Net()
        other = change(model)
        return model if other is None else other

    SHAPES[change.__name__] = make


@shape
def lazy(model):
    model.first, model.norm, model.unused = nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyBatchNorm1d()


@shape
def scripted(model):
    return torch.jit.script(model)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(8, 8)

    def forward(self, x):
        return self.cell(x)[0]


@shape
def scripted_rnn(model):
    model.first = torch.jit.script(Recurrent())


@shape
def traced(model):
    return torch.jit.trace(model.eval(), X)


@shape
def scripted_and_traced_parts(model):
    model.first, model.act = torch.jit.script(nn.Sequential(model.first)), torch.jit.trace(model.act, X)
    inner = next(model.first.children())
    model.register_forward_hook(lambda module, inputs, output: output + inner.bias)


@shape
def bound_forward(model):
    original = model.forward
    model.forward = types.MethodType(lambda self, x: original(x) + self.first.bias, model)


@shape
def partial_forward(model):
    def new_forward(module, *args, **kwargs):
        return module._old_forward(*args, **kwargs)

    model._old_forward = model.forward
    model.forward = functools.update_wrapper(functools.partial(new_forward, model), model._old_forward)


@shape
def closure_that_follows_its_weights(model):
    """Left with the original, this would run on the CPU and pass."""
    original = model.forward
    model.forward = functools.wraps(original)(lambda x: original(x.to(model.first.weight.device)))


@shape
def decorated_forward(model):
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    model.first.forward = lambda x, original=model.first.forward: original(x)


@shape
def global_name(model):
    names = {"original": model.forward, "__name__": "notebook"}
    model.forward = eval("lambda x: original(x)", names)


@shape
def closure_over_a_holder(model):
    trainer = types.SimpleNamespace(layers=[model.first], lock=threading.Lock())
    model.act.register_forward_hook(lambda module, inputs, output: trainer.layers[0](output))


@shape
def hooks_that_write(model):
    model.seen = []
    keep = model.seen.append
    model.first.register_forward_hook(lambda module, inputs, output: setattr(model, "last", output))
    model.act.register_forward_hook(lambda module, inputs, output: keep(output))


@shape
def weak_reference(model):
    model.act.parent = weakref.ref(model)
    model.act.register_forward_hook(lambda module, inputs, output: output + module.parent().first.bias)


@shape
def handles(model):
    model.lock, model.ready, model.local = threading.RLock(), threading.Condition(), threading.local()
    model.tools = {"log": logging.getLogger("net"), "pool": ThreadPoolExecutor(1), "numpy": numpy}
    model.file, model.weights = io.TextIOWrapper(io.BytesIO()), model.parameters()

    def use(module, inputs):
        with module.lock, module.ready:
            module.file.write(module.tools["pool"].submit(str, 1).result())

    model.register_forward_pre_hook(use)


@shape
def kept_activations(model):
    model.cache = {"layers": [types.SimpleNamespace(hidden=model.first(X))]}
    model.register_buffer("last", model.first(X))


@shape
def old_weight_norm(model):
    nn.utils.weight_norm(model.first)


@shape
def custom_op(model):
    model.op, model.overload = double, torch.ops.ordinary_models.double.default
    model.register_forward_hook(lambda module, inputs, output: module.overload(module.op(output)))


@shape
def compiled(model):
    return torch.compile(model, backend="eager")


@shape
def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


@shape
def on_the_device(model):
    model.act = nn.Sequential(nn.Dropout(), model.act)  # so that a copy is copied again, in eval mode
    model.to(plant(""))
    model.mask, bias = torch.ones(8).to(plant("")), model.first.bias
    model.register_forward_hook(lambda module, inputs, output: output * module.mask.to(output.dtype) + bias)


def state_of(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    values = {
        name: is_lazy(x) or (x.device, x.dtype, x.is_leaf and x.grad is None, x.detach().cpu().tolist())
        for name, x in tensors
    }
    sizes = [
        (
            type(module),
            {name: len(value) if isinstance(value, list | dict) else 0 for name, value in vars(module).items()},
        )
        for module in model.modules()
    ]
    return values, sizes


@pytest.mark.parametrize("name", SHAPES)
def test_a_model_is_checked_on_the_device_and_left_alone(name, checks, record):
    model = SHAPES[name]()
    getattr(model, "forward", None)  # a scripted module keeps its methods once they are looked up
    before = state_of(model)
    checks.assert_matches_cpu(model, X, backward=True)
    checks.assert_fp16_safe(model, X)
    assert all(outcome.metrics["ops_checked"] >= 3 for outcome in record.outcomes)
    plant("scale=1.05@tanh,tanh_backward")
    with pytest.raises(AssertionError, match=r"aten::tanh .*aten::tanh_backward"):
        checks.assert_matches_cpu(model, X, backward=True)
    with pytest.raises(AssertionError, match="aten::tanh"):
        checks.assert_fp16_safe(model, X)
    assert state_of(model) == before


def test_what_is_not_the_models_is_shared_and_stays_open(checks):
    model, seen = Net(), []
    model.register_forward_hook(lambda module, inputs, output: seen.append((module is model, output.device.type)))
    with tempfile.NamedTemporaryFile("w") as model.log:
        checks.assert_matches_cpu(model, X)
        model.log.write("still open")
    assert {device for _, device in seen} == {"cpu", "sim"}


class Summing(Net):
    def forward(self, chunks):
        return sum(Net.forward(self, chunk) for chunk in itertools.islice(chunks, 2))


@pytest.mark.parametrize("make", [lambda: (x for x in (X, -X * X)), lambda: {"chunks": itertools.cycle([X, X * X])}])
def test_an_iterator_is_replayed(make, checks):
    checks.assert_matches_cpu(Summing, make(), backward=True)
    checks.assert_fp16_safe(Summing, make())
    plant("scale=1.05@tanh")
    with pytest.raises(AssertionError, match="aten::tanh in act"):
        checks.assert_matches_cpu(Summing, make())


@pytest.mark.parametrize("make", [lambda: iter([X]), lambda: DataLoader(X, batch_size=3)])
def test_several_batches_in_place_of_one_are_named(make, checks):
    for check in (checks.assert_matches_cpu, checks.assert_fp16_safe):
        with pytest.raises(TypeError, match=r"[gG]ive .*one.*next\("):
            check(Net, make())


REGISTRY = {}


class Registered(Net):
    def forward(self, x):
        return Net.forward(REGISTRY["model"], x.cpu())


class Reporting(Net):
    def forward(self, x):
        REGISTRY["model"].last = x
        return super().forward(x)


class Drawing(Net):
    def __init__(self):
        super().__init__()
        self.scales = (scale for scale in itertools.count())

    def forward(self, x):
        return x * next(self.scales)


class Stubborn:
    def __deepcopy__(self, memo):
        raise RuntimeError("never")


class Following(Net):
    def forward(self, x):
        return x.to(self.first.weight.device).tanh()


def stubborn():
    model = Net()
    model.act.session = Stubborn()
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Registered, r"uses the original's `model.first.\w+`.*through `self`"),
        (Reporting, r"changes the original's `model.last`"),
        (Drawing, r"generator that it holds.*Hold a list"),
        (stubborn, r"`model.act.session`, a Stubborn, can't be copied.*__getstate__"),
        (lambda: torch.jit.trace(Following(), X), "traced or frozen with the CPU"),
        (lambda: torch.jit.freeze(torch.jit.script(Net().eval())), "traced or frozen with the CPU"),
    ],
)
def test_what_cannot_be_checked_is_named(make, message, checks):
    model = REGISTRY["model"] = make()
    getattr(model, "forward", None)
    before = state_of(model)
    for check in (checks.assert_matches_cpu, checks.assert_fp16_safe):
        with pytest.raises(TypeError, match=message):
            check(model, X)
    assert state_of(model) == before


def test_what_torchscript_and_compile_hide_is_said(checks, record):
    model = Net(torch.jit.script(nn.Sequential(nn.Linear(8, 8))))
    checks.assert_fp16_safe(model, X)
    assert "overflow between the submodules of first" in record.outcomes[-1].notes[0]
    nn.init.constant_(next(model.parameters()), 30000)
    with pytest.raises(AssertionError, match="first gives NaN or infinity"):
        checks.assert_fp16_safe(model, X.abs())
    model = Net()
    model.act.compile(backend="eager")
    checks.assert_matches_cpu(model, X)
    assert "compiled code of act" in record.outcomes[-1].notes[0]


def test_compiled_code_runs_on_the_device(checks, record):
    def failing(graph, inputs):
        raise KeyError("sim")

    with pytest.raises(TypeError, match=r"can't compile the model for sim:0 \(KeyError.*before `torch.compile`"):
        checks.assert_matches_cpu(torch.compile(Net(), backend=failing), X)
    model = torch.compile(Net(), backend=lambda graph, inputs: lambda *args: [1.1 * y for y in graph(*args)])
    with pytest.raises(AssertionError, match="Against the CPU"):
        checks.assert_matches_cpu(model, X)
    checks.assert_fp16_safe(model, X)
    assert "torch.compile" in record.outcomes[-1].notes[0]


def test_a_leak_is_told_beside_lazy_weights(checks):
    models, kept, x = [], [], X.to(checks.device)

    def step(keep):
        models[:] = models or [nn.LazyLinear(8)]
        kept.append(keep(x.tanh()))

    checks.assert_no_leak(lambda: step(lambda output: None), warmup=2, steps=8)
    models.clear()
    with pytest.raises(AssertionError, match="Memory grows"):
        checks.assert_no_leak(lambda: step(lambda output: output), warmup=2, steps=8)


def test_a_step_that_would_run_nothing_is_refused(checks):
    def steps():
        yield X.to(checks.device).tanh()

    for check in (checks.assert_no_leak, checks.benchmark):
        with pytest.raises(TypeError, match="runs nothing"):
            check(steps)
        with pytest.raises(TypeError, match="it is a generator"):
            check(steps())
