"""Copying, saving and loading on the simulated devices. Each runs in a process of its own, which may not die."""

import pytest

COMMON = """
import copy, io, pickle, pytest, torch
from multiprocessing.reduction import ForkingPickler
from torch import nn

@pytest.fixture
def x(amd_device): return torch.arange(4.0).to(amd_device)

def reloaded(value, zipped=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, **options)

def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x[None]).sum().backward()
    optimizer.step()

def values(model): return [p.tolist() for p in model.parameters()]

def pickled(value): return pickle.loads(pickle.dumps(value))
def unzipped(value): return reloaded(value, zipped=False)
def trusted(value): return reloaded(value, weights_only=False)

@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, reloaded, unzipped, trusted])
def test_a_copy_is_equal_and_its_own(x, duplicate):
    tensors = [x, x[1::2], x.view(2, 2).t(), x[:0], x[2], x.long(), x.half(), nn.Parameter(x.clone())]
    copies = duplicate(tensors)
    facts = lambda ts: [(t.tolist(), t.dtype, t.device, type(t), t.requires_grad) for t in ts]
    assert facts(copies) == facts(tensors)
    copies[0].copy_(torch.zeros(4))
    assert x.tolist() == [0, 1, 2, 3]

def test_a_deep_copy_has_the_gradient_and_attributes(x):
    x.requires_grad_().grad, x.note = x.detach().clone(), ["mine"]
    twin, same = copy.deepcopy([x, x])
    assert twin is same and twin.grad is not x.grad
    assert (twin.grad.tolist(), twin.note, twin.requires_grad) == ([0, 1, 2, 3], ["mine"], True)

def test_map_location(x):
    assert reloaded(x, map_location="cpu").is_cpu
    assert reloaded(x, map_location=x.device).tolist() == [0, 1, 2, 3]
    assert reloaded(x.cpu(), weights_only=True).tolist() == [0, 1, 2, 3]

@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_training_goes_on_from_a_copied_state(x, duplicate):
    models = [nn.Sequential(nn.Linear(4, 3), nn.Tanh()).to(x.device) for _ in range(2)]
    first, second = [(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)) for model in models]
    train(*first, x)
    for source, target in zip(first, second):
        target.load_state_dict(duplicate(source.state_dict()))
    third = copy.deepcopy(first)
    for pair in (first, second, third):
        train(*pair, x)
    assert values(first[0]) == values(second[0]) == values(third[0])

def test_an_averaged_model(x):
    model = nn.Linear(4, 1).to(x.device)
    model.register_buffer("kept", x)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for bias in (1.0, 3.0):
        model.bias.data.copy_(torch.tensor([bias]))
        averaged.update_parameters(model)
    assert averaged.module.bias.tolist() == [2]
"""

AS_A_GPU = """
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, unzipped])
def test_copied_views_share_their_storage(x, duplicate):
    whole, part = duplicate([x, x[2:]])
    whole.add_(10)
    assert part.tolist() == [12, 13]

def test_a_shallow_copy_shares_the_storage(x):
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 2, 3, 4]

@pytest.mark.parametrize("weights_only", [True, False])
def test_loading_onto_the_device(x, weights_only):
    for place in (x.device, "sim", {"cpu": "sim:0"}):
        loaded = reloaded(x.cpu(), map_location=place, weights_only=weights_only)
        assert (loaded.device, loaded.tolist()) == (x.device, [0, 1, 2, 3])

def test_a_copy_is_counted_while_it_lives(x):
    before = torch.sim.memory_allocated()
    twins = copy.deepcopy([x, x[1:]])
    assert torch.sim.memory_allocated() - before == 16
    del twins
    assert torch.sim.memory_allocated() == before

def test_storages(x):
    storage, expected = x.untyped_storage(), x.cpu().untyped_storage().tolist()
    assert storage.clone().tolist() == storage.cpu().tolist() == expected
    assert storage[4:8].tolist() == expected[4:8]
    assert (storage.clone().device, storage.new().device, storage.nbytes()) == (x.device, x.device, 16)
    assert x.new_empty(0).set_(storage.clone(), 1, (2,), (2,)).tolist() == [1, 3]
    assert x.share_memory_() is x
    with pytest.raises(RuntimeError, match="another process"):
        ForkingPickler.dumps(x)

@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="needs a newer torch")
def test_views_follow_a_storage_that_is_resized(x):
    view, before = x[:2], torch.sim.memory_allocated()
    x.resize_(1000)
    assert (view.data_ptr(), view.untyped_storage().nbytes(), view.tolist()) == (x.data_ptr(), 4000, [0, 1])
    x.untyped_storage().resize_(0)
    assert torch.sim.memory_allocated() == before - 16
    with pytest.raises(RuntimeError, match="after its storage shrank"):
        view + 1
    x.untyped_storage().resize_(4000)
    x.fill_(7)
    assert view.tolist() == [7, 7]
"""

AS_DIRECTML = """
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, lambda pair: [pair[0], copy.copy(pair[1])]])
def test_copied_views_share_nothing(x, duplicate):
    whole, part = duplicate([x, x[2:]])
    whole.copy_(torch.zeros(4))
    assert part.tolist() == [2, 3]

@pytest.mark.parametrize("method", ["untyped_storage", "storage", "data_ptr", "share_memory_", "is_shared"])
def test_there_is_no_storage(x, method):
    with pytest.raises(RuntimeError, match="Cannot access"):
        getattr(x, method)()
    getattr(x.cpu(), method)()

def test_what_load_refuses(x):
    with pytest.raises(TypeError, match="'>=' not supported"):
        reloaded(x.cpu(), map_location=x.device)
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        reloaded(x, weights_only=True, map_location="cpu")
"""

BLOCKED = """
def test_blocked(x):
    reloaded(x, weights_only=True)
    reloaded(x.cpu(), map_location=x.device)
    x.data_ptr()
    x.new_empty(0).set_(x)
"""


@pytest.mark.end_to_end
def test_sim_copies_saves_and_loads_as_a_gpu_does(pytester, run_pytest):
    pytester.makepyfile(COMMON + AS_A_GPU)
    result = run_pytest("--amd-backend=sim")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= 18


def test_sim_directml_does_so_as_directml_does(pytester, run_pytest, read_matrix):
    pytester.makepyfile(COMMON + AS_DIRECTML + BLOCKED)
    run_pytest("--amd-backend=sim-directml").assert_outcomes(passed=19, failed=1)
    (blocked,) = (cell for cell in read_matrix()["cells"] if cell["metrics"]["prediction"] == "blocked")
    loads = {"torch.load(weights_only=True)", "torch.load(map_location=DEVICE)"}
    assert set(blocked["metrics"]["blockers"]) >= {*loads, "Tensor.data_ptr", "Tensor.set_"}
