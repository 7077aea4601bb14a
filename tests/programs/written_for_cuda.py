"""Tests that hold on a machine with one CUDA GPU, but for the refusals. They run with `cuda` mapped."""

import contextlib
import copy
import importlib
import inspect
import io
import pickle
import pkgutil
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pytest_amdgpu.as_cuda.mapping import NoEquivalent
from pytest_amdgpu.base.errors import ToolLimit

pytestmark = pytest.mark.filterwarnings("ignore")
CUDA = torch.device("cuda:0")
# These never reach a GPU by themselves: exceptions, enums, and hooks for graphs that are never captured.
HARMLESS = re.compile(
    r".*Error|cudaStatus|check_error|OptState|register_graph_\w+_hook|amp_definitely_not_available"
    r"|(clear|get)_kernel_annotations|mark_kernels"
)


def public_names():
    packages = [torch.cuda, torch.accelerator]
    inside = [found.name for p in packages for found in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")]
    for module in [*packages, *(importlib.import_module(name) for name in inside if "._" not in name)]:
        for name, value in list(vars(module).items()):
            is_own = str(getattr(value, "__module__", "")).startswith(module.__name__)
            if callable(value) and name[0] != "_" and (is_own or name in getattr(module, "__all__", ())):
                yield module, name, value


def test_every_public_name_answers_or_refuses():
    state = torch.get_rng_state()
    samples = {
        **dict.fromkeys(("device", "device_index", "peer_device", "seed", "range_id", "debug_mode"), 0),
        **dict.fromkeys(("fwd", "bwd"), lambda context: None),
        "stream": torch.cuda.current_stream(),
        "obj": torch.ones(1).cuda(),
        "new_state": state,
        "new_states": [state],
        "fraction": 1.0,
        "msg": "text",
    }
    failures, count = [], 0
    for module, name, value in public_names():
        if HARMLESS.fullmatch(name):
            continue
        real = value.__mro__[1] if type(value).__name__ == "Maker" else value
        args, kwargs = [], {}
        with contextlib.suppress(ValueError):
            for part in inspect.signature(real).parameters.values():
                given = samples.get(part.name, None if part.default is part.empty else part.default)
                if part.kind is part.POSITIONAL_ONLY:
                    args.append(given)
                elif part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD) and not name.endswith("Storage"):
                    kwargs[part.name] = given
        count += 1
        try:
            if isinstance(result := value(*args, **kwargs), contextlib.AbstractContextManager):
                with result:
                    pass
        except (NoEquivalent, ToolLimit) as error:
            if "This call into CUDA" in str(error):  # the last resort, for a name that we don't know
                failures.append(f"{module.__name__}.{name} is new")
        except Exception as error:
            failures.append(f"{module.__name__}.{name}: {error!r}")
    assert not failures, "\n".join(failures)
    assert count > 200


def test_arguments_are_checked_as_cuda_checks_them():
    with pytest.raises(TypeError):
        torch.cuda.memory_allocated(gpu=0)
    with pytest.raises(TypeError):
        torch.cuda.set_device()
    with pytest.raises(ValueError, match="Expected a cuda device"):
        torch.cuda.synchronize("cpu")
    with pytest.raises(RuntimeError, match="must be cuda device"):
        torch.ones(1).cuda("cpu")
    with pytest.raises(NoEquivalent, match="cuda:1"):
        torch.cuda.get_device_name(1)
    with pytest.raises(ToolLimit, match=r"Tensor\.to"):
        torch.ops.aten.ones([1], device=CUDA)


def saved(value, save=torch.save):
    save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def with_default(enter, leave):
    enter()
    try:
        return torch.zeros(2)
    finally:
        leave()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).to(torch.device(0)),
        lambda: torch.ones(2, device=0),
        lambda: torch.ones(2).cuda(device=torch.ones(1).cuda().get_device()),
        lambda: torch.ones(2).to(torch.accelerator.current_accelerator()),
        lambda: torch.ones(2).type(torch.cuda.FloatTensor),
        lambda: torch.ones(2).type(torch.ones(1).cuda().type()),
        lambda: torch.cuda.FloatTensor(torch.ones(2).cuda()),
        lambda: torch.cuda.FloatTensor(2, 3, device=0),
        lambda: nn.Linear(2, 2).to(0).weight,
        lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
        lambda: nn.DataParallel(nn.Linear(2, 2), device_ids=[0], output_device=0)(torch.ones(1, 2)),
        lambda: nn.parallel.data_parallel(nn.Linear(2, 2).cuda(), torch.ones(1, 2), [0]),
        lambda: pickle.loads(pickle.dumps(torch.ones(2).cuda())),
        lambda: copy.deepcopy(torch.ones(2).cuda()),
        lambda: torch.load(saved(torch.ones(2).cuda())),
        lambda: torch.load(saved(torch.ones(2)), map_location={"cpu": "cuda:0"}),
        lambda: torch.load(saved(torch.ones(2)), map_location=lambda storage, _: storage.cuda(0)),
        lambda: torch.jit.load(saved(torch.jit.script(nn.Linear(2, 2)), torch.jit.save), map_location="cuda").weight,
        lambda: with_default(lambda: torch.set_default_device(0), lambda: torch.set_default_device(None)),
        lambda: with_default(
            lambda: torch.set_default_tensor_type(torch.cuda.FloatTensor),
            lambda: torch.set_default_tensor_type(torch.FloatTensor),
        ),
    ],
)
def test_ways_to_the_device(make):
    x = make()
    assert (x.device, x.is_cuda, x.get_device(), x.type()) == (CUDA, True, 0, "torch.cuda.FloatTensor")
    assert isinstance(x, torch.cuda.FloatTensor)
    assert not x.is_cpu


@pytest.mark.parametrize("move", [nn.Module.cuda, lambda module: module.to("cuda")])
def test_a_lazy_module_moves_before_it_has_weights(move):
    model = move(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    model(torch.ones(2, 3).cuda()).sum().backward()
    assert (model[0].weight.shape, model[0].weight.grad.device, model[1].running_mean.device) == ((4, 3), CUDA, CUDA)


def test_the_legacy_constructor_follows_the_default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        assert (torch.Tensor([1.0]).device, torch.Tensor(2, 3).device) == (CUDA, CUDA)
        assert nn.Parameter(torch.Tensor(2)).is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.Tensor([1.0]).is_cpu


def test_ways_to_ask_for_the_device():
    assert torch.device(0) == torch.Generator(device="cuda").device == torch.cuda.Stream().device == CUDA
    assert (torch.device(1), torch.device("cpu", index=0).index) == (torch.device("cuda:1"), 0)
    assert pickle.loads(pickle.dumps(CUDA)) == torch.load(saved(CUDA)) == CUDA
    with pytest.raises(RuntimeError, match="device string"):
        torch.device("nothing")
    assert torch._C._get_accelerator().type == "cuda"
    assert torch.get_device_module() is torch.get_device_module(CUDA) is torch.cuda
    with torch.device(0):
        assert torch.get_default_device() == torch.ones(1).device == CUDA
    assert torch.load(saved(torch.ones(2).cuda()), map_location={"cuda:0": "cpu"}).is_cpu


def test_a_module_keeps_its_parameters_when_it_moves():
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    model[1].weight = weight = model[0].weight
    weight.register_hook(seen.append)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weight.tolist()
    model.cuda()(torch.ones(2).cuda()).sum().backward()
    optimizer.step()
    assert model[0].weight is model[1].weight is weight
    assert (weight.is_cuda, len(seen), weight.tolist() != before) == (True, 1, True)
    assert model.cpu()[0].weight is weight
    assert (weight.is_cpu, weight.grad.is_cpu) == (True, True)
    weight.data = weight.data.cuda()
    assert (weight.is_cuda, weight.requires_grad) == (True, True)


def test_a_hook_that_raises_in_backward():
    def refuse(gradient):
        raise KeyError("from the hook")

    y = torch.ones(2, device="cuda", requires_grad=True) * 2
    y.register_hook(refuse)
    with pytest.raises(KeyError, match="from the hook"):
        y.sum().backward()


def test_pinned_memory():
    assert torch.ones(4, pin_memory=True)[1:].is_pinned()
    assert not torch.ones(4).is_pinned()
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 2), batch_size=2, pin_memory=True, num_workers=1)
    assert batch.is_pinned()


def test_streams_and_events():
    side, default = torch.cuda.Stream(device=CUDA, priority=-1), torch.cuda.current_stream()
    assert isinstance(side, torch.cuda.Stream)
    assert isinstance(side, torch.Stream)
    with torch.cuda.stream(stream=side):
        assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side != default
    assert torch.cuda.current_stream() == default
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    with torch.Stream() as stream:
        start.record(stream)
        stream.record_event(end)
    assert start.elapsed_time(end) > 0


def test_mixed_precision_with_a_custom_function_and_a_fused_optimizer():
    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(context, gradient):
            return gradient * 2

    model = nn.Linear(2, 2).cuda()
    before = model.bias.tolist()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=4.0)
    with torch.autocast(device_type=model.weight.device.type):
        output = InFloat32.apply(hidden := model(torch.ones(2).cuda()))
    assert (hidden.dtype, output.dtype) == (torch.float16, torch.float32)
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    assert model.bias.tolist() != before


@pytest.fixture
def one_rank(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}.items():
        monkeypatch.setenv(name, value)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("options", [{"backend": "nccl"}, {"backend": "gloo"}, {"device_id": CUDA}])
def test_collectives(one_rank, options):
    dist.init_process_group(**options)
    assert (dist.get_backend(), dist.get_world_size()) == (options.get("backend", "nccl"), 1)
    x = torch.arange(3.0).cuda()
    dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).wait()
    dist.broadcast(x, 0, group=dist.new_group([0], backend="nccl"))
    dist.barrier(device_ids=[0])
    outputs, objects = [torch.zeros(3).cuda() for _ in range(4)], [None]
    dist.all_gather(outputs[:1], x)
    dist.all_gather_into_tensor(outputs[1], x)
    dist.reduce_scatter_tensor(outputs[2], x)
    dist.all_to_all_single(outputs[3], x)
    dist.all_gather_object(objects, {"loss": 1})
    dist.broadcast_object_list(objects)
    assert ([output.tolist() for output in outputs], objects) == ([[0, 1, 2]] * 4, [{"loss": 1}])


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": True}]
)
def test_ddp_has_the_gradients_of_the_plain_model(one_rank, options):
    dist.init_process_group("nccl")
    plain = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2), nn.Tanh()).cuda()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(plain), device_ids=[0], output_device=0, **options)
    for x in torch.randn(3, 4, 2):
        model(x).sum().backward()
        plain(x.cuda()).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_more_ranks_than_devices(one_rank, monkeypatch):
    with pytest.raises(ToolLimit, match=r"2 ranks.*--nproc_per_node=1"):
        dist.init_process_group("nccl", world_size=2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ToolLimit, match="2 ranks"):
        torch.cuda.set_device(1)
    monkeypatch.delenv("MASTER_ADDR")
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        dist.init_process_group("nccl")
